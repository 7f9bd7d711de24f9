"""State that memory no longer holds, kept on disk for later prompts."""

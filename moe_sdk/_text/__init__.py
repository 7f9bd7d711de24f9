"""Between text and token ids: tokenizers, chat templates and the visible text of a reply."""

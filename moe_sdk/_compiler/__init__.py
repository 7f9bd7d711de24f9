"""From a checkpoint to a description that the core can run, and a plan for its memory."""

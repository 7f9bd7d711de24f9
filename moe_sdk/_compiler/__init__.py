"""From a checkpoint to a description that the core can run."""

"""What a session holds: its history, its replies and their options. Nothing here runs a model."""

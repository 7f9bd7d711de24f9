"""The memory plan, for the host and for devices. Plain arithmetic."""

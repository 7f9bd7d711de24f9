"""Saved sessions. docs/sessions.md specifies their format."""

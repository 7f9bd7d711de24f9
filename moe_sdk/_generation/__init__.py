"""Generates a session's reply: its lease, its request to the scheduler, and its drafts."""

"""Errors, limits, validation and concurrency. It imports nothing else of the SDK."""

"""Continuous batching, prefix reuse and memory for sequence state. There is no cffi here."""

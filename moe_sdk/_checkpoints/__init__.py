"""Finds checkpoints and reads their headers. Weights are read by the native core alone."""

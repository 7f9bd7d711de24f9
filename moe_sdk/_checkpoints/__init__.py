"""Finds checkpoints, reads their headers, and checks them."""

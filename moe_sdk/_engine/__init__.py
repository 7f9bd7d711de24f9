"""Drives the native core. No other package touches cffi."""

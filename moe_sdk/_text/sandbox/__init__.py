"""Runs a chat template, which is code from a download, within limits of time and memory.

Jinja's own sandbox keeps a template from reaching the process, but not from looping for ever or
filling memory. So `environment` makes every loop, value and call report to a `meter`.
"""

from moe_sdk._text.sandbox.environment import Template

__all__ = ["Template"]

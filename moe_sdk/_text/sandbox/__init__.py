"""Runs a chat template, which is code from a download, within limits of time and memory.

Jinja's own sandbox keeps a template from reaching the process, but not from looping for ever or
filling memory. So `rewriting` makes every loop and value pass a `meter`, and `environment` does the
same for calls, asking `growth` first about those whose result can dwarf their arguments.
"""

from moe_sdk._text.sandbox.environment import Template

__all__ = ["Template"]

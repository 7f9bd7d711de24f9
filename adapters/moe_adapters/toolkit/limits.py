"""Bounds on the settings that size a loop, so that a damaged config is refused at once.

They are apart from the SDK's own because adapters use only its public names. docs/limits.md lists
both.
"""

__all__ = ["DRAFT_LAYERS", "HEAD_SIZE", "SINKHORN_ITERATIONS"]

LAYERS = 1024
DRAFT_LAYERS = 16
HEADS = 1024
HEAD_SIZE = 1024
EXPERTS = 16384
PARTS = 1 << 18
"""Layers times the Experts of a layer, or times its heads."""
LISTED_VALUES = 4096
SINKHORN_ITERATIONS = 1024

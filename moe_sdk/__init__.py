"""Run mixture-of-experts language models from async Python.

These names, and those of the modules `sync`, `testing`, `drafting`, `ir` and `integrations`, are
the public API. Everything else is private.
"""

import importlib.metadata as _metadata
import logging as _logging

from moe_sdk import drafting as drafting
from moe_sdk import sync as sync
from moe_sdk import testing as testing
from moe_sdk._api.experts import Experts
from moe_sdk._api.model import Model, ModelStats
from moe_sdk._api.runtime import Runtime, inspect, load
from moe_sdk._api.session import Session, SessionStats
from moe_sdk._api.stream import Stream
from moe_sdk._base.errors import (
    BackendError,
    ClosedError,
    ContextOverflowError,
    MemoryBudgetError,
    ModelFileError,
    MoeError,
    NumericError,
    SessionBusyError,
    SnapshotError,
    UnsupportedModelError,
)
from moe_sdk._base.hardware import Hardware
from moe_sdk._base.progress import Progress
from moe_sdk._planner.plan import DevicePlan, Plan
from moe_sdk._text.tokenizer import Tokenizer
from moe_sdk._types.drafter import Drafter, Verification
from moe_sdk._types.reply import Reply, Token, ToolCall
from moe_sdk._types.sampling import Sampling

__version__ = _metadata.version("moe-sdk")

__all__ = [
    "BackendError",
    "ClosedError",
    "ContextOverflowError",
    "DevicePlan",
    "Drafter",
    "Experts",
    "Hardware",
    "MemoryBudgetError",
    "Model",
    "ModelFileError",
    "ModelStats",
    "MoeError",
    "NumericError",
    "Plan",
    "Progress",
    "Reply",
    "Runtime",
    "Sampling",
    "Session",
    "SessionBusyError",
    "SessionStats",
    "SnapshotError",
    "Stream",
    "Token",
    "Tokenizer",
    "ToolCall",
    "UnsupportedModelError",
    "Verification",
    "inspect",
    "load",
]

# Without a handler, the logging module would print warnings.
_logging.getLogger(__name__).addHandler(_logging.NullHandler())

# Tracebacks and reprs show the names that users import.
for _name in __all__:
    globals()[_name].__module__ = __name__
del _name

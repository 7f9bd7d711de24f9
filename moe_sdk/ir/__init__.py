"""The contract between the SDK and the adapters that describe model families to it."""

from moe_sdk.ir._adapter import Adapter, Config
from moe_sdk.ir._blocks import (
    Attention,
    ChatFormat,
    FeedForward,
    Layer,
    Linear,
    Mixture,
    ModelIR,
    Norm,
    Rope,
    Weight,
)

__all__ = [
    "Adapter",
    "Attention",
    "ChatFormat",
    "Config",
    "FeedForward",
    "Layer",
    "Linear",
    "Mixture",
    "ModelIR",
    "Norm",
    "Rope",
    "Weight",
]

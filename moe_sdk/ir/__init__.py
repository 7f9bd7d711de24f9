"""The contract between the SDK and the adapters that describe model families to it."""

from moe_sdk.ir._adapter import Adapter, Config
from moe_sdk.ir._feed_forwards import Activation, FeedForward, Mixture
from moe_sdk.ir._mixers import (
    Attention,
    Bottleneck,
    CompressedAttention,
    Compressor,
    DeltaNet,
    Indexer,
    LatentAttention,
)
from moe_sdk.ir._model import ChatFormat, Input, Layer, Mixer, ModelIR
from moe_sdk.ir._streams import GatedStreams, NgramEmbedding, SinkhornStreams
from moe_sdk.ir._weights import Convolution, Linear, Norm, Rope, Weight

__all__ = [
    "Activation",
    "Adapter",
    "Attention",
    "Bottleneck",
    "ChatFormat",
    "CompressedAttention",
    "Compressor",
    "Config",
    "Convolution",
    "DeltaNet",
    "FeedForward",
    "GatedStreams",
    "Indexer",
    "Input",
    "LatentAttention",
    "Layer",
    "Linear",
    "Mixer",
    "Mixture",
    "ModelIR",
    "NgramEmbedding",
    "Norm",
    "Rope",
    "SinkhornStreams",
    "Weight",
]

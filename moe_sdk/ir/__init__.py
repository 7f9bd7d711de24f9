"""The contract between the SDK and the adapters that describe model families to it."""

from moe_sdk.ir._adapter import Adapter, Config, HeadAdapter
from moe_sdk.ir._chat import (
    ChatFormat,
    JsonCalls,
    NamedCalls,
    PreTokenizer,
    Renderer,
    TaggedCalls,
    Thinking,
)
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
from moe_sdk.ir._model import BlockHead, DraftHead, Input, Layer, Markov, Mixer, ModelIR, MtpHead
from moe_sdk.ir._streams import GatedStreams, NgramEmbedding, SinkhornStreams
from moe_sdk.ir._weights import Convolution, Linear, Norm, Rope, Weight

__all__ = [
    "Activation",
    "Adapter",
    "Attention",
    "BlockHead",
    "Bottleneck",
    "ChatFormat",
    "CompressedAttention",
    "Compressor",
    "Config",
    "Convolution",
    "DeltaNet",
    "DraftHead",
    "FeedForward",
    "GatedStreams",
    "HeadAdapter",
    "Indexer",
    "Input",
    "JsonCalls",
    "LatentAttention",
    "Layer",
    "Linear",
    "Markov",
    "Mixer",
    "Mixture",
    "ModelIR",
    "MtpHead",
    "NamedCalls",
    "NgramEmbedding",
    "Norm",
    "PreTokenizer",
    "Renderer",
    "Rope",
    "SinkhornStreams",
    "TaggedCalls",
    "Thinking",
    "Weight",
]

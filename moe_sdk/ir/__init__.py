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
from moe_sdk.ir._feed_forwards import Activation, ExpertGroups, ExpertLatent, FeedForward, Mixture
from moe_sdk.ir._heads import (
    BlockConvolution,
    BlockHead,
    DraftHead,
    DraftOutput,
    EagleHead,
    HeadTarget,
    Markov,
    MtpHead,
    Selector,
)
from moe_sdk.ir._layers import Input, Layer, Mixer, Parallel, Sequential, Sublayer
from moe_sdk.ir._mixers import (
    Attention,
    Bottleneck,
    CompressedAttention,
    Compressor,
    DeltaNet,
    Indexer,
    LatentAttention,
    Mamba2,
)
from moe_sdk.ir._model import ModelIR
from moe_sdk.ir._streams import GatedStreams, NgramEmbedding, SinkhornStreams
from moe_sdk.ir._weights import Convolution, Linear, Norm, Rope, Weight

__all__ = [
    "Activation",
    "Adapter",
    "Attention",
    "BlockConvolution",
    "BlockHead",
    "Bottleneck",
    "ChatFormat",
    "CompressedAttention",
    "Compressor",
    "Config",
    "Convolution",
    "DeltaNet",
    "DraftHead",
    "DraftOutput",
    "EagleHead",
    "ExpertGroups",
    "ExpertLatent",
    "FeedForward",
    "GatedStreams",
    "HeadAdapter",
    "HeadTarget",
    "Indexer",
    "Input",
    "JsonCalls",
    "LatentAttention",
    "Layer",
    "Linear",
    "Mamba2",
    "Markov",
    "Mixer",
    "Mixture",
    "ModelIR",
    "MtpHead",
    "NamedCalls",
    "NgramEmbedding",
    "Norm",
    "Parallel",
    "PreTokenizer",
    "Renderer",
    "Rope",
    "Selector",
    "Sequential",
    "SinkhornStreams",
    "Sublayer",
    "TaggedCalls",
    "Thinking",
    "Weight",
]

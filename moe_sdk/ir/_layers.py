"""A layer: two blocks, and how each reads and joins the residual."""

from dataclasses import dataclass
from typing import TypeAlias

from moe_sdk.ir._feed_forwards import FeedForward, Mixture
from moe_sdk.ir._mixers import Attention, CompressedAttention, DeltaNet, LatentAttention
from moe_sdk.ir._streams import GatedStreams, NgramEmbedding, SinkhornStreams
from moe_sdk.ir._weights import Norm, Shapes

Input: TypeAlias = Norm | SinkhornStreams | GatedStreams
Mixer: TypeAlias = Attention | LatentAttention | CompressedAttention | DeltaNet


@dataclass(frozen=True, slots=True)
class Sizes:
    hidden: int
    streams: int
    vocabulary: int


def input_shapes(reader: Input, sizes: Sizes, *, for_head: bool = False) -> Shapes:
    if isinstance(reader, Norm):
        return reader._shapes(sizes.hidden)
    return reader._shapes(sizes.hidden, sizes.streams, for_head=for_head)


@dataclass(frozen=True, kw_only=True, slots=True)
class Layer:
    """`x += residual_scale * block(norm(x))`, for the mixer and then for the feed-forward.

    With several streams, each input says how its block reads and joins them instead.
    """

    mixer_input: Input
    mixer: Mixer
    feed_forward_input: Input
    feed_forward: FeedForward | Mixture
    residual_scale: float = 1.0
    ngrams: NgramEmbedding | None = None
    """It comes before the mixer."""

    def _shapes(self, sizes: Sizes) -> Shapes:
        if self.ngrams is not None:
            yield from self.ngrams._shapes(sizes.hidden, sizes.streams)
        yield from input_shapes(self.mixer_input, sizes)
        yield from self.mixer._shapes(sizes.hidden)
        yield from input_shapes(self.feed_forward_input, sizes)
        if isinstance(self.feed_forward, Mixture):
            yield from self.feed_forward._shapes(sizes.hidden, sizes.vocabulary)
        else:
            yield from self.feed_forward._shapes(sizes.hidden)

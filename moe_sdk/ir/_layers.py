"""A layer: blocks, and how each of them reads and joins the residual."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from moe_sdk.ir._feed_forwards import FeedForward, Mixture
from moe_sdk.ir._mixers import Attention, CompressedAttention, DeltaNet, LatentAttention, Mamba2
from moe_sdk.ir._streams import GatedStreams, NgramEmbedding, SinkhornStreams
from moe_sdk.ir._weights import Norm, Shapes, Weight, shape_of

Input: TypeAlias = Norm | SinkhornStreams | GatedStreams
Mixer: TypeAlias = Attention | LatentAttention | CompressedAttention | DeltaNet | Mamba2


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
class Sublayer:
    """`x += scale * output_norm(block(input(x)))`.

    With several streams, the input says how the block reads and joins them instead.
    """

    input: Input
    block: Mixer | FeedForward | Mixture
    output_norm: Norm | None = None
    scale: float = 1.0

    def _shapes(self, sizes: Sizes) -> Shapes:
        yield from input_shapes(self.input, sizes)
        if isinstance(self.block, Mixture):
            yield from self.block._shapes(sizes.hidden, sizes.vocabulary)
        else:
            yield from self.block._shapes(sizes.hidden)
        if self.output_norm is not None:
            yield from self.output_norm._shapes(sizes.hidden)


@dataclass(frozen=True, kw_only=True, slots=True)
class Parallel:
    """Sublayers that all read the same residual of one stream. It gains `output_norm` of the sum of
    what each of them would add."""

    sublayers: Sequence[Sublayer]
    output_norm: Norm | None = None

    def _shapes(self, sizes: Sizes) -> Shapes:
        for sublayer in self.sublayers:
            yield from sublayer._shapes(sizes)
        if self.output_norm is not None:
            yield from self.output_norm._shapes(sizes.hidden)


@dataclass(frozen=True, kw_only=True, slots=True)
class Sequential:
    """A layer of any sublayers in turn, with at most one `Attention` and one `Mixture` in all."""

    sublayers: Sequence[Sublayer | Parallel | NgramEmbedding]
    gain: Weight | None = None
    """One value, by which the whole residual is then multiplied."""

    def _in_full(self) -> "Sequential":
        return self

    def _blocks(self) -> Iterator[object]:
        for stage in self.sublayers:
            for each in stage.sublayers if isinstance(stage, Parallel) else [stage]:
                yield each.block if isinstance(each, Sublayer) else each

    def _shapes(self, sizes: Sizes) -> Shapes:
        for stage in self.sublayers:
            if isinstance(stage, NgramEmbedding):
                yield from stage._shapes(sizes.hidden, sizes.streams)
            else:
                yield from stage._shapes(sizes)
        yield from shape_of(self.gain, 1)


@dataclass(frozen=True, kw_only=True, slots=True)
class Layer:
    """The usual `Sequential`: a mixer and then a feed-forward, both scaled by `residual_scale`."""

    mixer_input: Input
    mixer: Mixer
    feed_forward_input: Input
    feed_forward: FeedForward | Mixture
    residual_scale: float = 1.0
    ngrams: NgramEmbedding | None = None
    """An n-gram embedding, added to the residual before the mixer."""

    def _in_full(self) -> Sequential:
        scale = self.residual_scale
        mixer = Sublayer(input=self.mixer_input, block=self.mixer, scale=scale)
        last = Sublayer(input=self.feed_forward_input, block=self.feed_forward, scale=scale)
        return Sequential(sublayers=[self.ngrams, mixer, last] if self.ngrams else [mixer, last])

    def _shapes(self, sizes: Sizes) -> Shapes:
        return self._in_full()._shapes(sizes)

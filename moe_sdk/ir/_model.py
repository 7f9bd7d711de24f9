"""A whole model, as layers of blocks and not as tensor operations, and its draft heads.

A draft head borrows the model's embedding and output head. Its mixers must be `Attention`, or
`CompressedAttention` without a compressor.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from moe_sdk.ir._chat import ChatFormat
from moe_sdk.ir._feed_forwards import FeedForward, Mixture
from moe_sdk.ir._mixers import Attention, CompressedAttention, DeltaNet, LatentAttention, Mamba2
from moe_sdk.ir._streams import GatedStreams, NgramEmbedding, SinkhornStreams
from moe_sdk.ir._weights import Linear, Norm, Shapes, Weight, shape_of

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


@dataclass(frozen=True, kw_only=True, slots=True)
class MtpHead:
    """Multi-token prediction: a layer that reads a hidden state `h` and the embedding `e` of the
    token after it, and predicts the one after that. To go on, it reads its own hidden state.

    Each of its streams starts as `embedding(embedding_norm(e)) + hidden(hidden_norm(h))`. Without
    `hidden`, `embedding` takes the two side by side.
    """

    embedding_norm: Norm
    hidden_norm: Norm
    embedding: Weight
    hidden: Weight | None = None
    layer: Layer
    head_input: Input
    after_norm: bool = False
    """Whether `h` is what a `head_input` gives, and not the last streams."""
    stream_norm: Literal["shared", "own", "joint"] = "shared"
    """How `hidden_norm` takes the streams: singly, with shared or own weights, or jointly."""

    def _shapes(self, sizes: Sizes) -> Shapes:
        size = sizes.hidden
        yield from self.embedding_norm._shapes(size)
        yield from self.hidden_norm._shapes(
            size if self.stream_norm == "shared" else sizes.streams * size
        )
        yield self.embedding, (size, size if self.hidden else 2 * size)
        yield from shape_of(self.hidden, size, size)
        yield from self.layer._shapes(sizes)
        yield from input_shapes(self.head_input, sizes, for_head=True)


@dataclass(frozen=True, kw_only=True, slots=True)
class Markov:
    """With `m` the row of `embedding` for the token before, a draft's logits gain `head(m)`.

    The chance that it is accepted is `sigmoid(confidence([x, m]))`, where `x` is what the head's
    `head_input` has before its norm.
    """

    embedding: Weight
    head: Weight
    rank: int
    confidence: Linear | None = None

    def _shapes(self, sizes: Sizes) -> Shapes:
        yield self.embedding, (sizes.vocabulary, self.rank)
        yield self.head, (sizes.vocabulary, self.rank)
        if self.confidence is not None:
            yield from self.confidence._shapes(1, sizes.hidden + self.rank)


@dataclass(frozen=True, kw_only=True, slots=True)
class BlockHead:
    """Drafts a block in one pass, from the latest token followed by copies of `mask_token`.

    For earlier positions, its layers take their keys and values straight from
    `context_norm(context(x))`, where `x` is the mean of the model's streams after each of `taps`.
    """

    taps: Sequence[int]
    context: Linear
    context_norm: Norm
    layers: Sequence[Layer]
    causal: Sequence[bool]
    """Whether each layer is causal. In one that is not, each row sees the whole block."""
    head_input: Input
    block_size: int
    mask_token: int
    first_row_drafts: bool = False
    """Whether each row predicts the token after its position, and not the one at it."""
    markov: Markov | None = None
    embedding_scale: float | None = None
    logit_scale: float | None = None
    """These two replace the model's, whose embedding and output head it borrows."""
    logit_cap: float | None = None
    """Logits become `logit_cap * tanh(logit / logit_cap)`."""

    def _shapes(self, sizes: Sizes) -> Shapes:
        yield from self.context._shapes(sizes.hidden, len(self.taps) * sizes.hidden)
        yield from self.context_norm._shapes(sizes.hidden)
        for layer in self.layers:
            yield from layer._shapes(sizes)
        yield from input_shapes(self.head_input, sizes, for_head=True)
        if self.markov is not None:
            yield from self.markov._shapes(sizes)


DraftHead: TypeAlias = MtpHead | BlockHead


@dataclass(frozen=True, kw_only=True, slots=True)
class ModelIR:
    family: str
    vocabulary_size: int
    hidden_size: int
    context_length: int
    """The longest sequence that the model was made for."""
    embedding: Weight
    layers: Sequence[Layer | Sequential]
    head_input: Input
    head: Weight
    streams: int = 1
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    chat: ChatFormat = field(default_factory=ChatFormat)
    skipped: Sequence[str] = ()
    """Shell-style patterns for the tensors left unread on purpose. Any other is an error."""
    draft_head: DraftHead | None = None
    """The head is not always loaded, so its tensors must also be among `skipped`."""
    logit_cap: float | None = None
    """After their scale, logits become `logit_cap * tanh(logit / logit_cap)`."""

    def _sizes(self) -> Sizes:
        return Sizes(self.hidden_size, self.streams, self.vocabulary_size)

    def _shapes(self) -> Shapes:
        yield self.embedding, (self.vocabulary_size, self.hidden_size)
        for layer in self.layers:
            yield from layer._shapes(self._sizes())
        yield from input_shapes(self.head_input, self._sizes(), for_head=True)
        yield self.head, (self.vocabulary_size, self.hidden_size)

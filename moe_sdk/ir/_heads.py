"""Draft heads: a few layers that guess a model's next tokens from its hidden states.

A head borrows the model's embedding and output head, unless it has its own. Its mixers must be
`Attention`, `CompressedAttention` without a compressor, or in an `MtpHead`, `LatentAttention`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from moe_sdk.ir._layers import Input, Layer, Sizes, input_shapes
from moe_sdk.ir._mixers import Attention
from moe_sdk.ir._weights import Linear, Norm, Shapes, Weight, shape_of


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
class HeadTarget:
    """What a head's own checkpoint says of the model that it was made for. Any other is refused."""

    hidden_size: int | None = None
    vocabulary_size: int | None = None
    layer_count: int | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class DraftOutput:
    """A head's own output matrix, which may have rows for only `size` of the model's tokens."""

    head: Weight
    size: int
    tokens: Weight | None = None
    """The token of each row, as integers."""
    tokens_are_offsets: bool = False
    """Whether a row's token is its entry plus the row's number."""

    def _shapes(self, sizes: Sizes) -> Shapes:
        yield self.head, (self.size, sizes.hidden)
        yield from shape_of(self.tokens, self.size)


def _own_shapes(head: "BlockHead | EagleHead", sizes: Sizes) -> Shapes:
    yield from head.context._shapes(sizes.hidden, len(head.taps) * sizes.hidden)
    yield from input_shapes(head.head_input, sizes, for_head=True)
    yield from shape_of(head.embedding, sizes.vocabulary, sizes.hidden)
    if head.output is not None:
        yield from head.output._shapes(sizes)


@dataclass(frozen=True, kw_only=True, slots=True)
class EagleHead:
    """EAGLE-3: a layer that reads a feature `g` and the embedding `e` of the token after it.

    `g` is `context(x)`, where `x` is the model's residual after each of `taps`. To go on, it is the
    layer's own output. The layer's residual starts as `g`, and its `Attention` reads
    `embedding_norm(e)` and `mixer_input(g)` side by side.
    """

    taps: Sequence[int] = ()
    """-1 is the embedding. By default they are the inputs of the layers 2, L // 2 and L - 3."""
    tap_norms: Sequence[Norm] = ()
    """One norm for all of `x`, or one for each tap."""
    context: Linear
    embedding_norm: Norm
    layer: Layer
    head_input: Norm
    normed_residual: bool = False
    """Whether the residual starts as `mixer_input(g)`."""
    after_norm: bool = False
    """Whether it goes on from what `head_input` gives."""
    embedding: Weight | None = None
    output: DraftOutput | None = None
    target: HeadTarget = field(default_factory=HeadTarget)
    skipped: Sequence[str] = ()
    """As in `ModelIR`."""

    def _shapes(self, sizes: Sizes) -> Shapes:
        size, layer = sizes.hidden, self.layer
        yield from _own_shapes(self, sizes)
        for norm in self.tap_norms:
            yield from norm._shapes(len(self.taps) * size // len(self.tap_norms))
        yield from self.embedding_norm._shapes(size)
        wide = set()
        if isinstance(mixer := layer.mixer, Attention):  # the core refuses any other
            wide = {mixer.query.weight, mixer.key.weight, mixer.value.weight}
        for weight, shape in layer._shapes(sizes):
            yield weight, (shape[0], 2 * size) if weight in wide else shape


@dataclass(frozen=True, kw_only=True, slots=True)
class BlockConvolution:
    """Mixes each row of a block with the rows before it, at a sublayer's input and at its output.

    `y[i] = sum over t of (base[side, t] + d[i, side, t]) * x[i - t]`, where `d` is `projection` of
    the sublayer's normed input, with one value for each `group_size` channels.
    """

    base: Weight
    projection: Linear
    taps: int
    group_size: int

    def _shapes(self, size: int) -> Shapes:
        yield self.base, (2 * self.taps * size,)
        yield from self.projection._shapes(2 * self.taps * (size // self.group_size), size)


@dataclass(frozen=True, kw_only=True, slots=True)
class Selector:
    """Keeps a row's `top_k` best tokens. With `p` the token before and `h` what `head_input` gives,
    the logit of token `c` gains `sum(predecessors[p] * hidden(h) * successors[c])`."""

    predecessors: Weight
    successors: Weight
    hidden: Linear
    rank: int
    top_k: int

    def _shapes(self, sizes: Sizes) -> Shapes:
        yield self.predecessors, (sizes.vocabulary, self.rank)
        yield self.successors, (sizes.vocabulary, self.rank)
        yield from self.hidden._shapes(self.rank, sizes.hidden)


@dataclass(frozen=True, kw_only=True, slots=True)
class Markov:
    """With `m` the row of `embedding` for the token before, a draft's logits gain `head(m)`.

    The chance that it is accepted is `sigmoid(confidence([x, m]))`, where `x` is what the head's
    `head_input` has before its norm, or with `after_norm`, what it gives.
    """

    embedding: Weight
    head: Weight
    rank: int
    confidence: Linear | None = None
    after_norm: bool = False

    def _shapes(self, sizes: Sizes, outputs: int) -> Shapes:
        yield self.embedding, (sizes.vocabulary, self.rank)
        yield self.head, (outputs, self.rank)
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
    """These two replace the model's."""
    logit_cap: float | None = None
    """Logits become `logit_cap * tanh(logit / logit_cap)`."""
    convolutions: Sequence[BlockConvolution] = ()
    """For each layer's mixer and then its feed-forward."""
    selector: Selector | None = None
    embedding: Weight | None = None
    output: DraftOutput | None = None
    target: HeadTarget = field(default_factory=HeadTarget)
    skipped: Sequence[str] = ()
    """As in `ModelIR`."""

    def _shapes(self, sizes: Sizes) -> Shapes:
        yield from _own_shapes(self, sizes)
        yield from self.context_norm._shapes(sizes.hidden)
        for layer in self.layers:
            yield from layer._shapes(sizes)
        for convolution in self.convolutions:
            yield from convolution._shapes(sizes.hidden)
        if self.selector is not None:
            yield from self.selector._shapes(sizes)
        if self.markov is not None:
            outputs = self.output.size if self.output else sizes.vocabulary
            yield from self.markov._shapes(sizes, outputs)


DraftHead: TypeAlias = MtpHead | BlockHead | EagleHead

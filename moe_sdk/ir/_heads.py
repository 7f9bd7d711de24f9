"""Heads that draft a model's next tokens. They borrow its embedding and its output head.

Their mixers must be `Attention`, or `CompressedAttention` without a compressor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from moe_sdk.ir._layers import Input, Layer, Sizes, input_shapes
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
    """Streams are normalised one by one, with the same weights or their own; or all as one."""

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
    """For each layer; if not, each row sees the whole block."""
    head_input: Input
    block_size: int
    mask_token: int
    first_row_drafts: bool = False
    """Whether each row predicts the token after its position, and not the one at it."""
    markov: Markov | None = None

    def _shapes(self, sizes: Sizes) -> Shapes:
        yield from self.context._shapes(sizes.hidden, len(self.taps) * sizes.hidden)
        yield from self.context_norm._shapes(sizes.hidden)
        for layer in self.layers:
            yield from layer._shapes(sizes)
        yield from input_shapes(self.head_input, sizes, for_head=True)
        if self.markov is not None:
            yield from self.markov._shapes(sizes)


DraftHead: TypeAlias = MtpHead | BlockHead

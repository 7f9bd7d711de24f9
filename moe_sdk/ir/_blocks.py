"""A model as blocks, not as tensor operations. Matrices are `[outputs, inputs]`.

Each block lists the weights that it reads and the shapes that they must have, which is all that
the compiler needs to know about it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias


@dataclass(frozen=True, slots=True)
class Weight:
    """A tensor of the checkpoint, or a run of its rows."""

    name: str
    index: int | None = field(default=None, kw_only=True)
    """Takes this item of the first dimension, as for one of a stack of Experts."""
    part: tuple[int, int] = field(default=(0, 1), kw_only=True)
    """`(i, n)` then takes the i-th of n equal runs of rows, as for a fused gate and up."""
    scales: str | None = field(default=None, kw_only=True)
    """For a matrix in FP8, INT8 or MXFP4, the tensor whose values multiply its codes."""


Shapes: TypeAlias = Iterator[tuple[Weight, tuple[int, ...]]]


@dataclass(frozen=True, slots=True)
class Linear:
    weight: Weight
    bias: Weight | None = field(default=None, kw_only=True)

    def _shapes(self, outputs: int, inputs: int) -> Shapes:
        yield self.weight, (outputs, inputs)
        if self.bias is not None:
            yield self.bias, (outputs,)


@dataclass(frozen=True, kw_only=True, slots=True)
class Norm:
    """RMS normalisation, times a weight."""

    weight: Weight
    epsilon: float

    def _shapes(self, hidden_size: int) -> Shapes:
        yield self.weight, (hidden_size,)


@dataclass(frozen=True, kw_only=True, slots=True)
class Rope:
    """Rotary position embedding of the first `2 * len(frequencies)` values of each head."""

    frequencies: Sequence[float]
    """Radians per position, for each pair."""
    pairing: Literal["half", "adjacent"]
    """Whether value `i` pairs with `i + len(frequencies)`, or `2i` with `2i + 1`."""
    divisors: Weight | None = None
    """A stored factor by which each frequency is divided."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Attention:
    """Causal attention, in which query head `h` reads KV head `h // (heads // kv_heads)`."""

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    """Multiplies the scores before the softmax."""
    rope: Rope

    def _shapes(self, hidden_size: int) -> Shapes:
        yield from self.query._shapes(self.heads * self.head_size, hidden_size)
        yield from self.key._shapes(self.kv_heads * self.head_size, hidden_size)
        yield from self.value._shapes(self.kv_heads * self.head_size, hidden_size)
        yield from self.output._shapes(hidden_size, self.heads * self.head_size)
        if self.rope.divisors is not None:
            yield self.rope.divisors, (len(self.rope.frequencies),)


@dataclass(frozen=True, kw_only=True, slots=True)
class FeedForward:
    """`down(silu(gate x) * up x)`: a dense feed-forward, or one Expert."""

    gate: Linear
    up: Linear
    down: Linear
    width: int

    def _shapes(self, hidden_size: int) -> Shapes:
        yield from self.gate._shapes(self.width, hidden_size)
        yield from self.up._shapes(self.width, hidden_size)
        yield from self.down._shapes(hidden_size, self.width)


@dataclass(frozen=True, kw_only=True, slots=True)
class Mixture:
    """The `top_k` Experts that the router scores highest, weighted by a softmax over those."""

    router: Linear
    experts: Sequence[FeedForward]
    top_k: int

    def _shapes(self, hidden_size: int) -> Shapes:
        yield from self.router._shapes(len(self.experts), hidden_size)
        for expert in self.experts:
            yield from expert._shapes(hidden_size)


@dataclass(frozen=True, kw_only=True, slots=True)
class Layer:
    """`x += residual_scale * block(norm(x))`, for the mixer and then for the feed-forward."""

    mixer_norm: Norm
    mixer: Attention
    feed_forward_norm: Norm
    feed_forward: FeedForward | Mixture
    residual_scale: float = 1.0

    def _shapes(self, hidden_size: int) -> Shapes:
        for block in (self.mixer_norm, self.mixer, self.feed_forward_norm, self.feed_forward):
            yield from block._shapes(hidden_size)


@dataclass(frozen=True, kw_only=True, slots=True)
class ChatFormat:
    """What a family needs beyond its checkpoint's own tokenizer and chat template."""

    stop_tokens: Sequence[str] = ()
    """More tokens that end a reply; those that the vocabulary lacks are ignored."""
    gguf_pre_tokenizer: str | None = None
    """Replaces `tokenizer.ggml.pre`, for a family that the converter mislabels."""


@dataclass(frozen=True, kw_only=True, slots=True)
class ModelIR:
    family: str
    vocabulary_size: int
    hidden_size: int
    context_length: int
    """The longest sequence that the model was made for."""
    embedding: Weight
    layers: Sequence[Layer]
    final_norm: Norm
    head: Weight
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    chat: ChatFormat = ChatFormat()
    skipped: Sequence[str] = ()
    """Shell-style patterns for the tensors left unread on purpose. Any other is an error."""

    def _shapes(self) -> Shapes:
        yield self.embedding, (self.vocabulary_size, self.hidden_size)
        for layer in self.layers:
            yield from layer._shapes(self.hidden_size)
        yield from self.final_norm._shapes(self.hidden_size)
        yield self.head, (self.vocabulary_size, self.hidden_size)

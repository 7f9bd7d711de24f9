"""The blocks through which a token sees earlier ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from moe_sdk.ir._weights import Convolution, Linear, Norm, Rope, Shapes, Weight, shape_of


@dataclass(frozen=True, kw_only=True, slots=True)
class Compressor:
    """Makes one entry of each complete group of `ratio` tokens.

    The entry is the mean of `value x`, weighted for each channel by a softmax over the group of
    `gate x + slot_bias[place in the group]`; then `norm`, and `rope` at the group's first position.
    """

    value: Linear
    size: int
    ratio: int
    norm: Norm
    rope: Rope
    gate: Linear | None = None
    slot_bias: Weight | None = None
    overlap: bool = False
    """If set, the projections are twice as wide, and their first halves go to the next group."""

    def _shapes(self, hidden_size: int) -> Shapes:
        width = self.size * (1 + self.overlap)
        for linear in filter(None, (self.value, self.gate)):
            yield from linear._shapes(width, hidden_size)
        yield from shape_of(self.slot_bias, self.ratio, width)
        yield from self.norm._shapes(self.size)
        yield from self.rope._shapes()


@dataclass(frozen=True, kw_only=True, slots=True)
class Indexer:
    """Chooses the `top_k` groups of earlier tokens that score highest; ties go to the earlier.

    A score sums `head_weights(x)[h] * relu(query[h] . key)` over heads. Queries take the rope
    of the keys.
    """

    query: Linear
    """Takes the same input as the query projection of the indexer's attention."""
    heads: int
    keys: Compressor
    top_k: int
    query_norm: Norm | None = None
    head_weights: Linear | None = None

    def _shapes(self, hidden_size: int, query_inputs: int) -> Shapes:
        yield from self.query._shapes(self.heads * self.keys.size, query_inputs)
        yield from self.keys._shapes(hidden_size)
        if self.query_norm is not None:
            yield from self.query_norm._shapes(self.keys.size)
        if self.head_weights is not None:
            yield from self.head_weights._shapes(self.heads, hidden_size)


@dataclass(frozen=True, kw_only=True, slots=True)
class Bottleneck:
    """`norm(down x)`, which queries read in place of `x`."""

    down: Linear
    norm: Norm
    size: int

    def _shapes(self, hidden_size: int) -> Shapes:
        yield from self.down._shapes(self.size, hidden_size)
        yield from self.norm._shapes(self.size)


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
    window: int | None = None
    """The sliding window: how many tokens each token sees, itself included."""
    sinks: Weight | None = None
    """For each head, one more score in the softmax, which carries no value."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    norms_span_heads: bool = False
    """Whether the query and key norms, which precede the rope, span all heads and not each one."""
    gated: bool = False
    """If set, each head's query is followed by as many gates, whose sigmoids scale its output."""
    indexer: Indexer | None = None
    """With an indexer, a token sees only the chosen groups and its own unfinished group."""
    value_epsilon: float | None = None
    """If set, each head's value is RMS-normalised with this epsilon, and no weight."""

    def _shapes(self, hidden_size: int) -> Shapes:
        width, kv_width = self.heads * self.head_size, self.kv_heads * self.head_size
        yield from self.query._shapes(width * (1 + self.gated), hidden_size)
        yield from self.key._shapes(kv_width, hidden_size)
        yield from self.value._shapes(kv_width, hidden_size)
        yield from self.output._shapes(hidden_size, width)
        yield from self.rope._shapes()
        yield from shape_of(self.sinks, self.heads)
        for norm, whole in ((self.query_norm, width), (self.key_norm, kv_width)):
            if norm is not None:
                yield from norm._shapes(whole if self.norms_span_heads else self.head_size)
        if self.indexer is not None:
            yield from self.indexer._shapes(hidden_size, hidden_size)


@dataclass(frozen=True, kw_only=True, slots=True)
class LatentAttention:
    """Attention whose keys and values are maps of one latent, which is all that is cached."""

    query: Linear
    """For each head, `key_size` values and then those that the rope turns."""
    latent: Linear
    """The latent, and then the turned part of the key, which all heads share."""
    latent_norm: Norm
    key_maps: Sequence[Weight]
    """For each head, `[latent_size, key_size]`: the transpose of the map to its key."""
    value_maps: Sequence[Weight]
    """For each head, `[value_size, latent_size]`."""
    output: Linear
    latent_size: int
    key_size: int
    value_size: int
    scale: float
    rope: Rope
    bottleneck: Bottleneck | None = None

    def _shapes(self, hidden_size: int) -> Shapes:
        heads, turned = len(self.key_maps), 2 * len(self.rope.frequencies)
        query_inputs = hidden_size
        if self.bottleneck is not None:
            query_inputs = self.bottleneck.size
            yield from self.bottleneck._shapes(hidden_size)
        yield from self.query._shapes(heads * (self.key_size + turned), query_inputs)
        yield from self.latent._shapes(self.latent_size + turned, hidden_size)
        yield from self.latent_norm._shapes(self.latent_size)
        yield from ((each, (self.latent_size, self.key_size)) for each in self.key_maps)
        yield from ((each, (self.value_size, self.latent_size)) for each in self.value_maps)
        yield from self.output._shapes(hidden_size, heads * self.value_size)
        yield from self.rope._shapes()


@dataclass(frozen=True, kw_only=True, slots=True)
class CompressedAttention:
    """One softmax over a window of tokens and a compressor's entries.

    A token's or an entry's one vector is both key and value, for every head. Each query is
    RMS-normalised without a weight, and the rope is undone on each head's output.
    """

    bottleneck: Bottleneck
    query: Linear
    key_value: Linear
    key_value_norm: Norm
    group_outputs: Sequence[Weight]
    """Each maps the outputs of its equal share of the heads to `group_size` values."""
    group_size: int
    output: Linear
    heads: int
    head_size: int
    scale: float
    rope: Rope
    window: int
    sinks: Weight | None = None
    compressor: Compressor | None = None
    indexer: Indexer | None = None
    """Without an indexer, a token sees every complete entry."""

    def _shapes(self, hidden_size: int) -> Shapes:
        width, groups = self.heads * self.head_size, len(self.group_outputs)
        yield from self.bottleneck._shapes(hidden_size)
        yield from self.query._shapes(width, self.bottleneck.size)
        yield from self.key_value._shapes(self.head_size, hidden_size)
        yield from self.key_value_norm._shapes(self.head_size)
        yield from ((each, (self.group_size, width // groups)) for each in self.group_outputs)
        yield from self.output._shapes(hidden_size, groups * self.group_size)
        yield from self.rope._shapes()
        yield from shape_of(self.sinks, self.heads)
        if self.compressor is not None:
            yield from self.compressor._shapes(hidden_size)
        if self.indexer is not None:
            yield from self.indexer._shapes(hidden_size, self.bottleneck.size)


@dataclass(frozen=True, kw_only=True, slots=True)
class DeltaNet:
    """A gated delta net. Each value head carries a matrix S, and for each token:

        S *= exp(decay * softplus(step x + step_bias))
        S += outer(k, sigmoid(strength x) * (v - k S))

    Its output is `norm(q S) * gate_activation(gate x)`. The convolution gives q, k and v; then k is
    scaled to length 1, and q to `key_size ** -0.5`.
    """

    query_key_value: Linear
    convolution: Convolution
    step: Linear
    step_bias: Weight
    decay: Weight
    strength: Linear | None
    """If None, `step` has for each key head the strengths of its value heads, then their steps."""
    norm: Norm
    gate: Linear | None
    """If None, `query_key_value` has for each key head its q, k, values, and then their gates."""
    output: Linear
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    gate_activation: Literal["silu", "sigmoid"] = "silu"
    decay_is_logarithm: bool = False
    """Whether the checkpoint stores `log(-decay)`."""
    heads_cycle: bool = False
    """If set, value head `j` reads key head `j % key_heads`, and otherwise
    `j // (value_heads // key_heads)`."""

    def _shapes(self, hidden_size: int) -> Shapes:
        width = self.value_heads * self.value_size
        channels = 2 * self.key_heads * self.key_size + width
        yield from self.query_key_value._shapes(channels + width * (not self.gate), hidden_size)
        yield from self.convolution._shapes(channels)
        yield from self.step._shapes(self.value_heads * (1 if self.strength else 2), hidden_size)
        if self.strength is not None:
            yield from self.strength._shapes(self.value_heads, hidden_size)
        yield from ((each, (self.value_heads,)) for each in (self.step_bias, self.decay))
        yield from self.norm._shapes(self.value_size)
        if self.gate is not None:
            yield from self.gate._shapes(width, hidden_size)
        yield from self.output._shapes(hidden_size, width)


@dataclass(frozen=True, kw_only=True, slots=True)
class Mamba2:
    """Each head carries a matrix S. For each token, with `t = softplus(step x + step_bias)`:

        S = exp(decay * t) * S + t * outer(u, B)

    Its output is `norm((S C + skip * u) * silu(gate x))`, where the norm takes each group of heads
    alone. The convolution of `input x` gives each head's u, each group's B, and each group's C.
    """

    input: Linear
    convolution: Convolution
    step: Linear
    step_bias: Weight
    decay: Weight
    skip: Weight
    gate: Linear
    norm: Norm
    output: Linear
    heads: int
    head_size: int
    groups: int
    state_size: int
    least_step: float = 0.0
    most_step: float = math.inf
    """`t` is held within these two."""
    decay_is_logarithm: bool = False
    """Whether the checkpoint stores `log(-decay)`."""

    def _shapes(self, hidden_size: int) -> Shapes:
        width = self.heads * self.head_size
        channels = width + 2 * self.groups * self.state_size
        yield from self.input._shapes(channels, hidden_size)
        yield from self.convolution._shapes(channels)
        yield from self.step._shapes(self.heads, hidden_size)
        yield from ((each, (self.heads,)) for each in (self.step_bias, self.decay, self.skip))
        yield from self.gate._shapes(width, hidden_size)
        yield from self.norm._shapes(width)
        yield from self.output._shapes(hidden_size, width)

"""The blocks of a residual with several streams, each of which starts as the embedding."""

from collections.abc import Sequence
from dataclasses import dataclass

from moe_sdk.ir._weights import (
    ANY_ROWS,
    Convolution,
    Integers,
    Linear,
    Norm,
    Shapes,
    Weight,
    shape_of,
)


@dataclass(frozen=True, kw_only=True, slots=True)
class SinkhornStreams:
    """Manifold-constrained hyper-connections.

    All streams together, RMS-normalised, times `weight` give `pre`, `post` and the square `mix`.
    Each of the three takes its factor of `scales`, and its part of `bias`. The block reads
    `norm(sum((sigmoid(pre) + epsilon) * streams))`, and stream `j` becomes
    `2 sigmoid(post[j]) * output + sum(mix[i][j] * streams[i])`. Before that, `mix` takes a softmax
    of each row, plus `epsilon`, and Sinkhorn's normalisation. The head has only `pre`.
    """

    weight: Weight
    bias: Weight
    scales: Weight
    epsilon: float
    iterations: int
    norm: Norm

    def _shapes(self, hidden_size: int, streams: int, *, for_head: bool) -> Shapes:
        outputs = streams if for_head else (2 + streams) * streams
        yield self.weight, (outputs, streams * hidden_size)
        yield self.bias, (outputs,)
        yield self.scales, (1 if for_head else 3,)
        yield from self.norm._shapes(hidden_size)


@dataclass(frozen=True, kw_only=True, slots=True)
class GatedStreams:
    """With `n` the streams, each normalised by its own part of `norm`, and `s` their number:

    the block reads the mean over streams of `n * sigmoid(up(silu(down(n) / s)))`, and each stream
    gains its output times `2 sigmoid(inject(n) / s)`. The head has no `inject`.
    """

    norm: Norm
    down: Linear
    up: Linear
    rank: int
    inject: Linear | None = None

    def _shapes(self, hidden_size: int, streams: int, *, for_head: bool) -> Shapes:
        width = streams * hidden_size
        yield from self.norm._shapes(width)
        yield from self.down._shapes(self.rank, width)
        yield from self.up._shapes(width, self.rank)
        if self.inject is not None:
            yield from self.inject._shapes(streams, width)


@dataclass(frozen=True, kw_only=True, slots=True)
class NgramEmbedding:
    """An embedding `e` of the last tokens, from a table that stays on disk.

    An n-gram's hash is the XOR of its tokens, latest first, times `multipliers`. For each length
    from 2 on, each head `h` reads row `hash % head_rows[h] + head_offsets[h]`. Each stream then
    gains `u + convolution(convolution_norm(u))`, where `u = sigmoid(sign(d) sqrt|d|) * value(e)`
    and `d = key_norm(key(e)) . query_norm(stream) / sqrt(hidden_size)`.
    """

    table: Sequence[Weight]
    """The table's shards, in the order of their rows."""
    row_size: int
    longest: int
    heads_per_length: int
    multipliers: Integers
    head_rows: Integers
    head_offsets: Integers
    boundary_token: int
    """Stands in for the tokens before a sequence's start, or before an earlier boundary token."""
    key: Linear
    value: Linear
    key_norm: Norm
    query_norm: Norm
    convolution_norm: Norm
    convolution: Convolution

    def _shapes(self, hidden_size: int, streams: int) -> Shapes:
        width, heads = streams * hidden_size, (self.longest - 1) * self.heads_per_length
        yield from ((shard, (ANY_ROWS, self.row_size)) for shard in self.table)
        yield from shape_of(self.multipliers, self.longest)
        yield from shape_of(self.head_rows, heads)
        yield from shape_of(self.head_offsets, heads)
        yield from self.key._shapes(width, heads * self.row_size)
        yield from self.value._shapes(hidden_size, heads * self.row_size)
        for part in (self.key_norm, self.query_norm, self.convolution_norm, self.convolution):
            yield from part._shapes(width)

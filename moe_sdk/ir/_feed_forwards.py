"""The blocks that work on each token alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from moe_sdk.ir._weights import Integers, Linear, Shapes, Weight, shape_of


@dataclass(frozen=True, kw_only=True, slots=True)
class Activation:
    """`g * sigmoid(sharpness * g) * (u + up_offset)`, which by default is `silu(g) * u`."""

    limit: float = math.inf
    """First, the gate `g` is capped at this, and `u` is held within it on both sides."""
    sharpness: float = 1.0
    up_offset: float = 0.0


@dataclass(frozen=True, kw_only=True, slots=True)
class FeedForward:
    """`down(activation(gate x, up x))`: a dense feed-forward, or one Expert."""

    gate: Linear
    up: Linear | None
    """If None, `gate` has twice the rows, and every second one is a row of up."""
    down: Linear
    width: int
    activation: Activation = Activation()

    def _linears(self) -> Iterator[tuple[str, Linear]]:
        if self.up is None:
            yield "gate_up", self.gate
        else:
            yield from (("gate", self.gate), ("up", self.up))
        yield "down", self.down

    def _shapes(self, hidden_size: int) -> Shapes:
        yield from self.gate._shapes(self.width * (2 if self.up is None else 1), hidden_size)
        if self.up is not None:
            yield from self.up._shapes(self.width, hidden_size)
        yield from self.down._shapes(hidden_size, self.width)


@dataclass(frozen=True, kw_only=True, slots=True)
class Mixture:
    """The `top_k` Experts with the highest scores, weighted by those scores times `scale`."""

    router: Linear
    experts: Sequence[FeedForward]
    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax"
    renormalise: bool = True
    """Whether the chosen scores are divided by their sum."""
    scale: float = 1.0
    choice_bias: Weight | None = None
    """Added to the scores when Experts are chosen, but not when their outputs are weighted."""
    choices: Integers | None = None
    """`[vocabulary, top_k]`: the Experts of each token id, whatever their scores."""
    shared: FeedForward | None = None
    """Added for every token, times `sigmoid(shared_gate x)` if there is one."""
    shared_gate: Linear | None = None

    def _shapes(self, hidden_size: int, vocabulary_size: int) -> Shapes:
        yield from self.router._shapes(len(self.experts), hidden_size)
        yield from shape_of(self.choice_bias, len(self.experts))
        yield from shape_of(self.choices, vocabulary_size, self.top_k)
        for expert in filter(None, (*self.experts, self.shared)):
            yield from expert._shapes(hidden_size)
        if self.shared_gate is not None:
            yield from self.shared_gate._shapes(1, hidden_size)

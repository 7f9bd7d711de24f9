"""The blocks that work on each token alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from moe_sdk.ir._weights import Integers, Linear, Norm, Shapes, Weight, shape_of


@dataclass(frozen=True, kw_only=True, slots=True)
class Activation:
    """`function(g) * (u + up_offset)`, which by default is `silu(g) * u`.

    "silu" is `g * sigmoid(sharpness * g)`, "gelu_tanh" is GELU's approximation by tanh, and "relu2"
    is the square of ReLU.
    """

    limit: float = math.inf
    """First, the gate `g` is capped at this, and `u` is held within it on both sides."""
    sharpness: float = 1.0
    up_offset: float = 0.0
    function: Literal["silu", "gelu_tanh", "relu2"] = "silu"


@dataclass(frozen=True, kw_only=True, slots=True)
class FeedForward:
    """`down(activation(gate x, up x))`: a dense feed-forward, or one Expert."""

    gate: Linear | None
    """If None, the feed-forward is `down(function(up x))`."""
    up: Linear | None
    """If None, `gate` has twice the rows, and every second one is a row of up."""
    down: Linear
    width: int
    activation: Activation = Activation()

    def _linears(self) -> Iterator[tuple[str, Linear]]:
        if self.gate is not None:
            yield "gate_up" if self.up is None else "gate", self.gate
        if self.up is not None:
            yield "up", self.up
        yield "down", self.down

    def _shapes(self, size: int) -> Shapes:
        if self.gate is not None:
            yield from self.gate._shapes(self.width * (2 if self.up is None else 1), size)
        if self.up is not None:
            yield from self.up._shapes(self.width, size)
        yield from self.down._shapes(size, self.width)


@dataclass(frozen=True, kw_only=True, slots=True)
class ExpertGroups:
    """The Experts form `count` equal runs, and are chosen within the `top_k` best of those."""

    count: int
    top_k: int
    scored_by: int
    """A group's score is the sum of this many of its highest, with the bias for choosing."""


@dataclass(frozen=True, kw_only=True, slots=True)
class ExpertLatent:
    """The Experts read `down x`, of this size, and the weighted sum of their outputs takes `up`."""

    down: Linear
    up: Linear
    size: int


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
    groups: ExpertGroups | None = None
    expert_scales: Weight | None = None
    """One more factor for the output of each Expert."""
    router_input: Norm | None = None
    """The router reads the residual through this norm, in place of its sublayer's."""
    latent: ExpertLatent | None = None

    def _expert_size(self, hidden_size: int) -> int:
        return hidden_size if self.latent is None else self.latent.size

    def _shapes(self, hidden_size: int, vocabulary_size: int) -> Shapes:
        yield from self.router._shapes(len(self.experts), hidden_size)
        yield from shape_of(self.choice_bias, len(self.experts))
        yield from shape_of(self.expert_scales, len(self.experts))
        yield from shape_of(self.choices, vocabulary_size, self.top_k)
        size = self._expert_size(hidden_size)
        for expert in self.experts:
            yield from expert._shapes(size)
        for part in (self.shared, self.router_input):
            yield from part._shapes(hidden_size) if part else ()
        if self.latent is not None:
            yield from self.latent.down._shapes(size, hidden_size)
            yield from self.latent.up._shapes(hidden_size, size)
        if self.shared_gate is not None:
            yield from self.shared_gate._shapes(1, hidden_size)

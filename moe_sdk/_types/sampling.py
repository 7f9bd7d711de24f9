"""How tokens are drawn."""

import dataclasses
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moe_sdk._base import validate

LogitsProcessor: TypeAlias = Callable[
    [list[int], NDArray[np.float32]], ArrayLike | Awaitable[ArrayLike]
]

# Far beyond any useful setting, and well inside float32.
_HUGE = 1e30
_RANGES = {
    "temperature": (0, _HUGE),
    "top_p": (1 / _HUGE, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1 / _HUGE, _HUGE),
    "presence_penalty": (-_HUGE, _HUGE),
    "frequency_penalty": (-_HUGE, _HUGE),
}


class _Biases(Mapping[int, float]):
    """A mapping that is frozen, hashable and picklable, as the Sampling that holds it is."""

    def __init__(self, biases: object) -> None:
        if not isinstance(biases, Mapping):
            raise TypeError("logit_bias must map token ids to numbers")
        self._items = {
            validate.integer("a token id in logit_bias", token, 0): validate.number(
                "a bias in logit_bias", bias, -math.inf, _HUGE
            )
            for token, bias in biases.items()
        }

    def __getitem__(self, token: int) -> float:
        return self._items[token]

    def __iter__(self) -> Iterator[int]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


@dataclass(frozen=True, kw_only=True, slots=True)
class Sampling:
    """Settings for drawing tokens. A field left out takes the session's, then the checkpoint's.

    They apply in this order: logit_bias, the penalties, temperature, top_k, top_p, min_p.
    """

    temperature: float | None = None
    """0 always takes the most likely token."""
    top_k: int | None = None
    """Keep this many of the most likely tokens; 0 keeps all."""
    top_p: float | None = None
    """Keep the fewest most likely tokens whose probabilities reach this sum."""
    min_p: float | None = None
    """Drop tokens whose probability is below this share of the best one's."""
    seed: int | None = None
    """Without one, each new reply draws its own and reports it in `Reply.seed`."""
    repetition_penalty: float | None = None
    """Divides a positive logit, or multiplies a negative one, of any token in the context."""
    presence_penalty: float | None = None
    """Subtracted once from each token that is already in the reply."""
    frequency_penalty: float | None = None
    """Subtracted once for each time that a token is already in the reply."""
    logit_bias: Mapping[int, float] | None = None
    """Added to these tokens' logits; `-math.inf` forbids a token."""

    def __post_init__(self) -> None:
        checked: dict[str, object] = {
            name: validate.number(name, getattr(self, name), least, most)
            for name, (least, most) in _RANGES.items()
            if getattr(self, name) is not None
        }
        if self.top_k is not None:
            checked["top_k"] = validate.integer("top_k", self.top_k, 0)
        if self.seed is not None:
            checked["seed"] = validate.integer("seed", self.seed, -(2**63), 2**64 - 1)
        if self.logit_bias is not None:
            checked["logit_bias"] = _Biases(self.logit_bias)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def _over(self, fallback: Self) -> Self:
        """These settings, with the fields left out taken from `fallback`."""
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return dataclasses.replace(
            fallback, **{name: value for name, value in given.items() if value is not None}
        )


# For a checkpoint that says nothing. Chat models ramble at a temperature of 1 with no cut-off.
DEFAULT_SAMPLING = Sampling(
    temperature=0.7,
    top_k=0,
    top_p=1,
    min_p=0,
    repetition_penalty=1,
    presence_penalty=0,
    frequency_penalty=0,
    logit_bias={},
)


def checked_sampling(sampling: object, vocabulary_size: int) -> Sampling:
    """The `sampling` argument of a call, for a model with this many tokens."""
    if sampling is None:
        return Sampling()
    if not isinstance(sampling, Sampling):
        raise TypeError(f"sampling must be a Sampling, not {type(sampling).__name__}")
    validate.token_ids("logit_bias", sampling.logit_bias or (), vocabulary_size)
    return sampling

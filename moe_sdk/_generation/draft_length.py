"""Chooses a draft's length from measured acceptance and cost. Plain arithmetic.

Costs are in plain steps. Those of a longer step are measured and not modelled, since they depend
on how many more Experts it touches, and on whether they come from disk.
"""

from collections import deque
from dataclasses import dataclass

LENGTHS = (1, 2, 4, 8, 16)
# The cost of each drafted token, until a step with a draft has been measured.
_GUESSED_COST = 0.3
_LEAST_GAIN = 1.05
# A drafter that takes longer to propose nothing has failed.
_FREE_SHARE_OF_A_STEP = 0.1
# The weight that the past keeps at each new measurement.
_MEMORY_OF_ACCEPTANCE = 0.9
_MEMORY_OF_TIME = 0.7
# A cost that stopped the drafting is slowly forgotten, in case it was a passing one.
_MEMORY_OF_UNUSED_COST = 0.995
# The machine's speed and the context's length both change what a plain step takes.
_ROUNDS_BETWEEN_PLAIN_STEPS = 16


@dataclass(slots=True)
class _Rate:
    hits: float
    trials: float

    def add(self, hits: int, trials: int) -> None:
        if trials:
            self.hits = self.hits * _MEMORY_OF_ACCEPTANCE + hits
            self.trials = self.trials * _MEMORY_OF_ACCEPTANCE + trials

    @property
    def value(self) -> float:
        return self.hits / self.trials


def _blend(old: float | None, new: float) -> float:
    return new if old is None else _MEMORY_OF_TIME * old + (1 - _MEMORY_OF_TIME) * new


class Tuner:
    def __init__(self) -> None:
        # A lookup that gets its first token right mostly gets the rest, so the two are kept apart.
        self._first, self._later = _Rate(0.7, 1), _Rate(1.6, 2)
        self._costs: dict[int, float] = {}
        # Seconds for each token. The least counts, since a model's first draft takes a prefill.
        self._drafter_seconds: deque[float] = deque(maxlen=3)
        self._rounds = 0
        self.plain_seconds: float | None = None
        self.length = self._best_length()
        """0 while drafting loses."""

    @property
    def wants_plain_step(self) -> bool:
        return self.plain_seconds is None or self._rounds >= _ROUNDS_BETWEEN_PLAIN_STEPS

    def _gain(self, length: int) -> float:
        later = self._later.value
        tokens = 1 + self._first.value * sum(later**index for index in range(length))
        nearest = min(self._costs, key=lambda known: abs(known - length), default=None)
        cost = _GUESSED_COST if nearest is None else self._costs[nearest]
        if len(self._drafter_seconds) > 1 and self.plain_seconds:
            cost += min(self._drafter_seconds) / self.plain_seconds
        return tokens / (1 + length * cost)

    def _best_length(self) -> int:
        gain, length = max((self._gain(length), length) for length in LENGTHS)
        return length if gain >= _LEAST_GAIN else 0

    def on_plain_step(self, seconds: float) -> None:
        self.plain_seconds, self._rounds = _blend(self.plain_seconds, seconds), 0
        for length, cost in self._costs.items():
            if cost > _GUESSED_COST:
                self._costs[length] = max(cost * _MEMORY_OF_UNUSED_COST, _GUESSED_COST)

    def on_proposal(self, count: int, seconds: float) -> None:
        if count:
            self._drafter_seconds.append(seconds / count)
        elif self.plain_seconds and seconds > _FREE_SHARE_OF_A_STEP * self.plain_seconds:
            self.on_outcome(1, 0)

    def on_step(self, proposed: int, seconds: float) -> None:
        self._rounds += 1
        if self.plain_seconds:
            length = min(LENGTHS, key=lambda known: abs(known - proposed))
            cost = max(seconds / self.plain_seconds - 1, 0) / proposed
            self._costs[length] = _blend(self._costs.get(length), cost)

    def on_outcome(self, proposed: int, accepted: int) -> None:
        self._first.add(min(accepted, 1), 1)
        if accepted:
            self._later.add(accepted - 1, accepted - 1 + (accepted < proposed))
        self.length = self._best_length()

"""Chooses which Experts the devices hold, from how much each has been used of late."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from moe_sdk._planner.devices import Pool

_HALF_LIFE_TOKENS = 512
# A newcomer must be this much more used than its victim, so that chance alone moves nothing.
_FACTOR_TO_REPLACE = 1.25
_MARGIN_TO_REPLACE = 1.5
# Uploads share the device's queue with the passes, so replacing is kept to a small part of them.
_USES_FOR_A_REPLACEMENT = 32
_ROUND_BYTES = 64 << 20


@dataclass(slots=True)
class Moves:
    evicted: list[int] = field(default_factory=list)
    admitted: list[int] = field(default_factory=list)


class Admission:
    def __init__(
        self, pools: Sequence[Pool], *, key_count: int, uses_per_token: int, fills_ahead: bool
    ) -> None:
        """With `fills_ahead`, free slots take Experts that have not been used yet."""
        self.pools = pools
        self._keys = [np.asarray(pool.keys) for pool in pools]
        self._uses_per_token = uses_per_token
        self._fills_ahead = fills_ahead
        self._counted = np.zeros(key_count, np.uint64)
        self._scores = np.zeros(key_count)
        self._replacements = [0.0] * len(pools)

    def count(self, tokens: NDArray[np.uint64]) -> None:
        """Takes how many tokens have gone to each Expert in all."""
        uses = (tokens - self._counted).astype(float)
        self._counted[:] = tokens
        self._scores *= 0.5 ** (uses.sum() / self._uses_per_token / _HALF_LIFE_TOKENS)
        self._scores += uses
        for at, keys in enumerate(self._keys):
            earned = uses[keys].sum() / _USES_FOR_A_REPLACEMENT
            self._replacements[at] = min(self._replacements[at] + earned, self.pools[at].slots)

    def choose(self, held: NDArray[np.bool_], slots: Sequence[int]) -> Moves:
        """One round, for pools that really have this many slots."""
        moves, scores = Moves(), self._scores
        for at, keys in enumerate(self._keys):
            most = max(1, _ROUND_BYTES // len(self.pools) // self.pools[at].slot_bytes)
            inside, outside = keys[held[keys]], keys[~held[keys]]
            if not self._fills_ahead:
                outside = outside[scores[outside] > 0]
            best = outside[np.argsort(-scores[outside], kind="stable")[:most]]
            free = slots[at] - len(inside)
            rivals = best[free:][: min(int(self._replacements[at]), len(inside))]
            victims = inside[np.argsort(scores[inside], kind="stable")[: len(rivals)]]
            wins = scores[rivals] > _FACTOR_TO_REPLACE * scores[victims] + _MARGIN_TO_REPLACE
            self._replacements[at] -= int(wins.sum())
            moves.evicted += victims[wins].tolist()
            moves.admitted += best[:free].tolist() + rivals[wins].tolist()
        return moves

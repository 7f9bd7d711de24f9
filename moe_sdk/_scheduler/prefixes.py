"""Finds the sequence that spares a prompt the most work.

Sequences are kept in the order of their tokens, so those that share the most with a prompt lie
on either side of the place where it would go.
"""

import bisect
import weakref
from dataclasses import dataclass
from typing import Self

from moe_sdk._base.validate import TokenArray
from moe_sdk._scheduler.sequence import Sequence, shared_length

# Only sequences that share much and lack a checkpoint for it make a search go past the first.
_MOST_NEIGHBOURS = 32


@dataclass(frozen=True, slots=True)
class Match:
    sequence: Sequence | None = None
    shared: int = 0
    usable: int = 0
    """Where the prompt could go on. Logits are not cached, so its last token always runs."""

    @classmethod
    def of(cls, sequence: Sequence | None, tokens: TokenArray) -> Self:
        if sequence is None:
            return cls()
        shared = shared_length(sequence.tokens, tokens)
        return cls(sequence, shared, sequence.checkpoints.last_within(min(shared, len(tokens) - 1)))


class PrefixIndex:
    def __init__(self) -> None:
        self.changes: weakref.WeakSet[Sequence] = weakref.WeakSet()
        """Those that are new, or out of place. They are sorted in before the next search."""
        self._keys: dict[Sequence, tuple[bytes, int]] = {}
        self._sorted: list[Sequence] = []

    def remove(self, sequence: Sequence) -> None:
        self.changes.discard(sequence)
        if sequence in self._keys:
            del self._sorted[self._place(self._keys[sequence])]
            del self._keys[sequence]

    def _place(self, key: tuple[bytes, int]) -> int:
        return bisect.bisect_left(self._sorted, key, key=self._keys.__getitem__)

    def search(self, tokens: TokenArray, best: Match) -> tuple[Match, int]:
        """A match that is better than `best`, or else that; and the most that any shares."""
        for sequence in list(self.changes):
            self.remove(sequence)
            key = self._keys[sequence] = (sequence.tokens.tobytes(), id(sequence))
            self._sorted.insert(self._place(key), sequence)
        at, most_shared = self._place((tokens.tobytes(), 0)), best.shared
        before = self._sorted[max(at - _MOST_NEIGHBOURS, 0) : at][::-1]
        for side in (self._sorted[at : at + _MOST_NEIGHBOURS], before):
            for sequence in side:
                match = Match.of(sequence, tokens)
                most_shared = max(most_shared, match.shared)
                if match.usable > best.usable:
                    best = match
                if min(match.shared, len(tokens) - 1) <= best.usable:
                    break
        return best, most_shared

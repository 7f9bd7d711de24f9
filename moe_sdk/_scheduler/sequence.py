"""Native state, and what is known here of the tokens that it caches.

That knowledge lags behind a running step. It never names a token that the core holds otherwise,
and if it names a checkpoint that has gone, the step that relies on it says so.
"""

import weakref
from array import array
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from moe_sdk._base.validate import TokenArray


def shared_length(first: TokenArray, second: TokenArray) -> int:
    length = min(len(first), len(second))
    if not length:
        return 0
    differs = np.frombuffer(first, np.int32, length) != np.frombuffer(second, np.int32, length)
    at = int(differs.argmax())
    return at if differs[at] else length


@dataclass(frozen=True, slots=True)
class Checkpoints:
    """The lengths from which a sequence can go on."""

    interval: int
    """Its multiples are among them; 0 if every length is."""
    all_from: int = 0
    others: tuple[int, ...] = ()

    def last_within(self, length: int) -> int:
        if length >= self.all_from:
            return length
        regular = length - length % self.interval
        return max([regular, *(other for other in self.others if other <= length)])

    def up_to(self, checkpoint: int) -> "Checkpoints":
        others = tuple(other for other in self.others if other <= checkpoint)
        return Checkpoints(self.interval, min(self.all_from, checkpoint), others)


@dataclass(eq=False, kw_only=True)
class Sequence:
    handle: Any
    """None once it has been released."""
    checkpoints: Checkpoints
    changes: "weakref.WeakSet[Sequence] | None"
    """It adds itself to this when its tokens change. None if no other session may use it."""
    tokens: TokenArray = field(default_factory=lambda: array("i"))
    busy: bool = False
    """A step holds it."""
    prompt_length: int = 0
    preamble_length: int = 0
    """A checkpoint to keep where the system prompt ends."""
    branch_length: int = 0
    """And one where another sequence was seen to part from this one."""

    def cut_back(self, checkpoint: int) -> None:
        """The core follows with the next step."""
        self.checkpoints = self.checkpoints.up_to(checkpoint)
        self._set_tail(checkpoint, array("i"))

    def record(self, event: Any, tokens: TokenArray) -> None:
        """Takes in the core's report that it holds the first few of `tokens`."""
        if interval := self.checkpoints.interval:
            found = event.checkpoints
            self.checkpoints = Checkpoints(interval, found.all_from, tuple(found.others))
        first = min(len(self.tokens), event.count)
        self._set_tail(first, tokens[first : event.count])

    def _set_tail(self, first: int, tail: TokenArray) -> None:
        self.tokens[first:] = tail
        if self.changes is not None:
            self.changes.add(self)

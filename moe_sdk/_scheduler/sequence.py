"""A native sequence as the scheduler knows it, and the index that finds one by its prefix.

That knowledge lags behind a running step. It never names a token that the core holds otherwise.
If it names a checkpoint that has gone, the step that relies on the checkpoint says so.
"""

import bisect
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, Protocol, Self, TypeVar

from moe_sdk._base.validate import TokenArray
from moe_sdk._native.protocol import Checkpoints
from moe_sdk._types.tokens import common_prefix_length

# Fewer tokens than this are not worth a checkpoint, a sequence or a wait of their own.
FEW_TOKENS = 16
# A search goes past the nearest neighbour only if that one cannot be used.
_MOST_NEIGHBOURS = 32


@dataclass(eq=False, kw_only=True)
class Sequence:
    handle: object
    """None once the sequence has been released."""
    is_public: bool
    """Other sessions may reuse its prefixes."""
    checkpoint_tokens: int
    """Each multiple of this is a checkpoint. With 0, every length is one."""
    regular_from: int = 0
    """Multiples below this may not be, since restored state can lack some."""
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    tokens: TokenArray = field(default_factory=lambda: array("i"))
    leave_step: Callable[[], None] | None = None
    """Set while a step holds the sequence."""

    prompt_length: int = 0
    preamble_length: int = 0
    """A checkpoint to keep where the system prompt ends."""
    branch_length: int = 0
    """A checkpoint to keep where another sequence was seen to part from this one."""
    shared_length: int = 0
    """The state up to here may belong to another sequence too, so writing to it takes a copy."""
    paged_length: int = 0
    """A prompt takes all its pages with its first chunk, so this may be past the tokens."""

    @property
    def is_busy(self) -> bool:
        return self.leave_step is not None

    def last_checkpoint(self, length: int) -> int:
        if length >= self.checkpoints.all_from:
            return length
        regular = length - length % self.checkpoint_tokens
        regular *= regular >= self.regular_from
        return max([regular, *(other for other in self.checkpoints.others if other <= length)])

    def cut_back(self, checkpoint: int) -> None:
        others = tuple(other for other in self.checkpoints.others if other <= checkpoint)
        self.checkpoints = Checkpoints(min(self.checkpoints.all_from, checkpoint), others)
        self.shared_length = self.paged_length = checkpoint
        self.regular_from = min(self.regular_from, checkpoint)
        del self.tokens[checkpoint:]


@dataclass(frozen=True, slots=True)
class Match:
    """How much of a prompt a sequence has."""

    sequence: Sequence | None = None
    common: int = 0
    usable: int = 0
    """Where the prompt could go on. Logits are not cached, so its last token always runs."""

    @classmethod
    def of(cls, sequence: Sequence | None, tokens: TokenArray) -> Self:
        if sequence is None:
            return cls()
        common = common_prefix_length(sequence.tokens, tokens)
        return cls(sequence, common, sequence.last_checkpoint(min(common, len(tokens) - 1)))


class _HasTokens(Protocol):
    tokens: TokenArray


_Item = TypeVar("_Item", bound=_HasTokens)


class PrefixIndex(Generic[_Item]):
    """Items sorted by their tokens, so that a prompt's best matches lie on either side of it."""

    def __init__(self) -> None:
        self._unsorted: dict[_Item, None] = {}
        self._keys: dict[_Item, tuple[bytes, int]] = {}
        self._sorted: list[_Item] = []

    def update(self, item: _Item) -> None:
        """For an item that is new or has changed. It is sorted in at the next search."""
        self._unsorted[item] = None

    def remove(self, item: _Item) -> None:
        self._unsorted.pop(item, None)
        if item in self._keys:
            del self._sorted[self._place(self._keys[item])]
            del self._keys[item]

    def _place(self, key: tuple[bytes, int]) -> int:
        return bisect.bisect_left(self._sorted, key, key=self._keys.__getitem__)

    def neighbours(self, tokens: TokenArray) -> tuple[list[_Item], list[_Item]]:
        """The items on each side of these tokens, the nearest first."""
        for item in list(self._unsorted):
            self.remove(item)
            key = self._keys[item] = (item.tokens.tobytes(), id(item))
            self._sorted.insert(self._place(key), item)
        at = self._place((tokens.tobytes(), 0))
        before = self._sorted[max(at - _MOST_NEIGHBOURS, 0) : at]
        return self._sorted[at : at + _MOST_NEIGHBOURS], before[::-1]

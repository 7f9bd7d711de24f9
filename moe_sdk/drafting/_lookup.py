"""Drafters that look the latest tokens up in a text, and propose what follows them there."""

import itertools
from array import array
from collections.abc import Iterable, Sequence

from moe_sdk._base import validate
from moe_sdk._generation.speculation import current_target

# Longer runs first, since they tell the repeated parts of a file apart.
_RUNS = (32, 16, 8, 5, 3, 2)
_ID_BYTES = 4
# One token is evidence only this close to where it was expected.
_NEAR_TOKENS = 8


def _packed(ids: Iterable[int]) -> bytes:
    return array("i", ids).tobytes()


def _end_of_last(text: bytes, run: bytes, end: int) -> int | None:
    """All positions count tokens."""
    at = text.rfind(run, 0, end * _ID_BYTES)
    while at >= 0 and at % _ID_BYTES:
        at = text.rfind(run, 0, at + len(run) - 1)
    return None if at < 0 else (at + len(run)) // _ID_BYTES


def _end_of_first(text: bytes, run: bytes, least_end: int) -> int | None:
    at = text.find(run, max(least_end * _ID_BYTES - len(run), 0))
    while at >= 0 and at % _ID_BYTES:
        at = text.find(run, at + 1)
    return None if at < 0 else (at + len(run)) // _ID_BYTES


class NGramDrafter(validate.Sealed):
    """Proposes what followed the last few tokens when they last came up in the context.

    It needs no setting up, and suits replies that quote, edit or repeat their prompt.
    """

    async def propose(self, tokens: Sequence[int], limit: int) -> Sequence[int]:
        text = _packed(tokens)
        for count in _RUNS:
            if end := _end_of_last(text, text[-count * _ID_BYTES :], len(tokens) - 1):
                # What runs into the end of the context is taken to repeat.
                return list(itertools.islice(itertools.cycle(tokens[end : end + limit]), limit))
        return []


class PredictionDrafter(validate.Sealed):
    """Proposes the ids of the text that the reply is expected to be, and finds its place in them
    again after the reply has departed from it. It follows one reply at a time."""

    def __init__(self, ids: Iterable[int]) -> None:
        self._ids = validate.token_ids("ids", ids, 2**31)
        self._text = self._ids.tobytes()
        self._start = self._seen = -1
        self._place = 0

    def _reply_length(self, tokens: Sequence[int]) -> int:
        if (target := current_target.get()) is not None:
            start = target.rules.reply_position
        else:
            start = self._start if 0 <= self._seen <= len(tokens) else len(tokens)
        if start != self._start or len(tokens) < self._seen:
            self._place = 0
        self._start, self._seen = start, len(tokens)
        return len(tokens) - start

    def _find(self, tokens: Sequence[int], written: int) -> int | None:
        for count in sorted({min(run, written) for run in _RUNS} - {0, 1}, reverse=True):
            run = _packed(tokens[-count:])
            ahead = _end_of_first(self._text, run, self._place)
            if end := ahead or _end_of_last(self._text, run, self._place):
                return end
        end = _end_of_first(self._text, _packed(tokens[-1:]), self._place + 1) if written else None
        return end if end and end <= self._place + _NEAR_TOKENS else None

    async def propose(self, tokens: Sequence[int], limit: int) -> Sequence[int]:
        # Text that is nowhere in it is an insertion, after which it may go on where it was.
        self._place = self._find(tokens, self._reply_length(tokens)) or self._place
        return self._ids[self._place : self._place + limit].tolist()

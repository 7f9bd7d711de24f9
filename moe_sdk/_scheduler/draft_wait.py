"""Holds the next quick step for a moment, for drafts that are about to come.

A request that drafts goes back to its reader after every pass. Without a wait, two that are out of
phase would alternate in steps of their own for good. Only a reader that was on time with its last
draft is waited for, so a slow drafter delays only its own session. The time that the model's own
head takes does not count, since no step could run meanwhile.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from moe_sdk._scheduler.request import Request, Slot

# A reader has this long for each token and for its draft, or this share of the pass if longer.
_LEAST_PATIENCE_SECONDS = 0.004
_PATIENCE_SHARE_OF_A_PASS = 1 / 4
_MOST_HEAD_SECONDS = 1.0


@dataclass(slots=True)
class _Round:
    due: float
    is_awaited: bool
    has_one_token: bool
    has_asked_head: bool = False


class DraftWait:
    def __init__(self) -> None:
        self._rounds: dict[Request, _Round] = {}

    def on_draws(self, request: Request, count: int, pass_seconds: float, now: float) -> None:
        if request.drafting and not request.ended:
            patience = max(_LEAST_PATIENCE_SECONDS, _PATIENCE_SHARE_OF_A_PASS * pass_seconds)
            self._rounds[request] = _Round(now + patience, not request.drafts_late, count == 1)
            request.drafts_late = True  # until it shows otherwise

    def on_limit(self, request: Request, now: float) -> None:
        """The reader has taken a token, brought its draft or gone away."""
        if (current := self._rounds.pop(request, None)) is None or now > current.due:
            return
        if request.is_runnable:
            request.drafts_late = False
        elif request.length_limit:
            current.due = max(current.due, now + _LEAST_PATIENCE_SECONDS)
            self._rounds[request] = current

    def _live_round(self, slot: Slot, now: float) -> _Round | None:
        rounds = self._rounds.items()
        return next((each for key, each in rounds if key.slot is slot and each.due > now), None)

    def on_head_asked(self, slot: Slot, now: float) -> None:
        if (current := self._live_round(slot, now)) is not None:
            current.due, current.has_asked_head = now + _MOST_HEAD_SECONDS, True

    def on_head_answered(self, slot: Slot, now: float) -> None:
        if (current := self._live_round(slot, now)) is not None:
            current.due = now + _LEAST_PATIENCE_SECONDS

    def expects_more(self, now: float) -> bool:
        """Whether another reader may be about to ask the head for a draft."""
        rounds = self._rounds.values()
        return any(
            each.is_awaited and each.due > now and not each.has_asked_head for each in rounds
        )

    def until(self, queued: Iterable[Request], now: float) -> float:
        """How long a step of these requests should wait."""
        self._rounds = {request: each for request, each in self._rounds.items() if each.due > now}
        awaited = [each for each in self._rounds.values() if each.is_awaited]
        # A plain reply may take a pass alone while another's reader has several tokens to read.
        if awaited and not any(request.drafting for request in queued):
            awaited = [each for each in awaited if each.has_one_token]
        return max((each.due for each in awaited), default=-math.inf)

"""Asks a session's drafter for drafts, and keeps count of what becomes of them.

While drafting loses, drafts are not verified but compared with the tokens that come anyway. That
costs the engine nothing, and shows when to start again.
"""

import itertools
import numbers
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass

from moe_sdk._base.progress import report
from moe_sdk._base.validate import TokenArray
from moe_sdk._conversation.reply_options import ReplyOptions
from moe_sdk._generation.draft_length import Tuner
from moe_sdk._loader.resources import LoadedModel
from moe_sdk._native.protocol import MOST_DRAFT_TOKENS, Draw, DrawRules
from moe_sdk._scheduler.request import Slot
from moe_sdk._types.drafter import Drafter, Verification
from moe_sdk._types.reply import Token

_TRIAL_TOKENS = 4
_SHARE_OF_TIME_FOR_TRIALS = 0.01


@dataclass(frozen=True, kw_only=True, slots=True)
class Target:
    """What the built-in drafters may know of the reply that they draft for."""

    model: LoadedModel
    slot: Slot
    rules: DrawRules


# Not an argument, so that it reaches a built-in drafter through one of the application's own.
current_target: ContextVar[Target | None] = ContextVar("moe_sdk target", default=None)


def _usable(draft: object, limit: int, vocabulary_size: int) -> tuple[int, ...]:
    """An id outside the vocabulary is only a wrong guess, so the draft ends before it."""
    is_list = isinstance(draft, Iterable) and not isinstance(draft, str | bytes)
    ids = list(itertools.islice(draft, limit)) if isinstance(draft, Iterable) else []
    if not (is_list and all(isinstance(each, numbers.Integral) for each in ids)):
        raise TypeError(f"a drafter must propose a sequence of token ids, not {draft!r:.80}")
    return tuple(itertools.takewhile(lambda each: 0 <= each < vocabulary_size, map(int, ids)))


class Speculator:
    def __init__(self) -> None:
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self._tuner = Tuner()
        self._tuned_for: int | None = None
        self._trial: tuple[int, ...] = ()
        self._trial_hits = 0
        self._trial_seconds = 0.0
        """How long the drafter may yet take for trials."""
        self._proposed: tuple[int, ...] = ()
        self._delivered: list[Token] = []
        self._unreported: deque[tuple[Callable[[Verification], object], Verification]] = deque()

    def _length(self, options: ReplyOptions) -> int:
        if options.drafter is None:
            return 0
        if self._tuned_for != id(options.drafter):
            self._tuner, self._tuned_for = Tuner(), id(options.drafter)
        length = options.draft_length
        return self._tuner.length if length is None else min(length, MOST_DRAFT_TOKENS)

    def drafts_now(self, options: ReplyOptions) -> bool:
        """Whether drafts are being verified, in which case the engine must not run ahead."""
        return self._length(options) > 0

    async def _ask(
        self, drafter: Drafter, target: Target, tokens: TokenArray, limit: int
    ) -> tuple[int, ...]:
        started, previous = time.perf_counter(), current_target.set(target)
        try:
            draft = await drafter.propose(tokens.tolist(), limit)
        finally:
            current_target.reset(previous)
        usable = _usable(draft, limit, target.model.plan.vocabulary_size)
        seconds = time.perf_counter() - started
        self._tuner.on_proposal(len(usable), seconds)
        self._trial_seconds -= seconds if self._tuner.length == 0 else 0
        return usable

    async def draft(
        self, options: ReplyOptions, target: Target, tokens: TokenArray, room: int
    ) -> tuple[int, ...]:
        """A draft of at most `room` tokens. Call it only if `drafts_now`."""
        is_auto = options.draft_length is None
        if options.drafter is None or room < 1 or (is_auto and self._tuner.wants_plain_step):
            return ()
        return await self._ask(options.drafter, target, tokens, min(self._length(options), room))

    async def trial_draft(
        self, options: ReplyOptions, target: Target, tokens: TokenArray, room: int
    ) -> tuple[int, ...]:
        """A draft to `compare`, if one is due. Call it only if not `drafts_now`."""
        is_due = not self._trial and self._trial_seconds >= 0 and options.draft_length is None
        if options.drafter is None or room < 1 or not is_due:
            return ()
        self._trial_seconds = 0
        return await self._ask(options.drafter, target, tokens, min(_TRIAL_TOKENS, room))

    def compare(self, draft: tuple[int, ...]) -> None:
        """Scores a trial draft against the tokens that come next."""
        if draft:
            self._trial, self._trial_hits = draft, 0

    def on_token(self, draw: Draw, token: Token, options: ReplyOptions) -> None:
        """For each token that a stream delivers."""
        tuner = self._tuner
        if draw.proposed:
            self._proposed, self._delivered = draw.proposed, []
            self.drafted_tokens += len(draw.proposed)
            tuner.on_step(len(draw.proposed), draw.seconds)
        elif draw.seconds:
            tuner.on_plain_step(draw.seconds)
            self._trial_seconds += _SHARE_OF_TIME_FOR_TRIALS * draw.seconds
        self.accepted_tokens += token.drafted
        if self._proposed:
            self._delivered.append(token)
            if not token.drafted or token.finish_reason:
                self._end_round(options)
        if self._trial:
            is_hit = self._trial[self._trial_hits] == token.id
            self._trial_hits += is_hit
            if not is_hit or self._trial_hits == len(self._trial):
                tuner.on_outcome(len(self._trial), self._trial_hits)
                self._trial = ()

    def _end_round(self, options: ReplyOptions) -> None:
        tokens = tuple(self._delivered)
        accepted = sum(token.drafted for token in tokens)
        self._tuner.on_outcome(len(self._proposed), accepted)
        if options.on_verify is not None:
            step = Verification(proposed=self._proposed, accepted=accepted, tokens=tokens)
            self._unreported.append((options.on_verify, step))
        self._proposed = ()

    def forget(self) -> None:
        """Call it when the tokens that were drawn ahead are dropped."""
        self._proposed = self._trial = ()

    async def report(self) -> None:
        """Calls `on_verify`. That waits for the next read, so that raising cannot lose a token."""
        while self._unreported:
            await report(*self._unreported.popleft())

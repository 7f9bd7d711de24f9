"""Works out which tokens may come next in one reply.

Its state follows from the reply's tokens alone, so a resume, a fork or a restore makes it anew.
"""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import anyio.to_thread

from moe_sdk._guidance.grammars import Grammars
from moe_sdk._guidance.matcher import Matcher, allows
from moe_sdk._guidance.strict_calls import StrictCalls
from moe_sdk._text.assets import TextAssets
from moe_sdk._text.markup.protocol import Markup, Opening, Wanted
from moe_sdk._text.reader import Reader

# The library holds the GIL while it takes tokens.
_TOKENS_AT_ONCE = 256


@dataclass(frozen=True, kw_only=True, slots=True)
class Constraints:
    wanted: Wanted
    grammar: Wanted | None
    """What to compile: the whole reply, or else only its calls."""
    max_reasoning_tokens: int | None
    banned: frozenset[int]
    """The tokens that the sampler will never draw."""


@dataclass(slots=True)
class ReasoningCap:
    """Ends the reasoning once it has had its tokens."""

    markup: Markup
    reader: Reader
    wanted: Wanted
    tokens_left: int
    _closing: tuple[int, ...] = ()
    """The tokens that are still to be forced."""
    _has_just_closed: bool = False

    def copy(self) -> Self:
        return replace(self, reader=self.reader.copy())

    def _due(self) -> tuple[int, ...]:
        is_spent = self.reader.is_reasoning and self.tokens_left <= 0
        return self._closing or (self.markup.closing if is_spent else ())

    @property
    def forced(self) -> int | None:
        return next(iter(self._due()), None)

    @property
    def forbidden(self) -> int | None:
        return self.markup.reopening if self._has_just_closed else None

    def advance(self, token: int) -> bool:
        """Returns whether the cap is still needed."""
        due = self._due()
        self._closing = due[1:] if due[:1] == (token,) else ()
        self._has_just_closed = due == (token,)
        self.tokens_left -= self.reader.is_reasoning
        return not self.reader.read([token], self.wanted).text.strip()


@dataclass(frozen=True, slots=True)
class Crossroads:
    """Where a reply begins either a call or its formatted answer.

    A mask there would weigh a call against the format's first token, and a model that means to
    answer in prose would then call tools for ever. So it draws freely. If it begins neither, that
    token is drawn again, among those that begin the answer.
    """

    assets: TextAssets
    markup: Markup
    answer_starts: bytearray
    gap_left: bytes | None
    """What is still to come after the reasoning. None within the reasoning."""

    @property
    def is_next(self) -> bool:
        return self.gap_left == b""

    def after(self, token: int) -> Self | None:
        """None once it has been passed."""
        if token in self.markup.closing and self.gap_left is None:
            return replace(self, gap_left=self.markup.gap)
        if self.gap_left is None or (self.is_next and token == self.markup.reasoning_start):
            return replace(self, gap_left=None)
        spelling = self.assets.require_tokenizer()._spelling(token)
        is_gap = self.gap_left.startswith(spelling)
        return replace(self, gap_left=self.gap_left[len(spelling) :]) if is_gap else None


def _after(cap: ReasoningCap | None, token: int) -> ReasoningCap | None:
    """None once the answer has begun."""
    return cap if cap is not None and cap.advance(token) else None


def _forbid(mask: bytearray, token: int) -> None:
    mask[token // 8] &= ~(1 << token % 8)


class Guide:
    def __init__(
        self,
        assets: TextAssets,
        matcher: Matcher | None,
        cap: ReasoningCap | None,
        banned: frozenset[int],
        crossroads: Crossroads | None,
        calls: StrictCalls | None,
    ) -> None:
        self._assets = assets
        self._mask_bytes = -(-assets.token_limit // 32) * 4
        self._matcher = matcher
        self._cap = cap
        self._banned = banned
        self._crossroads = crossroads
        self._calls = calls
        self._must_answer = False
        self._refused: list[int] = []
        """Tokens that were drawn for the next position, and would have begun a call badly."""
        self.is_resting: Callable[[], bool] = lambda: False
        """Whether nobody will ask for a mask before the reply's reader comes back."""
        self.is_released = False
        """It has given its memory up, and must be made anew."""

    @property
    def is_done(self) -> bool:
        return not (self._matcher or self._cap or self._calls or self.is_released)

    def release_if_resting(self) -> bool:
        if self.is_resting():
            self._matcher, self._calls, self.is_released = None, None, True
        return self.is_released

    def redraws(self, token: int) -> bool:
        """Whether a drawn token is to be dropped, and another drawn under the next mask."""
        if self._calls is not None and not self._calls.admits(token):
            self._refused.append(token)
            return True
        if not (self._crossroads and self._crossroads.is_next) or self._must_answer:
            return False
        self._must_answer = self._matcher is None or not allows(self._matcher.mask(), token)
        return self._must_answer

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._refused.clear()
            if self._calls is not None:
                self._calls.advance(token)
        tokens = [token for token in tokens if token not in self._assets.stop_tokens]
        if self._matcher is not None:
            self._matcher.advance(tokens)
        for token in tokens:
            self._cap = _after(self._cap, token)
            self._crossroads = self._crossroads and self._crossroads.after(token)
            self._must_answer = False

    def _free_mask(self) -> bytearray:
        return bytearray(b"\xff" * self._mask_bytes)

    def _mask(self, cap: ReasoningCap | None, calls: StrictCalls | None) -> bytearray:
        if cap is not None and (token := cap.forced) is not None:
            mask = bytearray(self._mask_bytes)
            mask[token // 8] = 1 << token % 8
            return mask
        matcher = calls.matcher if calls else self._matcher
        mask = matcher.mask()[: self._mask_bytes] if matcher else self._free_mask()
        if cap is not None and (token := cap.forbidden) is not None:
            _forbid(mask, token)
        return mask

    def _banned_choices(self, mask: bytearray) -> list[int]:
        """All that the mask allows, if the sampler will draw none of it."""
        hits = [token for token in self._banned if allows(mask, token)]
        return hits if hits and int.from_bytes(mask).bit_count() == len(hits) else []

    def _check_drawable(self, mask: bytearray) -> None:
        if hits := self._banned_choices(mask):
            spelling = self._assets.require_tokenizer().decode(hits[:1])
            raise ValueError(
                f"the reply must go on with token {hits[0]} ({spelling!r}), which logit_bias "
                "forbids; lift that ban, or change the format"
            )

    def masks(self, drafts: Sequence[int], seconds: float) -> list[bytearray]:
        """For the next token, and after each draft that may stand, as long as there is time."""
        deadline, matcher = time.perf_counter() + seconds, self._matcher
        if (crossroads := self._crossroads) and crossroads.is_next:
            mask = crossroads.answer_starts if self._must_answer else self._free_mask()
            self._check_drawable(mask)
            return [mask[: self._mask_bytes]]
        cap = self._cap.copy() if self._cap and drafts else self._cap
        calls = self._calls.copy() if self._calls and drafts else self._calls
        masks = [self._mask(cap, calls)]
        for token in self._refused:
            _forbid(masks[0], token)
        self._check_drawable(masks[0])
        for token in drafts:
            is_possible = allows(masks[-1], token) and token not in self._assets.stop_tokens
            crossroads = crossroads and crossroads.after(token)
            if calls is not None:
                is_possible = is_possible and calls.admits(token)
                calls.advance(token)
            # Only a step's first token can be drawn again.
            may_redraw = (crossroads and crossroads.is_next) or (calls and calls.may_begin)
            if not is_possible or may_redraw or time.perf_counter() > deadline:
                break
            if matcher is not None:
                matcher.advance([token])
            cap = _after(cap, token)
            masks.append(self._mask(cap, calls))
        if matcher is not None:
            matcher.go_back(len(masks) - 1)
        return list(itertools.takewhile(lambda mask: not self._banned_choices(mask), masks))


async def make_guide(
    assets: TextAssets,
    grammars: Grammars,
    constraints: Constraints,
    opening: Opening | None,
    tokens: Sequence[int],
) -> Guide:
    """For a reply that has these tokens so far. `opening` is None for raw text."""
    markup, most = assets.markup, constraints.max_reasoning_tokens
    start = None
    if constraints.grammar is not None:
        start = await grammars.matcher(constraints.grammar, is_chat=opening is not None)
    matcher = None if constraints.wanted.has_strict_calls else start
    wanted, answer = constraints.wanted, None
    has_choice = wanted.tools and wanted.answer is not None and not wanted.must_call
    if has_choice and markup is not None and markup.gap is not None:
        answer = await grammars.matcher(Wanted(answer=wanted.answer), is_chat=False)

    def catch_up() -> Guide:
        cap = crossroads = calls = None
        if markup is not None and opening is not None:
            if most is not None:
                cap = ReasoningCap(markup, Reader.of(assets, opening), constraints.wanted, most)
            if matcher is not None:
                matcher.advance(markup.priming(opening))
            elif start is not None:
                calls = StrictCalls(markup, Reader.of(assets, opening), wanted, start)
            if answer is not None:
                gap_left = None if opening is Opening.OPEN else markup.lead
                crossroads = Crossroads(assets, markup, answer.mask(), gap_left)
        guide = Guide(assets, matcher, cap, constraints.banned, crossroads, calls)
        for first in range(0, len(tokens), _TOKENS_AT_ONCE):
            time.sleep(0)
            guide.advance(tokens[first : first + _TOKENS_AT_ONCE])
        if matcher is not None and matcher.has_failed:
            raise ValueError(
                "what was appended to the reply does not fit its response_format or tool_choice; "
                "rewind() it"
            )
        guide.masks((), 0)  # the first takes the longest, and is remembered
        return guide

    guide = await anyio.to_thread.run_sync(catch_up, abandon_on_cancel=True)
    if start is not None:
        grammars.track(guide, start.size_bytes)
    return guide

"""Works out which tokens may come next in one reply.

Its state follows from the reply's tokens alone, so a resume, a fork or a restore makes it anew.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import anyio.to_thread

from moe_sdk._guidance.grammars import Grammars, error_of
from moe_sdk._text.assets import TextAssets
from moe_sdk._text.markup.protocol import Markup, Opening, Wanted
from moe_sdk._text.reader import Reader

if TYPE_CHECKING:
    from llguidance import LLMatcher

# The library holds the GIL while it takes tokens.
_TOKENS_AT_ONCE = 256


@dataclass(frozen=True, kw_only=True, slots=True)
class Constraints:
    wanted: Wanted
    needs_grammar: bool
    max_reasoning_tokens: int | None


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


def _allows(mask: bytes | bytearray, token: int) -> bool:
    return token // 8 < len(mask) and mask[token // 8] >> token % 8 & 1 == 1


def _after(cap: ReasoningCap | None, token: int) -> ReasoningCap | None:
    """None once the answer has begun."""
    return cap if cap is not None and cap.advance(token) else None


class Guide:
    def __init__(
        self, assets: TextAssets, matcher: "LLMatcher | None", cap: ReasoningCap | None
    ) -> None:
        self._stop_tokens = assets.stop_tokens
        self._mask_bytes = -(-assets.token_limit // 32) * 4
        self._matcher = matcher
        self._cap = cap

    @property
    def is_done(self) -> bool:
        return self._matcher is None and self._cap is None

    def advance(self, tokens: Sequence[int]) -> None:
        tokens = [token for token in tokens if token not in self._stop_tokens]
        if self._matcher is not None:
            self._matcher.consume_tokens(tokens)  # a failure shows in the next mask
        for token in tokens:
            self._cap = _after(self._cap, token)

    def _mask(self, cap: ReasoningCap | None) -> bytearray:
        mask = bytearray(self._mask_bytes)
        if cap is not None and (token := cap.forced) is not None:
            mask[token // 8] = 1 << token % 8
            return mask
        if (matcher := self._matcher) is None:
            mask[:] = b"\xff" * len(mask)
        else:
            mask[:] = matcher.compute_bitmask()[: len(mask)]
            if matcher.is_error():
                raise ValueError(f"the reply's format cannot be enforced: {error_of(matcher)}")
        if cap is not None and (token := cap.forbidden) is not None:
            mask[token // 8] &= ~(1 << token % 8)
        return mask

    def masks(self, drafts: Sequence[int], seconds: float) -> list[bytearray]:
        """For the next token, and after each draft that may stand, as long as there is time."""
        deadline = time.perf_counter() + seconds
        cap = self._cap.copy() if self._cap and drafts else self._cap
        masks = [self._mask(cap)]
        for token in drafts:
            is_possible = _allows(masks[-1], token) and token not in self._stop_tokens
            if not is_possible or time.perf_counter() > deadline:
                break
            if self._matcher is not None:
                self._matcher.consume_token(token)
            cap = _after(cap, token)
            masks.append(self._mask(cap))
        if self._matcher is not None and masks[1:]:
            self._matcher.rollback(len(masks) - 1)
        return masks


async def make_guide(
    assets: TextAssets,
    grammars: Grammars,
    constraints: Constraints,
    opening: Opening | None,
    tokens: Sequence[int],
) -> Guide:
    """For a reply that has these tokens so far. `opening` is None for raw text."""
    markup, most = assets.markup, constraints.max_reasoning_tokens
    shared = None
    if constraints.needs_grammar:
        shared = await grammars.matcher(constraints.wanted, is_chat=opening is not None)
    matcher = shared and shared.deep_copy()

    def catch_up() -> Guide:
        cap = None
        if markup is not None and opening is not None:
            if most is not None:
                cap = ReasoningCap(markup, Reader.of(assets, opening), constraints.wanted, most)
            if matcher is not None:
                matcher.consume_tokens(markup.priming(opening))
        guide = Guide(assets, matcher, cap)
        for first in range(0, len(tokens), _TOKENS_AT_ONCE):
            time.sleep(0)
            guide.advance(tokens[first : first + _TOKENS_AT_ONCE])
        if matcher is not None and matcher.is_error():
            raise ValueError(
                "what was appended to the reply does not fit its response_format or tool_choice; "
                "rewind() it"
            )
        guide.masks((), 0)  # the first takes the longest, and is remembered
        return guide

    return await anyio.to_thread.run_sync(catch_up, abandon_on_cancel=True)

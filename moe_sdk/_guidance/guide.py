"""Works out which tokens may come next in one reply.

Its state follows from the reply's tokens alone, so a resume, a fork or a restore makes it anew.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import anyio.to_thread

from moe_sdk._guidance.cap import Cap
from moe_sdk._guidance.grammars import Grammars, error_of
from moe_sdk._text.assets import TextAssets
from moe_sdk._text.markup.protocol import Opening, Wanted
from moe_sdk._text.reader import Reader

if TYPE_CHECKING:
    from llguidance import LLMatcher

# The library holds the GIL while it takes tokens.
_TOKENS_AT_ONCE = 256


@dataclass(frozen=True, kw_only=True, slots=True)
class Limits:
    wanted: Wanted
    needs_grammar: bool
    max_reasoning_tokens: int | None


def _allows(mask: bytes | bytearray, token: int) -> bool:
    return token // 8 < len(mask) and mask[token // 8] >> token % 8 & 1 == 1


def _after(cap: Cap | None, token: int) -> Cap | None:
    """None once the answer has begun."""
    return cap if cap is not None and cap.advance(token) else None


class Guide:
    def __init__(self, assets: TextAssets, matcher: "LLMatcher | None", cap: Cap | None) -> None:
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

    def _mask(self, cap: Cap | None) -> bytearray:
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

    def masks(self, drafts: Sequence[int], deadline: float) -> list[bytearray]:
        """For the next token, and after each draft that may stand, as long as there is time."""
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
    limits: Limits,
    opening: Opening | None,
    tokens: Sequence[int],
) -> Guide:
    """For a reply that has these tokens so far. `opening` is None for raw text."""
    markup, most = assets.markup, limits.max_reasoning_tokens
    shared = None
    if limits.needs_grammar:
        shared = await grammars.matcher(limits.wanted, is_chat=opening is not None)
    matcher = shared and shared.deep_copy()

    def catch_up() -> Guide:
        cap = None
        if markup is not None and opening is not None:
            if most is not None:
                cap = Cap(markup, Reader.of(assets, opening), limits.wanted, most)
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

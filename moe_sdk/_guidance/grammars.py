"""A model's grammar tables, and the grammars that were compiled over them."""

import collections
import random
import re
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import anyio
import anyio.to_thread
import numpy as np

from moe_sdk._base.errors import UnsupportedModelError
from moe_sdk._guidance.matcher import Matcher, error_of
from moe_sdk._text.assets import TextAssets
from moe_sdk._text.markup.json_grammar import answer_rule
from moe_sdk._text.markup.lark import Lark
from moe_sdk._text.markup.protocol import Wanted

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# The library does not report its memory. Its tables were seen to take 450 bytes a token; the rest
# is for its code and for compiled grammars.
_BYTES_PER_TOKEN = 600
_OTHER_BYTES = 8 << 20
_BYTES_PER_MATCHER = 300 << 10
_BYTES_PER_CHARACTER = 40
# The lexer keeps every state that a mask has visited, and a count has some for each of its values.
_BYTES_PER_COUNT = 3000
# For compiled grammars, and as much again for the matchers of replies that rest.
_KEPT_BYTES = 4 << 20

# A row has a few items for each property that may come next, and a grammar's own limit comes first.
_MOST_ITEMS_IN_A_ROW = 1 << 19
# The library's measure of a mask's cost, about 14,000 a millisecond. A pattern is refused if a
# rehearsal would hold the loop too long, and a real reply then has a wide margin.
_FUEL_FOR_REHEARSALS = 200_000
_FUEL_FOR_REPLIES = 50 * _FUEL_FOR_REHEARSALS
_REHEARSED_MASKS = 64

# How the library knows a token that no text can spell.
_SPECIAL = b"\xff"


def table_bytes(assets: TextAssets) -> int:
    return assets.token_limit * _BYTES_PER_TOKEN + _OTHER_BYTES


def check_can_constrain(assets: TextAssets) -> None:
    assets.require_tokenizer()
    if not assets.stop_tokens:
        raise UnsupportedModelError(
            f"{assets.place}: has no token that ends a reply, which structured output needs"
        )


def _text_ids(assets: TextAssets) -> dict[int, int]:
    """The second id of each token that is markup in some places, and text in others."""
    markup = assets.markup
    both = markup.marks.keys() - markup.delimiters - assets.stop_tokens if markup else ()
    return {token: assets.token_limit + number for number, token in enumerate(sorted(both))}


class _Vocabulary:
    """What llguidance's TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(self, assets: TextAssets, stop_tokens: list[int]) -> None:
        self._tokenizer = tokenizer = assets.require_tokenizer()
        self.eos_token_id = stop_tokens[0]
        special = {*(assets.markup.marks if assets.markup else ()), *stop_tokens}
        self.tokens = [
            _SPECIAL * (token in special) + tokenizer._spelling(token)
            for token in range(tokenizer._token_limit)
        ]
        self._text_ids = {tokenizer._added[token]: id_ for token, id_ in _text_ids(assets).items()}
        self.tokens += map(str.encode, self._text_ids)
        self._marks = re.compile(f"({'|'.join(map(re.escape, self._text_ids)) or '(?!)'})")

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("only text")  # by which the wrapper learns to pass no bytes
        tokens: list[int] = []
        for number, piece in enumerate(self._marks.split(text)):
            tokens += [self._text_ids[piece]] if number % 2 else self._tokenizer._encode_more(piece)
        return tokens


def _build_tables(assets: TextAssets) -> "LLTokenizer":
    import llguidance

    stop_tokens = sorted(token for token in assets.stop_tokens if token < assets.token_limit)
    vocabulary = _Vocabulary(assets, stop_tokens)
    tables = llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), eos_token=stop_tokens)
    vocabulary.tokens = []
    return tables


def _compiled(tables: "LLTokenizer", source: str, fuel: int) -> "LLMatcher":
    """At the start of a reply. Raises ValueError."""
    import llguidance

    limits = llguidance.LLParserLimits(
        max_items_in_row=_MOST_ITEMS_IN_A_ROW,
        step_max_items=50 * _MOST_ITEMS_IN_A_ROW,
        initial_lexer_fuel=_FUEL_FOR_REPLIES,
        step_lexer_fuel=fuel,
    )
    matcher = llguidance.LLMatcher(tables, source, log_level=0, limits=limits)
    matcher.compute_bitmask()  # the first takes the longest, and is remembered
    if matcher.is_error():
        raise ValueError(error_of(matcher))
    return matcher


def _rehearse(matcher: "LLMatcher", pattern: str) -> None:
    """Writes random text under a pattern whose masks may cost more with every token."""
    chance = random.Random(0)
    for _ in range(_REHEARSED_MASKS):
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise ValueError(
                f"the pattern {pattern!r:.200} can match a text in too many ways; count parts "
                r"that cannot run together, as in (\S+\s+){0,199}\S+"
            )
        if matcher.is_stopped():
            return
        token = int(chance.choice(np.flatnonzero(np.unpackbits(mask, bitorder="little"))))
        if not matcher.try_consume_tokens([token] * 8):
            return


@dataclass(frozen=True, slots=True)
class _Compiled:
    wanted: Wanted
    is_chat: bool
    start: "LLMatcher"
    size_bytes: int


class Holder(Protocol):
    """What holds a reply's matcher."""

    def release_if_resting(self) -> bool: ...


class Grammars:
    def __init__(self, assets: TextAssets, charge: Callable[[int], Awaitable[None]] | None) -> None:
        """`charge` takes the tables' bytes from the budget, unless the plan has them."""
        self._assets = assets
        self._charge = charge
        self._text_ids = _text_ids(assets)
        self._tables: LLTokenizer | None = None
        self._building = anyio.Lock()
        self._compiling = anyio.Lock()
        self._compiled: collections.deque[_Compiled] = collections.deque()
        self._held: weakref.WeakKeyDictionary[Holder, int] = weakref.WeakKeyDictionary()

    async def tables(self) -> "LLTokenizer":
        async with self._building:
            if self._tables is None:
                check_can_constrain(self._assets)
                if self._charge is not None:
                    await self._charge(table_bytes(self._assets))
                self._tables = await anyio.to_thread.run_sync(
                    _build_tables, self._assets, abandon_on_cancel=True
                )
            return self._tables

    def close(self) -> None:
        self._tables = None
        self._compiled.clear()
        self._release_beyond(0)

    def _compile(self, tables: "LLTokenizer", wanted: Wanted, is_chat: bool) -> _Compiled:
        markup = self._assets.markup if is_chat else None
        marks = markup.marks.values() if markup else ()
        unfree = self._assets.stop_tokens.union(self._text_ids.values())
        lark = Lark(self._assets.require_tokenizer(), unfree, marks)
        try:
            start = markup.grammar(lark, wanted) if markup else answer_rule(lark, wanted.answer)
            matcher = _compiled(tables, source := lark.source(start), _FUEL_FOR_REPLIES)
            for rule, pattern in lark.costly_patterns.items():
                _rehearse(_compiled(tables, lark.source(rule), _FUEL_FOR_REHEARSALS), pattern)
        except (ValueError, RecursionError) as error:
            has_format = wanted.answer is not None
            subject = "response_format" if has_format else "a tool's schema"
            subject += ", or a tool's schema," if has_format and wanted.tools else ""
            cause = error if isinstance(error, ValueError) else "it is nested too deeply"
            raise ValueError(f"{subject} cannot be enforced: {cause}") from None
        size_bytes = _BYTES_PER_MATCHER + _BYTES_PER_CHARACTER * len(source)
        size_bytes += _BYTES_PER_COUNT * lark.counted
        return _Compiled(wanted, is_chat, matcher, size_bytes)

    def _kept(self, wanted: Wanted, is_chat: bool) -> _Compiled | None:
        found = (
            each for each in self._compiled if (each.wanted, each.is_chat) == (wanted, is_chat)
        )
        return next(found, None)

    async def compiled(self, wanted: Wanted, *, is_chat: bool) -> _Compiled:
        """Replies that start together must get the same one. Its copies share a lexer, which holds
        nearly all of their memory."""
        if (compiled := self._kept(wanted, is_chat)) is not None:
            return compiled
        async with self._compiling:
            if (compiled := self._kept(wanted, is_chat)) is None:
                compiled = await anyio.to_thread.run_sync(
                    self._compile, await self.tables(), wanted, is_chat, abandon_on_cancel=True
                )
                while sum(each.size_bytes for each in self._compiled) > _KEPT_BYTES:
                    self._compiled.pop()
                self._compiled.appendleft(compiled)
            return compiled

    async def matcher(self, wanted: Wanted, *, is_chat: bool) -> Matcher:
        compiled = await self.compiled(wanted, is_chat=is_chat)
        return Matcher(compiled.start, self._text_ids, compiled.size_bytes)

    def track(self, holder: Holder, size_bytes: int) -> None:
        """Makes room for a new matcher. A reply that rests makes its own anew when it resumes."""
        self._release_beyond(_KEPT_BYTES)
        self._held[holder] = size_bytes

    def _release_beyond(self, most_bytes: int) -> None:
        held_bytes = sum(self._held.values())
        for holder, size_bytes in list(self._held.items()):
            if held_bytes > most_bytes and holder.release_if_resting():
                del self._held[holder]
                held_bytes -= size_bytes

"""A model's grammar tables, and the grammars that were compiled over them."""

import collections
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import anyio
import anyio.to_thread

from moe_sdk._base.errors import UnsupportedModelError
from moe_sdk._text.assets import TextAssets
from moe_sdk._text.markup.lark import Lark
from moe_sdk._text.markup.protocol import Wanted
from moe_sdk._text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# The library does not report its memory. Its tables were seen to take 450 bytes a token; the rest
# is for its code and for compiled grammars.
_BYTES_PER_TOKEN = 600
_OTHER_BYTES = 8 << 20
_KEPT_GRAMMARS = 8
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


class _Vocabulary:
    """What llguidance's TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, stop_tokens: list[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = stop_tokens[0]
        special = {*tokenizer._markup_ids.values(), *stop_tokens}
        self.tokens = [
            _SPECIAL * (token in special) + tokenizer._spelling(token)
            for token in range(tokenizer._token_limit)
        ]

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("only text")  # by which the wrapper learns to pass no bytes
        return self._tokenizer._encode_more(text, markers=False).tolist()


def _build_tables(assets: TextAssets) -> "LLTokenizer":
    import llguidance

    stop_tokens = sorted(token for token in assets.stop_tokens if token < assets.token_limit)
    vocabulary = _Vocabulary(assets.require_tokenizer(), stop_tokens)
    tables = llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), eos_token=stop_tokens)
    vocabulary.tokens = []
    return tables


def error_of(matcher: "LLMatcher") -> str:
    """Without the library's listing of the grammar, which is ours and not the user's."""
    lines = matcher.get_error().partition("<state>")[0].splitlines()
    kept = (line.strip() for line in lines if "|" not in line[:8] and line.strip(" ^"))
    return re.sub(r"^at \d+\(\d+\): ", "", " ".join(kept))[:500]


@dataclass(frozen=True, slots=True)
class _Compiled:
    wanted: Wanted
    is_chat: bool
    matcher: "LLMatcher"


class Grammars:
    def __init__(self, assets: TextAssets, charge: Callable[[int], Awaitable[None]] | None) -> None:
        """`charge` takes the tables' bytes from the budget, unless the plan has them."""
        self._assets = assets
        self._charge = charge
        self._tables: LLTokenizer | None = None
        self._building = anyio.Lock()
        self._compiled: collections.deque[_Compiled] = collections.deque(maxlen=_KEPT_GRAMMARS)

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

    def _compile(self, tables: "LLTokenizer", wanted: Wanted, is_chat: bool) -> "LLMatcher":
        import llguidance

        markup = self._assets.markup if is_chat else None
        lark = Lark(self._assets.require_tokenizer(), self._assets.stop_tokens)
        start = markup.grammar(lark, wanted) if markup else str(wanted.answer)
        matcher = llguidance.LLMatcher(tables, lark.source(start), log_level=0)
        if matcher.is_error():
            subject = "response_format" if wanted.answer else "a tool's schema"
            subject += ", or a tool's schema," if wanted.answer and wanted.tools else ""
            raise ValueError(f"{subject} cannot be enforced: {error_of(matcher)}")
        return matcher

    async def matcher(self, wanted: Wanted, *, is_chat: bool) -> "LLMatcher":
        """At the start of a reply. Others get it too, so it must be copied, and never used."""
        for compiled in self._compiled:
            if (compiled.wanted, compiled.is_chat) == (wanted, is_chat):
                return compiled.matcher
        matcher = await anyio.to_thread.run_sync(
            self._compile, await self.tables(), wanted, is_chat, abandon_on_cancel=True
        )
        self._compiled.appendleft(_Compiled(wanted, is_chat, matcher))
        return matcher

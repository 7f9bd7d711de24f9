"""Makes a model write given replies, through masks that allow one token each."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeAlias

from moe_sdk._base import validate
from moe_sdk._base.errors import MoeError
from moe_sdk._base.json_values import Json
from moe_sdk._conversation.reply_builder import ReplyBuilder
from moe_sdk._guidance.matcher import allows
from moe_sdk._scheduler.request import MaskSource
from moe_sdk._text.assets import TextAssets
from moe_sdk.testing._tiny_model import written_call


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: Json


Line: TypeAlias = str | Call | Sequence[str | Call]


class ScriptError(MoeError, ValueError):
    """The script has no reply left, or has one that the session rules out."""


def _written(part: object) -> str:
    if isinstance(part, Call):
        return written_call(part.name, part.arguments)
    if not isinstance(part, str):
        raise TypeError(f"a scripted reply must be a string or a call(), not {type(part).__name__}")
    return validate.text("a scripted reply", part)


def checked_lines(replies: object) -> list[str]:
    if isinstance(replies, str) or not isinstance(replies, Iterable):
        raise TypeError(f"replies must be a list, not {type(replies).__name__}")
    parts = (each if isinstance(each, list | tuple) else [each] for each in replies)
    return ["\n".join(map(_written, each)) for each in parts]


class _Dictation:
    """One reply's masks. Those of its format or its cap on reasoning still hold."""

    def __init__(
        self, assets: TextAssets, tokens: list[int], number: int, guide: MaskSource | None
    ) -> None:
        self._assets, self._number, self._guide = assets, number, guide
        self._left = tokens
        (self._end,) = assets.stop_tokens
        self._mask_bytes = -(-assets.token_limit // 32) * 4

    is_done = False

    @property
    def is_released(self) -> bool:
        return self._guide is not None and self._guide.is_released

    def redraws(self, token: int) -> bool:
        return self._guide is not None and self._guide.redraws(token)

    def skip(self, tokens: Sequence[int]) -> None:
        """A cap on reasoning goes straight to its end."""
        for token in tokens:
            del self._left[: self._left.index(token) + 1 if token in self._left else 0]

    def advance(self, tokens: Sequence[int]) -> None:
        self.skip(tokens)
        if self._guide is not None:
            self._guide.advance(tokens)

    def _only(self, token: int) -> bytearray:
        return bytearray((1 << token).to_bytes(self._mask_bytes, "little"))

    def masks(self, drafts: Sequence[int], seconds: float) -> list[bytearray]:
        coming = [*self._left[: len(drafts) + 1], self._end]
        right = list(
            takewhile(lambda at: drafts[at] == coming[at] != self._end, range(len(drafts)))
        )
        masks = [self._only(token) for token in coming[: len(right) + 1]]
        if self._guide is None:
            return masks
        others = self._guide.masks(drafts[: len(right)], seconds)
        if allowed := list(
            takewhile(lambda at: allows(others[at], coming[at]), range(len(others)))
        ):
            return masks[: len(allowed)]
        closing = self._assets.markup.closing if self._assets.markup else ()
        if any(others[0] == self._only(token) and token in self._left for token in closing):
            return others[:1]
        rest = self._assets.require_tokenizer().decode(self._left[:40]) or "its end"
        raise ScriptError(
            f"scripted reply {self._number} does not fit its response_format or tool_choice at "
            f"{rest!r}"
        )


class Script:
    def __init__(self, assets: TextAssets, lines: list[str]) -> None:
        self._assets = assets
        self._lines = [assets.require_tokenizer()._encode(line).tolist() for line in lines]
        self._taken: set[int] = set()

    def assign(self, reply: ReplyBuilder) -> None:
        if reply.script_line is not None:
            return
        free = [line for line in range(len(self._lines)) if line not in self._taken]
        if drawn := [token.id for token in reply.tokens]:  # it was saved, and restored
            lines = [*sorted(self._taken, reverse=True), *free]
            free = [line for line in lines if self._lines[line][: len(drawn)] == drawn]
        if free:
            self._taken.add(free[0])
            reply.script_line = free[0]

    def give_back(self, reply: ReplyBuilder) -> None:
        self._taken -= {reply.script_line}
        reply.script_line = None

    def guide(self, reply: ReplyBuilder, drawn: list[int], guide: MaskSource | None) -> MaskSource:
        if (line := reply.script_line) is None:
            raise ScriptError(
                f"a reply was asked for, and all {len(self._lines)} of the script have been given"
            )
        dictation = _Dictation(self._assets, self._lines[line][:], line + 1, guide)
        dictation.skip(drawn)
        return dictation

"""Detokenizes a reply as it streams.

Tokens become whole characters, and the markup's parser sorts those into answer, reasoning and
calls. Text that may begin a stop string is held back.
"""

import codecs
import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from moe_sdk._text.assets import TextAssets
from moe_sdk._text.markup.protocol import Opening, Parsed, Parser, Wanted, partial_match
from moe_sdk._text.tokenizer import Tokenizer


@dataclass(kw_only=True, slots=True)
class Reader:
    tokenizer: Tokenizer | None
    parser: Parser | None = None
    """None for raw text, which has no reasoning or calls."""
    marks: Mapping[int, str] = field(default_factory=dict)
    strips_space: bool = False
    pending: bytes = b""
    """The start of a character that is not yet whole."""

    @classmethod
    def of(cls, assets: TextAssets, opening: Opening | None) -> Self:
        """`opening` is None for raw text."""
        if opening is None or assets.markup is None:
            return cls(tokenizer=assets.tokenizer)
        return cls(
            tokenizer=assets.tokenizer,
            parser=assets.markup.parser(opening),
            marks=assets.markup.marks,
            strips_space=assets.markup.tokenizer._strips_first_space,
        )

    @property
    def is_reasoning(self) -> bool:
        return self.parser is not None and self.parser.is_reasoning and not self.parser.is_in_label

    def copy(self) -> Self:
        return replace(self, parser=copy.copy(self.parser))

    def _read_bytes(self, data: bytes, wanted: Wanted, out: Parsed) -> None:
        if self.strips_space:
            data, self.strips_space = data.removeprefix(b" "), False
        data = self.pending + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self.pending = data[used:]
        if self.parser is None:
            out.text += text
        else:
            self.parser.feed(text, wanted, out)

    def _read_mark(self, token: int, wanted: Wanted, out: Parsed) -> None:
        if self.parser is not None and token in self.marks:
            self.pending = b""
            self.parser.mark(self.marks[token], wanted, out)
        elif self.parser.keeps_controls(wanted) if self.parser else wanted.is_constrained:
            self._read_bytes(
                self.tokenizer._spelling(token) if self.tokenizer else b"", wanted, out
            )

    def read(self, tokens: Iterable[int], wanted: Wanted) -> Parsed:
        out = Parsed()
        if self.tokenizer is None:
            return out
        run = bytearray()
        for token in tokens:
            if token in self.marks or token in self.tokenizer._control_set:
                self._read_bytes(bytes(run), wanted, out)
                run = bytearray()
                self._read_mark(token, wanted, out)
            else:
                run += self.tokenizer._visible_bytes(token)
        self._read_bytes(bytes(run), wanted, out)
        return out

    def read_text(self, text: str, wanted: Wanted) -> Parsed:
        """Reads text as `read` would read its tokens. Text never spells a control token."""
        out, spelled = Parsed(), {}
        if self.tokenizer is not None:
            spelled = {self.tokenizer._visible_bytes(token): token for token in self.marks}
        pattern = b"|".join(map(re.escape, sorted(filter(None, spelled), key=len, reverse=True)))
        self.strips_space = False
        for number, piece in enumerate(re.split(b"(%b)" % (pattern or b"(?!)"), text.encode())):
            if number % 2:
                self._read_mark(spelled[piece], wanted, out)
            else:
                self._read_bytes(piece, wanted, out)
        return out

    def finish(self, wanted: Wanted, out: Parsed) -> None:
        """Half a character is dropped, since nothing can complete it."""
        self.pending = b""
        if self.parser is not None:
            self.parser.finish(wanted, out)


@dataclass(slots=True)
class VisibleText:
    """Holds back what may begin a stop string, in the same way however the text is split."""

    held: str = ""
    stopped: bool = False

    def feed(self, more: str, stops: Sequence[str]) -> str:
        if self.stopped:
            return ""
        text = self.held + more
        # The stop string that ends first wins, and of those that end together, the longest.
        hits = [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]
        if hits:
            self.stopped = True
            self.held = ""
            return text[: min(hits)[1]]
        safe = partial_match(text, stops)
        self.held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Releases the held text, which turned out not to be a stop string."""
        held, self.held = self.held, ""
        return held

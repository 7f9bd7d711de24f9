"""A reply's plain text as it is released, and whether Markdown quotes what comes next."""

import functools
import re
import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self, TypeAlias

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

# Pieces of text, the latest first. A parser is copied often, and its copies share the pieces.
_Pieces: TypeAlias = "tuple[str, _Pieces] | None"

_TICKS = re.compile("`+")
BLANK_LINE = re.compile(r"\n[ \t]*\r?\n")


@functools.cache
def markdown() -> "MarkdownIt":
    """A parser of CommonMark's blocks, to which a tag is text. It is slow to import."""
    from markdown_it import MarkdownIt

    return MarkdownIt("commonmark", {"html": False}).disable("inline")


@dataclass(frozen=True, slots=True)
class Place:
    """Where in Markdown a text ends."""

    is_quoted: bool
    """In a block of code, or on a line of a block quote."""
    starts_line: bool
    open_ticks: str
    """Backticks in this paragraph, which make code of what follows if the like of them comes."""


def _open_ticks(paragraph: str) -> str:
    runs = _TICKS.findall(paragraph.replace("\\\\", "").replace("\\`", ""))
    last = {run: number for number, run in enumerate(runs)}
    opened, number = "", 0
    while number < len(runs):
        if last[runs[number]] > number:
            number = runs.index(runs[number], number + 1)
        else:
            opened = runs[number]
        number += 1
    return opened


@dataclass(frozen=True, eq=False, slots=True)
class Prose:
    """One stretch of reasoning or of the answer."""

    newlines_to_skip: int = 0
    space: str = ""
    """Whitespace that is held, since it is dropped if markup comes next."""
    has_words: bool = False
    last: str = "\n"
    """The last character so far."""
    starts_line: bool = True
    """Whether the last line has only whitespace so far."""
    _pieces: _Pieces = None

    @classmethod
    def trimmed(cls) -> Self:
        return cls(newlines_to_skip=sys.maxsize)

    def after_call(self) -> Self:
        return replace(self, space="", last="\n", starts_line=True, _pieces=None)

    def place(self) -> Place:
        texts, pieces = [], self._pieces
        while pieces is not None:
            text, pieces = pieces
            texts.append(text)
        text = "".join(reversed(texts)) if self.has_words else ""
        paragraph = BLANK_LINE.split(text)[-1]
        line = text.rpartition("\n")[2]
        if "```" in text or "~~~" in text or ">" in line or line.startswith(("    ", "\t")):
            tokens = markdown().parse(text + "x")
            last = next((each for each in reversed(tokens) if each.nesting == 0), None)
            is_in_quote = line.lstrip(" \t-*+.0123456789").startswith(">")
            if is_in_quote or (last is not None and last.type in ("fence", "code_block")):
                return Place(True, self.starts_line, "")
            paragraph = "" if last is None else last.content
        return Place(False, self.starts_line, _open_ticks(paragraph))

    def after(self, text: str, *, holds_space: bool) -> tuple["Prose", str]:
        """The state after `text`, and the text that is released."""
        skipped = min(self.newlines_to_skip, len(text) - len(text.lstrip("\n")))
        if not (text := text[skipped:]):
            return replace(self, newlines_to_skip=self.newlines_to_skip - skipped), ""
        _, newline, line = text.rpartition("\n")
        whole = self.space + text
        released = whole.rstrip() if holds_space else whole
        after = Prose(
            space=whole[len(released) :],
            has_words=self.has_words or not text.isspace(),
            last=text[-1],
            starts_line=(self.starts_line or bool(newline)) and not line.strip(),
            _pieces=(text, self._pieces),
        )
        return after, released

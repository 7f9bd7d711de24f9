"""One stretch of a reply's own words, as it is released."""

import re
import sys
from dataclasses import dataclass, field, replace
from typing import Self

_TICKS_OR_NEWLINE = re.compile(r"`+|\n")


@dataclass(frozen=True, slots=True)
class _Quotes:
    """Markdown's code: between fences, or between backticks on one line."""

    fenced: bool = False
    inline: bool = False

    def after(self, text: str) -> "_Quotes":
        fenced, inline = self.fenced, self.inline
        for run in _TICKS_OR_NEWLINE.findall(text):
            fenced ^= len(run) >= 3
            inline = run != "\n" and len(run) < 3 and not inline
        return _Quotes(fenced, inline)


@dataclass(frozen=True, slots=True)
class Prose:
    newlines_to_skip: int = 0
    space: str = ""
    """Whitespace that is held, since it is dropped if markup comes next."""
    has_words: bool = False
    last: str = "\n"
    """Its last character."""
    _quotes: _Quotes = field(default_factory=_Quotes)
    _ticks: str = ""
    """Backticks at its end, whose run may go on."""

    @classmethod
    def trimmed(cls) -> Self:
        return cls(newlines_to_skip=sys.maxsize)

    @property
    def is_quoted(self) -> bool:
        """Where markup is only mentioned."""
        return self._quotes.after(self._ticks) != _Quotes()

    def after(self, text: str, *, holds_space: bool) -> tuple["Prose", str]:
        """What it becomes, and what it releases."""
        skipped = min(self.newlines_to_skip, len(text) - len(text.lstrip("\n")))
        if not (text := text[skipped:]):
            return replace(self, newlines_to_skip=self.newlines_to_skip - skipped), ""
        unread = self._ticks + text
        settled = unread.rstrip("`")
        quotes, ticks = self._quotes.after(settled), unread[len(settled) :]
        text = self.space + text
        released = text.rstrip() if holds_space else text
        has_words = self.has_words or not text.isspace()
        return Prose(0, text[len(released) :], has_words, text[-1], quotes, ticks), released

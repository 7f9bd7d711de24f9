"""One stretch of a reply's own words, as it is released."""

import sys
from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True, slots=True)
class Prose:
    newlines_to_skip: int = 0
    space: str = ""
    """Whitespace that is held, since it is dropped if markup comes next."""
    has_words: bool = False
    _line: str = ""
    _fenced: bool = False

    @classmethod
    def trimmed(cls) -> Self:
        return cls(newlines_to_skip=sys.maxsize)

    @property
    def is_quoted(self) -> bool:
        """Within Markdown's code, where markup is only mentioned."""
        return self._fenced or self._line.count("`") % 2 == 1

    @property
    def is_at_line_start(self) -> bool:
        return not self._line

    def after(self, text: str, *, holds_space: bool) -> tuple["Prose", str]:
        """What it becomes, and what it releases."""
        skipped = min(self.newlines_to_skip, len(text) - len(text.lstrip("\n")))
        if not (text := text[skipped:]):
            return replace(self, newlines_to_skip=self.newlines_to_skip - skipped), ""
        *lines, line = (self._line + text).split("\n")
        fences = sum(each.lstrip().startswith("```") and each.count("```") == 1 for each in lines)
        text = self.space + text
        released = text.rstrip() if holds_space else text
        has_words = self.has_words or not text.isspace()
        fenced = self._fenced != (fences % 2 == 1)
        return Prose(0, text[len(released) :], has_words, line, fenced), released

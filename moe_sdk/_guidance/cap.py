"""Ends reasoning that has had its tokens."""

from dataclasses import dataclass, replace
from typing import Self

from moe_sdk._text.markup.protocol import Markup, Wanted
from moe_sdk._text.reader import Reader


@dataclass(slots=True)
class Cap:
    markup: Markup
    reader: Reader
    wanted: Wanted
    tokens_left: int
    _closing: tuple[int, ...] = ()
    """What is left of the tokens that end it."""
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
        """Returns whether it is still needed."""
        due = self._due()
        self._closing = due[1:] if due[:1] == (token,) else ()
        self._has_just_closed = due == (token,)
        self.tokens_left -= self.reader.is_reasoning
        return not self.reader.read([token], self.wanted).text.strip()

"""Holds the calls of a reply that is otherwise free to their tools' schemas.

The reply's parser says where a call begins and ends. Between the two, the grammar of a forced call
chooses the tokens.
"""

from dataclasses import dataclass, replace
from typing import Self

from moe_sdk._guidance.matcher import Matcher
from moe_sdk._text.markup.protocol import Markup, Wanted
from moe_sdk._text.reader import Reader


def strict_grammar(wanted: Wanted) -> Wanted:
    """A call of any of the tools, of which only the strict ones keep their schemas."""
    tools = {name: tool if tool.is_strict else tool.loose() for name, tool in wanted.tools.items()}
    return Wanted(tools=tools, must_call=True)


@dataclass(slots=True)
class StrictCalls:
    markup: Markup
    reader: Reader
    wanted: Wanted
    start: Matcher
    matcher: Matcher | None = None
    """None outside a call, and in one that the application began against the grammar."""
    _call: str | None = None

    def copy(self) -> Self:
        return replace(
            self, reader=self.reader.copy(), matcher=self.matcher and self.matcher.copy()
        )

    @property
    def may_begin(self) -> bool:
        """Whether the next token may show that a call has begun."""
        return self._call == ""

    def admits(self, token: int) -> bool:
        """False for a token that would begin a call in a way that the grammar cannot go on from."""
        if not self.may_begin:
            return True
        (trial := self.copy()).advance(token)
        return not trial._call or trial.matcher is not None

    def advance(self, token: int) -> None:
        self.reader.read([token], self.wanted)
        was_in_call, parser = bool(self._call), self.reader.parser
        self._call = parser.call_so_far(self.wanted) if parser else None
        if not self._call:
            self.matcher = None
        elif self.matcher is not None:
            self.matcher.advance([token])
        elif not (was_in_call or self.reader.pending):
            self.matcher = self.start.copy()
            self.matcher.advance(self.markup.tokenizer._encode_markup(self._call))
        if self.matcher is not None and self.matcher.has_failed:
            self.matcher = None

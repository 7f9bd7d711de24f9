"""What every markup offers, and what its parser gives."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from moe_sdk._base.json_values import Json
from moe_sdk._text.markup.lark import Lark
from moe_sdk._text.messages import Message
from moe_sdk._text.tokenizer import Tokenizer
from moe_sdk._text.tools import Tool


class Opening(enum.Enum):
    """Whether a prompt has opened its reply's reasoning, closed it, or left it to the model."""

    FREE = enum.auto()
    OPEN = enum.auto()
    CLOSED = enum.auto()


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: Json | None
    raw: str


@dataclass(slots=True)
class Parsed:
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True, slots=True)
class Wanted:
    """What a reply may be, after its reasoning."""

    tools: Mapping[str, Tool] = field(default_factory=dict)
    """The tools that the reply may call."""
    answer: Json | str | None = None
    """The JSON schema, or the regular expression, that an answer must match."""
    must_call: bool = False
    one_call: bool = False
    forbids_calls: bool = False

    @property
    def is_constrained(self) -> bool:
        return self.must_call or self.answer is not None

    @property
    def has_strict_calls(self) -> bool:
        """Whether it is free, but for calls that must follow their schemas."""
        return not self.is_constrained and any(tool.is_strict for tool in self.tools.values())


def partial_match(text: str, strings: Sequence[str]) -> int:
    """Where an end of `text` starts that more text could complete to one of `strings`."""
    starts = range(max(0, len(text) - max(map(len, strings), default=0)), len(text))
    partial = (at for at in starts if any(each.startswith(text[at:]) for each in strings))
    return next(partial, len(text))


class Parser(Protocol):
    """A streaming parser, whose output is the same however text is split. `copy.copy` forks it."""

    @property
    def is_reasoning(self) -> bool: ...

    @property
    def is_in_label(self) -> bool:
        """Whether reasoning has been opened, and the rest of its markup is still to come."""

    @property
    def is_in_call(self) -> bool: ...

    def keeps_controls(self, wanted: Wanted) -> bool:
        """Whether a control token here is data, as in a call's string, and so becomes text."""

    def open_call(self, wanted: Wanted) -> tuple[str, str] | None:
        """The name of a call that is sure to come, and what is settled of its arguments' JSON."""

    def call_so_far(self, wanted: Wanted) -> str | None:
        """The call that is being written, spelled as a forced one. Outside a call it is None, or
        empty if the next token may show that one has begun."""

    def feed(self, text: str, wanted: Wanted, out: Parsed) -> None: ...

    def mark(self, spelling: str, wanted: Wanted, out: Parsed) -> None:
        """Takes one of the markup's `marks`."""

    def finish(self, wanted: Wanted, out: Parsed) -> None: ...


class Markup(Protocol):
    tokenizer: Tokenizer
    marks: Mapping[int, str]
    """The tokens that the parser gets through `mark`, and not as the text that spells them."""
    delimiters: frozenset[int]
    """The tokens that are markup wherever they stand, so that no string can hold them."""
    takes_tools: bool
    call_token: int | None
    """The token that starts every call, so that masking it forbids calls."""
    forbids_by_grammar: bool
    """Whether forbidding calls takes a grammar, for want of such a token."""
    answer_start: tuple[int, ...]
    """The tokens that must come first when the application begins a reply with its own text."""
    closing: tuple[int, ...]
    """The tokens that end reasoning by force; none if there is no reasoning."""
    reasoning_start: int | None
    gap: bytes | None
    """What stands between the reasoning and an answer or a call. None if a header tells which."""
    lead: bytes
    """What begins a reply whose prompt has not opened its reasoning."""
    reopening: int | None
    """The token that would begin reasoning again after `closing`."""

    def adapt(self, messages: list[Message], tools: list[Json]) -> tuple[list[Message], list[Json]]:
        """Turns flattened messages and OpenAI's tools into what the template takes."""

    def without_reasoning(self, prompt: str) -> str:
        """Closes the reasoning in a prompt, for a template that has no switch to turn it off."""

    def opening(self, prompt_end: Sequence[int]) -> Opening: ...

    def priming(self, opening: Opening) -> list[int]:
        """The tokens that bring a grammar from its start to where the prompt ends."""

    def reply_start(self, opening: Opening, reasoning: str, *, answers: bool) -> list[int]:
        """The tokens of a reply with this reasoning, up to its answer's text if it `answers`."""

    def parser(self, opening: Opening) -> Parser: ...

    def grammar(self, lark: Lark, wanted: Wanted) -> str:
        """The Lark expression for a whole reply."""

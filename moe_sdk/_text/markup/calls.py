"""What the forms of tool calls share. A form can find a call's end in a stream, parse the call, and
give the grammar that forces it.

A call is valid only if its arguments have the types that its tool's schema names. The grammar
allows a well-formed call in every spelling that the parser reads.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from moe_sdk._base.json_values import Json
from moe_sdk._text.markup.lark import Lark
from moe_sdk._text.markup.protocol import Call, Wanted
from moe_sdk._text.markup.spellings import escaped
from moe_sdk._text.partial_json import Closed
from moe_sdk._text.schemas import Fitter, Schemas
from moe_sdk._text.tools import Tool

# What may stand between two tags.
GAP = r"[ \t\r\n]{0,16}"


@dataclass(frozen=True, slots=True)
class Scan:
    """How far the search for a call's end has come."""

    position: int = 0
    depth: int = 0
    in_string: bool = False


class CallForm(Protocol):
    """One way to write calls between tags."""

    starts: tuple[str, ...]
    end: str
    tags: tuple[str, ...]
    """All of its markup, with the usual start tag first."""
    heads: tuple[str, ...]
    """The ways in which a call can begin after its start tag, with whitespace removed. There are
    none if it begins with its tool's name."""
    name_end: str
    """A regular expression for what shows that a tool's name is whole."""
    needs_end_if_untagged: bool
    """Whether only its end tag tells a call without a start tag from an answer."""
    takes_one_call: bool
    """Whether the template writes one call a message, and nothing beside it."""

    def is_in(self, template: str) -> bool: ...

    def untagged_start(self, wanted: Wanted) -> str:
        """How a call begins if the model leaves its start tag out. Empty if that makes it text."""

    def untagged_heads(self, tools: Mapping[str, Tool]) -> tuple[str, ...]:
        """As `heads`, for a call without its start tag, which must name one of the tools."""

    def find_end(self, body: str, scan: Scan) -> int | Scan:
        """The length of the call that `body` begins with, or a Scan to resume with more text."""

    def is_in_value(self, body: str, scan: Scan) -> bool:
        """Whether a call that has not ended is within a string, where any token is text."""

    def closed(self, body: str) -> Closed:
        """For a call that has not ended, so that `read` can take it."""

    def read(self, raw: str, tools: Mapping[str, Tool]) -> list[Call]: ...

    def write(self, functions: Sequence[Json]) -> str:
        """The text of these calls, for a template that leaves calls out."""

    def grammar(self, lark: Lark, wanted: Wanted) -> str: ...


def compact(text: str) -> str:
    return "".join(text.split())


def spaced(tag: str) -> str:
    """A grammar's regular expression for a tag whose newlines are optional whitespace."""
    return GAP.join(map(escaped, tag.split("\n")))


def spaced_pattern(tag: str) -> str:
    """The same for `re`."""
    return r"\s*+".join(map(re.escape, tag.split("\n")))


def fitter_for(tool: Tool | None) -> Fitter:
    return Fitter(Schemas(tool.parameters if tool else {}))


def checked_call(name: str, arguments: Json | None, raw: str, tools: Mapping[str, Tool]) -> Call:
    """The call, with its arguments in their schema's types, or without any if they cannot be."""
    if arguments and (tool := tools.get(name)):
        try:
            arguments = fitter_for(tool).arguments(arguments)
        except (ValueError, RecursionError):
            arguments = None
    return Call(name, arguments, raw)

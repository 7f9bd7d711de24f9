"""The `response_format` and `tool_choice` keywords, checked."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from moe_sdk._base import validate
from moe_sdk._base.json_values import Json, copied_json
from moe_sdk._text.markup.lark import json_value
from moe_sdk._text.markup.protocol import Wanted
from moe_sdk._text.tools import Tool, ToolLike, function_name

FormatLike: TypeAlias = Mapping[str, Any] | type[Any] | str | re.Pattern[str]
ChoiceLike: TypeAlias = str | ToolLike

ResponseFormat: TypeAlias = Json | str
"""A JSON schema, or a regular expression."""

_FLAGS = {re.IGNORECASE: "i", re.DOTALL: "s"}
# An escape, or a character that would end a regular expression in a grammar.
_IN_REGEX = re.compile(r"\\.|[/\n\r]", re.DOTALL)
_RESPELLED = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\\\n": r"\n", r"\Z": r"\z"}
# In JSON schemas and most programs, these two classes mean ASCII digits and not all of Unicode's.
_RESPELLED |= {r"\d": "[0-9]", r"\D": "[^0-9]"}


def _from_pattern(pattern: re.Pattern[Any]) -> str:
    source = validate.text("the pattern of response_format", pattern.pattern)
    if pattern.flags & re.VERBOSE:  # its comments and lines would not survive in a grammar
        keep = r"(\\.|\[\^?\]?(?:\\.|[^\]])*\])"
        source = re.sub(keep + r"|\s|#.*|\(\?x\)", lambda hit: hit[1] or "", source)
    flags = "".join(letter for flag, letter in _FLAGS.items() if pattern.flags & flag)
    return f"(?{flags}){source}" if flags else source


def _from_dict(given: Json) -> Json | None:
    """Unwraps OpenAI's forms, which are told from a JSON schema by their "type"."""
    kind = given.get("type")
    if kind == "json_schema":
        inner = copied_json("response_format's json_schema", given.get("json_schema", given))
        return copied_json("response_format's schema", inner.get("schema"))
    if kind == "json_object":
        return {"type": "object"}
    return None if kind == "text" else given


def checked_format(given: object) -> ResponseFormat | None:
    if given is None:
        return None
    if isinstance(given, str):
        return validate.text("response_format", given)
    if isinstance(given, re.Pattern):
        return _from_pattern(given)
    if isinstance(given, Mapping):
        return _from_dict(copied_json("response_format", given))
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        return copied_json("response_format", given.model_json_schema())
    raise TypeError(
        "response_format must be a JSON schema, a Pydantic model's class or a regular expression, "
        f"not {type(given).__name__}"
    )


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: Literal["none", "required"]
    name: str | None = None


def checked_choice(given: object) -> ToolChoice | None:
    """Gives None for "auto"."""
    if given is None or given == "auto":
        return None
    if given in ("none", "required"):
        return ToolChoice("none" if given == "none" else "required")
    if isinstance(given, Mapping):
        inner = given.get("function", given)
        given = inner.get("name") if isinstance(inner, Mapping) else None
    elif callable(given):
        given = function_name(given)
    if not isinstance(given, str):
        raise TypeError("tool_choice must be 'auto', 'none', 'required', or a tool or its name")
    return ToolChoice("required", given)


def check_choice(choice: ToolChoice | None, tools: Sequence[Tool]) -> None:
    names = [tool.name for tool in tools]
    if choice is None or choice.mode == "none" or (names and choice.name in (None, *names)):
        return
    raise ValueError(
        f"tool_choice asks for {choice.name or 'a tool'}, and the tools of this reply are: "
        f"{', '.join(names) or 'none'}"
    )


def _expression(form: ResponseFormat) -> str:
    if not isinstance(form, str):
        return json_value(form)
    return f"/{_IN_REGEX.sub(lambda hit: _RESPELLED.get(hit[0], hit[0]), form) or '(?:)'}/"


def wanted_reply(
    form: ResponseFormat | None, choice: ToolChoice | None, tools: Sequence[Tool]
) -> Wanted:
    forbids, name = choice is not None and choice.mode == "none", choice and choice.name
    return Wanted(
        tools={tool.name: tool for tool in tools if not forbids and name in (None, tool.name)},
        answer=None if form is None else _expression(form),
        must_call=choice is not None and not forbids,
        one_call=name is not None,
        forbids_calls=forbids and bool(tools),
    )

"""What a chat's prompt is made from: messages in OpenAI's shape, and the chat's settings."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, cast, get_args

from moe_sdk._base import validate
from moe_sdk._base.json_values import Json, copied_json, object_from_json
from moe_sdk._text.tools import Tool

_log = logging.getLogger(__name__)

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Reasoning: TypeAlias = bool | Effort | None

_EFFORTS: tuple[str, ...] = get_args(Effort)


def checked_reasoning(reasoning: object) -> Reasoning:
    if isinstance(reasoning, bool | None):
        return reasoning
    return cast(Effort, validate.choice("a reasoning that is not a bool", reasoning, _EFFORTS))


@dataclass(frozen=True, kw_only=True, slots=True)
class ChatSettings:
    tools: tuple[Tool, ...] = ()
    reasoning: Reasoning = None

    @property
    def thinking(self) -> bool | None:
        return None if self.reasoning is None else self.reasoning not in (False, "none")

    def effort(self, known: Sequence[str]) -> str | None:
        """The effort nearest to the setting among those that a template knows; ties go up."""
        if self.reasoning is None or self.reasoning is True:
            return None
        wanted = _EFFORTS.index(self.reasoning or "none")
        ranks = sorted((_EFFORTS.index(each) for each in known if each in _EFFORTS), reverse=True)
        return _EFFORTS[min(ranks, key=lambda rank: abs(rank - wanted))] if ranks else None


Message: TypeAlias = Json

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _function(call: Json) -> Json:
    function: Json = call.get("function", call)
    return function


def _is_call(call: object) -> bool:
    return (
        isinstance(call, dict)
        and isinstance(call.get("id"), str | None)
        and isinstance(function := _function(call), dict)
        and isinstance(function.get("name"), str)
        and isinstance(function.get("arguments"), str | dict | None)
    )


def checked_message(given: object) -> Message:
    """A copy that later changes by the caller cannot reach."""
    if isinstance(given, dict) and isinstance(given.get("content"), str):
        validate.text("a message's content", given["content"])
    message = copied_json("a message", given)
    if not validate.text("a message's role", message.get("role")):
        raise ValueError("a message's role must not be empty")
    content = message.get("content")
    if isinstance(content, list):
        if not all(map(_is_text_part, content)):
            raise ValueError("only text parts are supported: {'type': 'text', 'text': ...}")
    elif not isinstance(content, str | None):
        raise TypeError(f"a message's content must be a string, not {type(content).__name__}")
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list) or not all(map(_is_call, calls)):
        raise ValueError(
            "a message's tool_calls must be a list of {'id': ..., 'type': 'function', "
            "'function': {'name': ..., 'arguments': ...}}"
        )
    if not isinstance(message.get("tool_call_id"), str | None):
        raise TypeError("a message's tool_call_id must be a string")
    return message


def _with_parsed_arguments(call: Json) -> Json:
    function = _function(call)
    arguments = function.get("arguments")
    parsed = object_from_json(arguments) if isinstance(arguments, str) else arguments
    if parsed is None and arguments:
        _log.debug("a call's arguments are not a JSON object, and are left out of the prompt")
    return call | {"function": {"name": function["name"], "arguments": parsed or {}}}


def flattened(message: Message) -> Message:
    """The message as templates expect it: string content, dict arguments and no empty fields."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content)
    flat = {key: value for key, value in message.items() if value is not None}
    flat["content"] = content
    reasonings = [flat.pop(key, None) for key in _REASONING_KEYS]
    if reasoning := next((each for each in reasonings if each and isinstance(each, str)), None):
        flat["reasoning_content"] = reasoning
    if calls := flat.pop("tool_calls", None):
        flat["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return flat


def is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Joins the system messages of a flattened chat into one, which comes first."""
    contents = [message["content"] for message in messages if is_system(message)]
    first = [{"role": "system", "content": "\n\n".join(contents)}] if contents else []
    return [*first, *itertools.filterfalse(is_system, messages)]


def with_empty_replies(messages: Sequence[Message]) -> list[Message]:
    """A reply that was cut before its first token leaves two user messages in a row."""
    alternating = list(messages[:1])
    for previous, message in itertools.pairwise(messages):
        if previous["role"] == message["role"] == "user":
            alternating.append({"role": "assistant", "content": ""})
        alternating.append(message)
    return alternating

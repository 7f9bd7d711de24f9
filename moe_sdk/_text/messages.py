"""What a chat's prompt is made from: messages in OpenAI's shape, and the chat's settings."""

import itertools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, cast, get_args

from moe_sdk._base import validate
from moe_sdk._base.json_values import Json, copied_json, object_from_json, to_json
from moe_sdk._text.tools import Tool

_log = logging.getLogger(__name__)

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Reasoning: TypeAlias = bool | Effort | None

_EFFORTS: tuple[str, ...] = get_args(Effort)
_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"}


def checked_reasoning(reasoning: object) -> Reasoning:
    if isinstance(reasoning, bool | None):
        return reasoning
    return cast(Effort, validate.choice("a reasoning that is not a bool", reasoning, _EFFORTS))


def checked_variables(variables: object) -> Json:
    checked = {} if variables is None else copied_json("template_variables", variables)
    if taken := sorted(checked.keys() & _OWN_VARIABLES):
        raise ValueError(f"template_variables cannot hold {taken[0]!r}, which the session sets")
    return checked


@dataclass(frozen=True, kw_only=True, slots=True)
class ChatSettings:
    tools: tuple[Tool, ...] = ()
    reasoning: Reasoning = None
    variables: Json = field(default_factory=dict)
    """They never change, and they win over `reasoning`."""

    @property
    def thinking(self) -> bool | None:
        if isinstance(switch := self.variables.get("enable_thinking"), bool):
            return switch
        if isinstance(switch := self.variables.get("thinking"), bool):
            return switch
        return None if self.reasoning is None else self.reasoning not in (False, "none")

    def effort(self, known: Sequence[str]) -> str | None:
        """The effort nearest to the setting among those that a template knows; ties go up."""
        given = self.variables.get("reasoning_effort")
        reasoning = given if given in _EFFORTS else self.reasoning
        if reasoning is None or reasoning is True:
            return None
        wanted = _EFFORTS.index(reasoning or "none")
        ranks = sorted((_EFFORTS.index(each) for each in known if each in _EFFORTS), reverse=True)
        return _EFFORTS[min(ranks, key=lambda rank: abs(rank - wanted))] if ranks else None


Message: TypeAlias = Json

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_PART_TYPE = re.compile("(input_|output_)?(text|image|image_url|audio)|input_file")
# Other programs' fields, which no template would print.
_UNREAD_KEYS = {
    **dict.fromkeys(("images", "audio"), "the model reads only text"),
    "function_call": "give it in tool_calls",
}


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


def _is_part(item: object) -> bool:
    """Whether an item of a tool's result is a part of a message, and not the tool's own data."""
    if not isinstance(item, Mapping):
        return False
    return item.keys() == {"text"} or _PART_TYPE.fullmatch(str(item.get("type"))) is not None


def _result_text(content: object) -> object:
    is_parts = isinstance(content, list | tuple) and content and all(map(_is_part, content))
    if is_parts or isinstance(content, str):
        return content
    import pydantic_core  # slow to import

    try:
        return to_json(pydantic_core.to_jsonable_python(content))
    except ValueError as error:
        raise TypeError(f"a tool's result must be a JSON value: {error}") from None


def checked_new_message(given: object) -> Message:
    """Stricter than `checked_message`, which also reads what earlier releases stored."""
    if isinstance(given, Mapping) and given.get("role") == "tool" and "content" in given:
        given = {**given, "content": _result_text(given["content"])}
    message = checked_message(given)
    for key, remedy in _UNREAD_KEYS.items():
        if message.get(key):
            raise ValueError(f"a message's {key} cannot be used: {remedy}")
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
        content = "\n".join(part["text"] for part in content)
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


def _answers(result: Message, call: Json) -> bool:
    if call_id := result.get("tool_call_id"):
        return bool(call_id == call.get("id"))
    return result.get("name", result.get("tool_name")) in (None, call["function"]["name"])


def _paired(calls: list[Json], results: list[Message]) -> list[tuple[Json, Message | None]]:
    """Each call with its result, which is taken out of `results`. Those with ids choose first."""
    found: dict[int, Message] = {}
    for result in sorted(results, key=lambda result: not result.get("tool_call_id")):
        free = (number for number in range(len(calls)) if number not in found)
        if (number := next((n for n in free if _answers(result, calls[n])), None)) is not None:
            found[number] = result
    taken = set(map(id, found.values()))
    results[:] = (result for result in results if id(result) not in taken)
    return [(call, found.get(number)) for number, call in enumerate(calls)]


def _rounds(messages: Sequence[Message]) -> Iterator[tuple[list[Message], list[Message]]]:
    """The assistant's messages in a row, and all that follows them until its next."""
    replies: list[Message] = []
    for is_reply, group in itertools.groupby(messages, lambda each: each["role"] == "assistant"):
        if is_reply:
            replies = list(group)
        else:
            yield replies, list(group)
            replies = []
    if replies:
        yield replies, []


def with_results_in_order(messages: Sequence[Message]) -> list[Message]:
    """For templates that print no ids, where only its place says which call a result answers.

    So a call that has no result goes behind those that have one.
    """
    ordered: list[Message] = []
    for replies, others in _rounds(messages):
        results = [each for each in others if each["role"] == "tool"]
        pairs = _paired([call for each in replies for call in each.get("tool_calls", ())], results)
        unanswered = {id(call) for call, result in pairs if result is None}
        for reply in replies:
            calls = sorted(reply.get("tool_calls", ()), key=lambda call: id(call) in unanswered)
            ordered.append(reply | {"tool_calls": calls} if calls else reply)
        in_order = iter([*(result for _, result in pairs if result is not None), *results])
        ordered += (next(in_order) if each["role"] == "tool" else each for each in others)
    return ordered


def one_call_a_message(messages: Sequence[Message], *, words_apart: bool) -> Iterator[Message]:
    """For templates that write only a message's first call, and pair it with the next result.

    With `words_apart`, the template would also drop the words beside a call.
    """
    for replies, others in _rounds(messages):
        results = [each for each in others if each["role"] == "tool"]
        rest = [each for each in others if each["role"] != "tool"]
        calls = [call for each in replies for call in each.get("tool_calls", ())]
        pairs = iter(_paired(calls, results))
        for reply in replies:
            if "tool_calls" not in reply:
                yield reply
                continue
            # Before a call, Harmony takes reasoning or content, not both, and treats them alike.
            words = "\n\n".join(filter(None, (reply.get("reasoning_content"), reply["content"])))
            if words_apart and reply["content"]:
                yield {"role": "assistant", "content": reply["content"]}
            for call, result in itertools.islice(pairs, len(reply["tool_calls"])):
                yield {"role": "assistant", "content": words, "tool_calls": [call]}
                words = ""
                yield from filter(None, [result])
        yield from [*results, *rest] if calls else others

"""A request of the Responses API as an order, and its items as chat messages."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from moe_sdk.integrations.server import _parameters
from moe_sdk.integrations.server._errors import invalid
from moe_sdk.integrations.server._fields import Fields
from moe_sdk.integrations.server._generation import Json, Order

_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")
_ROLES = ("system", "developer", "user", "assistant")
_TEXT_PARTS = ("input_text", "output_text", "refusal")
_LOGPROBS = "message.output_text.logprobs"
# Reasoning goes out as plain text, so a client has what it would get the encrypted form for.
_INCLUDABLE = (_LOGPROBS, "reasoning.encrypted_content")


def _flat(fields: Fields, kind: str) -> Fields:
    return fields


def _need_text(item: Fields, name: str) -> str:
    if (text := item.text(name, _TEXT_PARTS)) is None:
        raise item.missing(name)
    return text


def messages_of(items: Iterable[Fields]) -> list[Json]:
    """One reply is a run of items, and a template wants it as one message."""
    messages: list[Json] = []
    previous = None

    def reply() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": None})
        return messages[-1]

    for item in items:
        kind = item.choice("type", _ITEM_TYPES) or "message"
        if kind == "reasoning":
            text = item.text("content", ["reasoning_text"])
            if text := text or item.text("summary", ["summary_text"]):
                reply()["reasoning_content"] = reply().get("reasoning_content", "") + text
        elif kind == "function_call":
            call = _parameters.tool_call(item.need("call_id", str), item)
            reply().setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            content, call_id = _need_text(item, "output"), item.need("call_id", str)
            messages.append({"role": "tool", "content": content, "tool_call_id": call_id})
        else:
            role, content = item.choice("role", _ROLES, required=True), _need_text(item, "content")
            if role == "assistant" and previous != "message":
                reply()["content"] = (reply()["content"] or "") + content
            else:
                messages.append({"role": role, "content": content})
        previous = kind
    return messages


@dataclass(frozen=True, kw_only=True, slots=True)
class ResponsesRequest:
    order: Order
    stream: bool
    store: bool
    history: list[Json]
    """The messages without the instructions, which a later response does not inherit."""
    echo: Json
    """The parameters that a response repeats."""


def _echo(body: Fields, order: Order) -> Json:
    defaults: Json = {
        "instructions": None,
        "max_output_tokens": None,
        "metadata": {},
        "previous_response_id": None,
        "prompt_cache_key": None,
        "reasoning": None,
        "temperature": None,
        "text": {"format": {"type": "text"}},
        "tool_choice": "auto",
        "tools": [],
        "top_logprobs": 0,
        "top_p": None,
        "truncation": "disabled",
        "user": None,
    }
    given = {name: body.values[name] for name in defaults if body.values.get(name) is not None}
    return defaults | given | {"parallel_tool_calls": order.parallel_tool_calls}


def read(body: Fields, history_of: Callable[[str], list[Json]]) -> ResponsesRequest:
    body.refuse("background", "a response ends with its connection")
    body.refuse("conversation", "use previous_response_id, or resend the items")
    body.refuse("prompt", "there are no stored prompts")
    body.refuse("context_management", "the input is never compacted")
    body.choice("truncation", ["disabled"])
    body.allow("stream_options", "max_tool_calls")  # the second counts only hosted tools
    include = body.get("include", list) or []
    if any(each not in _INCLUDABLE for each in include):
        raise invalid("include", f"may have only {' and '.join(_INCLUDABLE)}", "unsupported_value")

    previous_id = body.get("previous_response_id", str)
    history = [] if previous_id is None else history_of(previous_id)
    if isinstance(given := body.raw("input"), str):
        history.append({"role": "user", "content": given})
    else:
        history += messages_of(body.children("input"))
    instructions = body.get("instructions", str)
    messages = [{"role": "system", "content": instructions}, *history] if instructions else history

    text, reasoning = body.child("text"), body.child("reasoning")
    text.allow("verbosity")
    reasoning.allow("summary", "generate_summary", "context")
    top_logprobs = body.integer("top_logprobs", 0, _parameters.MOST_TOP_LOGPROBS)
    order = Order(
        messages=_parameters.checked_messages("input", messages),
        messages_param="input",
        response_format=_parameters.response_format(text.child("format"), _flat),
        reasoning=reasoning.choice("effort", _parameters.EFFORTS),
        max_tokens=body.integer("max_output_tokens", 1),
        logprobs=(top_logprobs or 0) if top_logprobs or _LOGPROBS in include else None,
        **_parameters.shared(body, _flat),
    )
    request = ResponsesRequest(
        order=order,
        stream=bool(body.get("stream", bool)),
        store=body.get("store", bool) is not False,
        history=history,
        echo=_echo(body, order),
    )
    for fields in (text, reasoning, body):
        fields.finish()
    return request

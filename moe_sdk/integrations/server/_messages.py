"""Anthropic's Messages API: reads its request, and writes the reply as events or whole."""

import secrets
from collections.abc import Iterator
from typing import Any

from moe_sdk._base.json_values import object_from_json, to_json
from moe_sdk.integrations._completion import Json, Usage, assistant_message, tool_call
from moe_sdk.integrations.server import _parsing, _tools
from moe_sdk.integrations.server._parsing import Fields
from moe_sdk.integrations.server._protocol import ApiError, ApiRequest, Call, Delta

_BLOCKS = ("text", "thinking", "redacted_thinking", "tool_use", "tool_result")
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# Claude Code sends this as a system block. It changes with each request, and so voids the prefix.
_BILLING = "x-anthropic-billing-header:"


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    # Clients compact their history when they read these words.
    lead = "prompt is too long: " * (error.code == "context_length_exceeded")
    return {"type": "error", "error": {"type": kind, "message": lead + error.message}}


def _blocks(given: Fields, name: str) -> Iterator[Fields]:
    if isinstance(text := given.raw(name), str):
        return iter([Fields({"type": "text", "text": text})])
    return given.children(name)


def _messages_of(given: Fields) -> Iterator[Json]:
    """A user's message holds the results of calls, and a template wants each apart and first."""
    role = given.choice("role", ["user", "assistant", "system"], required=True)
    if given.raw("content") is None:
        raise given.missing("content")
    texts, thoughts, calls = [], [], []
    for block in _blocks(given, "content"):
        match block.choice("type", _BLOCKS, required=True):
            case "text":
                texts.append(block.need("text", str))
            case "thinking":
                thoughts.append(block.need("thinking", str))
            case "tool_use":
                arguments = to_json(block.need("input", dict))
                calls.append(tool_call(block.need("id", str), block.need("name", str), arguments))
            case "tool_result":
                text = block.text("content", ["text"]) or ""
                content = f"Error: {text}" if block.get("is_error", bool) else text
                call_id = block.need("tool_use_id", str)
                yield {"role": "tool", "content": content, "tool_call_id": call_id}
    if role == "assistant":
        yield assistant_message("\n".join(texts), "\n".join(thoughts), calls)
    elif texts:
        yield {"role": role, "content": "\n".join(texts)}


def _tool_fields(body: Fields) -> dict[str, Any]:
    tools = _tools.Tools()
    for tool in _tools.listed(body):
        if (kind := tool.get("type", str)) in (None, "custom"):
            tools.add_function(tool, "input_schema")
        else:
            body.ignore(f"tools.{kind}")
    given = body.child("tool_choice")
    kind = given.choice("type", ["auto", "any", "tool", "none"], required=bool(given.values))
    choice = tools.named(given) if kind == "tool" else "required" if kind == "any" else kind
    is_parallel = not given.get("disable_parallel_tool_use", bool)
    return tools.fields(choice) | {"parallel_tool_calls": is_parallel}


def read_request(body: Fields) -> ApiRequest:
    body.allow("model", "service_tier", "max_tokens")
    system = [block.need("text", str) for block in _blocks(body, "system")]
    instructions = "\n\n".join(text for text in system if not text.startswith(_BILLING))
    messages = [each for given in body.children("messages") for each in _messages_of(given)]
    messages = _parsing.checked_messages("messages", messages)
    thinking, output = body.child("thinking"), body.child("output_config")
    thinks = thinking.choice("type", ["enabled", "adaptive", "disabled"]) not in (None, "disabled")
    form = output.child("format") if "format" in output.values else body.child("output_format")
    return ApiRequest(
        messages=[{"role": "system", "content": instructions}] * bool(instructions) + messages,
        messages_param="messages",
        continues=_parsing.can_continue(messages),
        response_format=form.need("schema", dict) if form.values else None,
        reasoning=thinks and (output.choice("effort", _parsing.EFFORTS) or True),
        max_reasoning_tokens=thinking.integer("budget_tokens", 0),
        max_tokens=body.limit("max_tokens", 1),
        sampling=_parsing.sampling(body),
        stop=_parsing.stops(body, "stop_sequences"),
        template_variables=_parsing.template_variables(body),
        user=body.child("metadata").get("user_id", str),
        **_tool_fields(body),
    )


class MessagesTranslator:
    end_of_stream = b""

    def __init__(self, body: Fields, model_name: str) -> None:
        self.request = read_request(body)
        self.stream = bool(body.get("stream", bool))
        self._message: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model_name,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }
        self._blocks: list[Json] = []
        self._open: str | None = None
        self._events: list[Json] = []

    def _event(self, kind: str, **fields: Any) -> None:
        index = len(self._blocks) - 1
        self._events.append({"type": f"content_block_{kind}", "index": index, **fields})

    def _take_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events

    def _close(self) -> None:
        if self._open is not None:
            self._event("stop")
        self._open = None

    def _begin(self, block: Json) -> None:
        self._close()
        self._blocks.append(block)
        self._event("start", content_block=dict(block))
        self._open = block["type"]

    def _write(self, kind: str, text: str) -> None:
        if self._open != kind:
            self._begin({"type": kind, kind: ""} | ({"signature": ""} if kind != "text" else {}))
        self._blocks[-1][kind] += text
        self._event("delta", delta={"type": f"{kind}_delta", kind: text})

    def _call(self, call: Call, *, is_cut: bool = False) -> None:
        """The input must be an object, and an empty one could run a tool that was not meant."""
        if call.is_first:
            self._begin({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
        piece = call.piece
        if call.arguments is not None:
            if (arguments := object_from_json(call.arguments)) is None:
                arguments = {"INVALID_JSON": call.arguments}
                # Clients expect max_tokens to leave the JSON open.
                piece = to_json(arguments) if call.is_first else "" if is_cut else piece
            self._blocks[-1]["input"] = arguments
        self._event("delta", delta={"type": "input_json_delta", "partial_json": piece})
        if call.arguments is not None:
            self._close()

    def start(self) -> list[Json]:
        return [{"type": "message_start", "message": self.whole()}]

    def add(self, delta: Delta) -> list[Json]:
        calls = list(delta.calls)
        if self._open == "tool_use" and calls:  # it was written before any text of this token
            self._call(calls.pop(0), is_cut=delta.finish == "length")
        if delta.reasoning:
            self._write("thinking", delta.reasoning)
        if delta.text:
            self._write("text", delta.text)
        for call in calls:
            self._call(call)
        if delta.finish:
            reason = "stop_sequence" if delta.stop_string else _STOP_REASONS[delta.finish]
            self._message |= {"stop_reason": reason, "stop_sequence": delta.stop_string}
        return self._take_events()

    def finish(self, usage: Usage) -> list[Json]:
        self._close()
        self._message["usage"] = counts = {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated_tokens,
        }
        delta = {key: self._message[key] for key in ("stop_reason", "stop_sequence")}
        last = {"type": "message_delta", "delta": delta, "usage": counts}
        return [*self._take_events(), last, {"type": "message_stop"}]

    def fail(self, error: ApiError) -> list[Json]:
        return [error_body(error)]

    def whole(self) -> Json:
        return self._message | {"content": list(self._blocks)}

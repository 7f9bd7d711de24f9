"""The Responses API: its request, and its items and events."""

import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from moe_sdk.integrations._completion import Json, Usage
from moe_sdk.integrations.server import _parsing, _tools
from moe_sdk.integrations.server._parsing import Fields
from moe_sdk.integrations.server._protocol import ApiError, ApiRequest, Call, Delta, Finish, invalid
from moe_sdk.integrations.server._store import Store, item_id

_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_ITEM_TYPES = ("message", "reasoning", *_CALLS, *_RESULTS)
_PARTIAL = ("in_progress", "incomplete")
_ROLES = ("system", "developer", "user", "assistant")
_TEXT_PARTS = ("input_text", "output_text", "refusal")
_LOGPROBS = "message.output_text.logprobs"

_PartType = Literal["reasoning_text", "output_text"]


def _flat(fields: Fields, kind: str) -> Fields:
    return fields


def _need_text(item: Fields, name: str) -> str:
    if (text := item.text(name, _TEXT_PARTS)) is None:
        raise item.missing(name)
    return text


def _items(body: Fields, store: Store) -> Iterator[Fields]:
    """With references resolved, and without what hosted tools did."""
    for item in body.children("input"):
        kind = item.get("type", str) or ("message" if "role" in item.values else "item_reference")
        if kind == "item_reference":
            if (found := store.item(item.need("id", str))) is None:
                problem = "names no stored item; send the item itself"
                raise invalid(item.param("id"), problem, "item_not_found")
            yield Fields(found)
        elif kind not in _ITEM_TYPES and kind.endswith(("_call", "_output", "_list_tools")):
            body.ignore(f"input.{kind}")
        else:
            yield item


def _messages_of(items: Iterable[Fields]) -> list[Json]:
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
        elif kind in _CALLS:
            call = _tools.read_call(item.need("call_id", str), item, is_custom=kind != _CALLS[0])
            reply().setdefault("tool_calls", []).append(call)
        elif kind in _RESULTS:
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


def _echo(body: Fields) -> Json:
    """The parameters that a response repeats."""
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
    return defaults | given


def read_request(body: Fields, store: Store, tools: _tools.Tools) -> tuple[ApiRequest, list[Json]]:
    """Also returns the messages without the instructions, which no later response inherits."""
    body.refuse("background", "a response ends with its connection")
    body.refuse("conversation", "use previous_response_id, or resend the items")
    body.refuse("prompt", "there are no stored prompts")
    body.allow("stream_options", "max_tool_calls")  # the second counts only hosted tools
    include = body.get("include", list) or []

    previous_id = body.get("previous_response_id", str)
    history = [] if previous_id is None else store.messages(previous_id)
    if isinstance(given := body.raw("input"), str):
        history.append({"role": "user", "content": given})
    else:
        history += _messages_of(_items(body, store))
    last = given[-1] if isinstance(given, list) and given else {}
    is_partial = last.get("role") == "assistant" and last.get("status") in _PARTIAL
    instructions = body.get("instructions", str)
    messages = [{"role": "system", "content": instructions}, *history] if instructions else history

    text, reasoning = body.child("text"), body.child("reasoning")
    text.allow("verbosity")
    reasoning.allow("summary", "generate_summary", "context")
    top_logprobs = body.integer("top_logprobs", 0, _parsing.MOST_TOP_LOGPROBS)
    request = ApiRequest(
        messages=_parsing.checked_messages("input", messages),
        messages_param="input",
        continues=is_partial and _parsing.can_continue(messages),
        drops_oldest=body.choice("truncation", ["disabled", "auto"]) == "auto",
        response_format=_parsing.response_format(text.child("format"), _flat),
        reasoning=reasoning.choice("effort", _parsing.EFFORTS),
        max_tokens=body.limit("max_output_tokens", 1),
        logprobs=(top_logprobs or 0) if top_logprobs or _LOGPROBS in include else None,
        **_parsing.shared(body),
        **tools.read(body, _flat),
    )
    text.finish()
    reasoning.finish()
    return request, history


@dataclass(slots=True)
class _TextItem:
    """A reasoning item or a message, with its one part."""

    part_type: _PartType
    id: str
    texts: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    def part(self) -> Json:
        part = {"type": self.part_type, "text": "".join(self.texts)}
        if self.part_type == "reasoning_text":
            return part
        return part | {"annotations": [], "logprobs": list(self.logprobs)}

    def item(self, status: str, content: list[Json]) -> Json:
        item = {"id": self.id, "status": status, "content": content}
        if self.part_type == "reasoning_text":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def with_logprobs(self, logprobs: list[Json]) -> Json:
        return {"logprobs": logprobs} if self.part_type == "output_text" else {}


class ResponsesTranslator:
    """At most one item is open at a time. Events are encoded after the call that made them, so
    nothing that an event holds is changed later."""

    end_of_stream = b""

    def __init__(self, body: Fields, model_name: str, store: Store) -> None:
        self._tools = _tools.Tools()
        self.request, self._history = read_request(body, store, self._tools)
        self.stream = bool(body.get("stream", bool))
        self._store = None if body.get("store", bool) is False else store
        self._response: Json = _echo(body) | {
            "parallel_tool_calls": self.request.parallel_tool_calls,
            "id": f"resp_{secrets.token_hex(24)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._output: list[Json] = []
        self._open: _TextItem | None = None
        self._open_call: _tools.CallText | None = None
        self._finish: Finish | None = None
        self._events: list[Json] = []
        self._event_count = 0

    def _new_id(self, prefix: str) -> str:
        return item_id(prefix, self._response["id"], len(self._output))

    def _event(self, kind: str, **fields: Any) -> None:
        self._events.append({"type": kind, "sequence_number": self._event_count, **fields})
        self._event_count += 1

    def _item_event(self, kind: str, **fields: Any) -> None:
        self._event(f"response.{kind}", output_index=len(self._output), **fields)

    def _part_event(self, kind: str, item: _TextItem, **fields: Any) -> None:
        self._item_event(kind, item_id=item.id, content_index=0, **fields)

    def _take_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events

    def _complete(self, item: Json) -> None:
        self._item_event("output_item.done", item=item)
        self._output.append(item)

    def _close(self, status: str = "completed") -> None:
        if item := self._open:
            self._open, part = None, item.part()
            logprobs = item.with_logprobs(item.logprobs)
            self._part_event(f"{item.part_type}.done", item, text=part["text"], **logprobs)
            self._part_event("content_part.done", item, part=part)
            self._complete(item.item(status, [part]))

    def _item(self, part_type: _PartType) -> _TextItem:
        if self._open is None or self._open.part_type != part_type:
            self._close()
            item = _TextItem(part_type, self._new_id("msg" if part_type == "output_text" else "rs"))
            self._item_event("output_item.added", item=item.item("in_progress", []))
            self._part_event("content_part.added", item, part=item.part())
            self._open = item
        return self._open

    def _write(self, part_type: _PartType, text: str, logprobs: list[Json]) -> None:
        item = self._item(part_type)
        item.texts.append(text)
        item.logprobs += logprobs
        self._part_event(f"{part_type}.delta", item, delta=text, **item.with_logprobs(logprobs))

    def _call(self, call: Call) -> None:
        self._close()
        if call.is_first or self._open_call is None:
            self._open_call = _tools.CallText(self._tools.origin(call))
        text, origin = self._open_call, self._open_call.origin
        kind, key = (_CALLS[1], "input") if origin.is_custom else (_CALLS[0], "arguments")
        own_id = self._new_id("ctc" if origin.is_custom else "fc")
        item = {"type": kind, "id": own_id, "call_id": call.id, "name": origin.name}
        item |= {"namespace": origin.namespace} if origin.namespace else {}
        if call.is_first:
            self._item_event("output_item.added", item=item | {key: "", "status": "in_progress"})
        self._item_event(f"{kind}_{key}.delta", item_id=own_id, delta=text.add(call))
        if call.arguments is not None:
            whole = {key: text.whole}
            self._item_event(f"{kind}_{key}.done", item_id=own_id, name=origin.name, **whole)
            self._complete(item | whole | {"status": "completed"})
            self._open_call = None

    def start(self) -> list[Json]:
        self._event("response.created", response=self.whole())
        self._event("response.in_progress", response=self.whole())
        return self._take_events()

    def add(self, delta: Delta) -> list[Json]:
        calls = list(delta.calls)
        if self._open_call is not None and calls:  # it was written before any text of this token
            self._call(calls.pop(0))
        if delta.reasoning:
            self._write("reasoning_text", delta.reasoning, [])
        if delta.text:
            self._write("output_text", delta.text, delta.logprobs)
        for call in calls:
            self._call(call)
        self._finish = delta.finish
        return self._take_events()

    def finish(self, usage: Usage) -> list[Json]:
        status = "incomplete" if self._finish == "length" else "completed"
        if self._finish == "stop" and not any(item["type"] == "message" for item in self._output):
            self._item("output_text")  # without an empty message, an agent would ask again
        self._close(status)
        self._response["status"] = status
        if status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self._response["completed_at"] = int(time.time())
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.cached_tokens,
                "cache_write_tokens": usage.prompt_tokens - usage.cached_tokens,
            },
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        }
        if self._store:  # before the last event, after which the client may refer to it
            reply = _messages_of(map(Fields, self._output))
            history = list(self._history)
            if self.request.continues and reply:
                reply[0]["content"] = history.pop()["content"] + (reply[0]["content"] or "")
            self._store.put(self.whole(), history + reply)
        self._event(f"response.{status}", response=self.whole())
        return self._take_events()

    def fail(self, error: ApiError) -> list[Json]:
        self._close("incomplete")
        self._response["status"] = "failed"
        self._response["error"] = {"code": "server_error", "message": error.message}
        self._event("response.failed", response=self.whole())
        # The official client raises only for an event that has the key "error".
        flat = {"code": error.code, "message": error.message, "param": error.param}
        self._event("error", **flat, error=error.details())
        return self._take_events()

    def whole(self) -> Json:
        return self._response | {"output": list(self._output)}

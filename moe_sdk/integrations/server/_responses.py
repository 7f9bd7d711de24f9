"""The Responses API: its stored responses, its request, and its items and events."""

import logging
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import orjson

from moe_sdk.integrations._completion import Json, Usage
from moe_sdk.integrations.server import _parsing
from moe_sdk.integrations.server._http import encoded
from moe_sdk.integrations.server._parsing import Fields
from moe_sdk.integrations.server._protocol import ApiError, ApiRequest, Call, Delta, Finish, invalid

_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")
_ROLES = ("system", "developer", "user", "assistant")
_TEXT_PARTS = ("input_text", "output_text", "refusal")
_LOGPROBS = "message.output_text.logprobs"
# Encrypted reasoning is accepted and not sent, since the plain text serves the same purpose.
_INCLUDABLE = (_LOGPROBS, "reasoning.encrypted_content")
_OVERHEAD_BYTES = 400  # for a stored entry's key and Python objects

_PartType = Literal["reasoning_text", "output_text"]

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Entry:
    response: bytes
    messages: bytes
    """The whole conversation, so that no entry needs an earlier one."""

    @property
    def size_bytes(self) -> int:
        return len(self.response) + len(self.messages) + _OVERHEAD_BYTES


class Store:
    """The responses that `previous_response_id` can name. The least recently used go first."""

    def __init__(self, capacity_bytes: int) -> None:
        self._free_bytes = self._capacity_bytes = capacity_bytes
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._lock = threading.Lock()  # large requests are read in threads

    def put(self, response: Json, messages: list[Json]) -> None:
        if not self._capacity_bytes:
            return
        entry = _Entry(encoded(response), orjson.dumps(messages))
        if entry.size_bytes > self._capacity_bytes:
            _logger.warning("a response of %d bytes does not fit in store_size", entry.size_bytes)
            return
        with self._lock:
            while self._free_bytes < entry.size_bytes:
                self._free_bytes += self._entries.popitem(last=False)[1].size_bytes
            self._entries[response["id"]] = entry
            self._free_bytes -= entry.size_bytes

    def _use(self, response_id: str) -> _Entry | None:
        with self._lock:
            if entry := self._entries.get(response_id):
                self._entries.move_to_end(response_id)
            return entry

    def _not_stored(self, response_id: str) -> str:
        return (
            f"the response {response_id[:80]!r} is not stored: this server keeps the latest "
            f"{self._capacity_bytes} bytes of responses, until it restarts"
        )

    def messages(self, response_id: str) -> list[Json]:
        if (entry := self._use(response_id)) is None:
            message = f"{self._not_stored(response_id)}; resend the conversation as input"
            raise ApiError(400, message, "previous_response_not_found", "previous_response_id")
        messages: list[Json] = orjson.loads(entry.messages)
        return messages

    def response(self, response_id: str) -> bytes:
        if (entry := self._use(response_id)) is None:
            raise ApiError(404, self._not_stored(response_id), "not_found")
        return entry.response

    def delete(self, response_id: str) -> None:
        with self._lock:
            if (entry := self._entries.pop(response_id, None)) is None:
                raise ApiError(404, self._not_stored(response_id), "not_found")
            self._free_bytes += entry.size_bytes


def _flat(fields: Fields, kind: str) -> Fields:
    return fields


def _need_text(item: Fields, name: str) -> str:
    if (text := item.text(name, _TEXT_PARTS)) is None:
        raise item.missing(name)
    return text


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
        elif kind == "function_call":
            call = _parsing.read_call(item.need("call_id", str), item)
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


def _request(body: Fields, store: Store) -> tuple[ApiRequest, list[Json]]:
    """Also returns the messages without the instructions, which no later response inherits."""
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
    history = [] if previous_id is None else store.messages(previous_id)
    if isinstance(given := body.raw("input"), str):
        history.append({"role": "user", "content": given})
    else:
        history += _messages_of(body.children("input"))
    instructions = body.get("instructions", str)
    messages = [{"role": "system", "content": instructions}, *history] if instructions else history

    text, reasoning = body.child("text"), body.child("reasoning")
    text.allow("verbosity")
    reasoning.allow("summary", "generate_summary", "context")
    top_logprobs = body.integer("top_logprobs", 0, _parsing.MOST_TOP_LOGPROBS)
    request = ApiRequest(
        messages=_parsing.checked_messages("input", messages),
        messages_param="input",
        response_format=_parsing.response_format(text.child("format"), _flat),
        reasoning=reasoning.choice("effort", _parsing.EFFORTS),
        max_tokens=body.integer("max_output_tokens", 1),
        logprobs=(top_logprobs or 0) if top_logprobs or _LOGPROBS in include else None,
        **_parsing.shared(body, _flat),
    )
    text.finish()
    reasoning.finish()
    return request, history


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(24)}"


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
        self.request, self._history = _request(body, store)
        self.stream = bool(body.get("stream", bool))
        self._store = None if body.get("store", bool) is False else store
        body.finish()
        self._response: Json = _echo(body) | {
            "parallel_tool_calls": self.request.parallel_tool_calls,
            "id": _new_id("resp"),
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
        self._finish: Finish | None = None
        self._events: list[Json] = []
        self._event_count = 0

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
            item = _TextItem(part_type, _new_id("msg" if part_type == "output_text" else "rs"))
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
        item_id, arguments = _new_id("fc"), call.arguments
        item = {"type": "function_call", "id": item_id, "call_id": call.id, "name": call.name}
        begun = item | {"arguments": "", "status": "in_progress"}
        self._item_event("output_item.added", item=begun)
        self._item_event("function_call_arguments.delta", item_id=item_id, delta=arguments)
        self._item_event(
            "function_call_arguments.done", item_id=item_id, name=call.name, arguments=arguments
        )
        self._complete(item | {"arguments": arguments, "status": "completed"})

    def start(self) -> list[Json]:
        self._event("response.created", response=self.whole())
        self._event("response.in_progress", response=self.whole())
        return self._take_events()

    def add(self, delta: Delta) -> list[Json]:
        if delta.reasoning:
            self._write("reasoning_text", delta.reasoning, [])
        if delta.text:
            self._write("output_text", delta.text, delta.logprobs)
        for call in delta.calls:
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
            self._store.put(self.whole(), self._history + reply)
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

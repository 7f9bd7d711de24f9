"""Pieces as the items and events of the Responses API.

At most one item is open at a time. Events are encoded after the call that made them, so nothing
that an event holds is changed later.
"""

import secrets
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from moe_sdk.integrations.server._fields import Fields
from moe_sdk.integrations.server._generation import Call, Finish, Json, Piece, Usage
from moe_sdk.integrations.server._responses import ResponsesRequest, messages_of
from moe_sdk.integrations.server._store import Store

_PartType = Literal["reasoning_text", "output_text"]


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


class ResponseWriter:
    def __init__(self, request: ResponsesRequest, model_name: str, store: Store) -> None:
        self._request = request
        self._store = store
        self._response: Json = request.echo | {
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

    def _tell(self, kind: str, **fields: Any) -> None:
        self._events.append({"type": kind, "sequence_number": self._event_count, **fields})
        self._event_count += 1

    def _tell_of_item(self, kind: str, **fields: Any) -> None:
        self._tell(f"response.{kind}", output_index=len(self._output), **fields)

    def _tell_of_part(self, kind: str, item: _TextItem, **fields: Any) -> None:
        self._tell_of_item(kind, item_id=item.id, content_index=0, **fields)

    def _told(self) -> list[Json]:
        events, self._events = self._events, []
        return events

    def _complete(self, item: Json) -> None:
        self._tell_of_item("output_item.done", item=item)
        self._output.append(item)

    def _close(self, status: str = "completed") -> None:
        if item := self._open:
            self._open, part = None, item.part()
            logprobs = item.with_logprobs(item.logprobs)
            self._tell_of_part(f"{item.part_type}.done", item, text=part["text"], **logprobs)
            self._tell_of_part("content_part.done", item, part=part)
            self._complete(item.item(status, [part]))

    def _item(self, part_type: _PartType) -> _TextItem:
        if self._open is None or self._open.part_type != part_type:
            self._close()
            item = _TextItem(part_type, _new_id("msg" if part_type == "output_text" else "rs"))
            self._tell_of_item("output_item.added", item=item.item("in_progress", []))
            self._tell_of_part("content_part.added", item, part=item.part())
            self._open = item
        return self._open

    def _write(self, part_type: _PartType, text: str, logprobs: list[Json]) -> None:
        item = self._item(part_type)
        item.texts.append(text)
        item.logprobs += logprobs
        self._tell_of_part(f"{part_type}.delta", item, delta=text, **item.with_logprobs(logprobs))

    def _call(self, call: Call) -> None:
        self._close()
        item_id, arguments = _new_id("fc"), call.arguments
        item = {"type": "function_call", "id": item_id, "call_id": call.id, "name": call.name}
        begun = item | {"arguments": "", "status": "in_progress"}
        self._tell_of_item("output_item.added", item=begun)
        self._tell_of_item("function_call_arguments.delta", item_id=item_id, delta=arguments)
        self._tell_of_item(
            "function_call_arguments.done", item_id=item_id, name=call.name, arguments=arguments
        )
        self._complete(item | {"arguments": arguments, "status": "completed"})

    def start(self) -> list[Json]:
        self._tell("response.created", response=self.whole())
        self._tell("response.in_progress", response=self.whole())
        return self._told()

    def add(self, piece: Piece) -> list[Json]:
        if piece.reasoning:
            self._write("reasoning_text", piece.reasoning, [])
        if piece.text:
            self._write("output_text", piece.text, piece.logprobs)
        for call in piece.calls:
            self._call(call)
        self._finish = piece.finish
        return self._told()

    def finish(self, usage: Usage) -> list[Json]:
        status = "incomplete" if self._finish == "length" else "completed"
        if self._finish == "stop" and not any(item["type"] == "message" for item in self._output):
            self._item("output_text")  # an empty answer is still one, or an agent would ask again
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
        if self._request.store:  # before the client hears of the end, and can refer to it
            reply = messages_of(map(Fields, self._output))
            self._store.put(self.whole(), self._request.history + reply)
        self._tell(f"response.{status}", response=self.whole())
        return self._told()

    def fail(self, error: Json) -> list[Json]:
        self._close("incomplete")
        self._response["status"] = "failed"
        self._response["error"] = {"code": "server_error", "message": error["message"]}
        self._tell("response.failed", response=self.whole())
        # The official client raises only for an event that has the key "error".
        flat = {name: error[name] for name in ("code", "message", "param")}
        self._tell("error", **flat, error=error)
        return self._told()

    def whole(self) -> Json:
        return self._response | {"output": list(self._output)}

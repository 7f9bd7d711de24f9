"""The responses that later requests can name, whole or by their items."""

import json
import logging
import threading
from collections import OrderedDict
from dataclasses import dataclass

import orjson

from moe_sdk.integrations._completion import Json
from moe_sdk.integrations.server._http import encoded
from moe_sdk.integrations.server._protocol import ApiError

_OVERHEAD_BYTES = 400  # for a stored entry's key and Python objects
_INDEX_DIGITS = 6

_logger = logging.getLogger(__name__)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It holds its response's id, so that items need no index of their own."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{index:0{_INDEX_DIGITS}x}"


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

    def item(self, item_id: str) -> Json | None:
        entry = self._use(f"resp_{item_id.partition('_')[2][:-_INDEX_DIGITS]}")
        items = json.loads(entry.response)["output"] if entry else ()
        return next((each for each in items if each["id"] == item_id), None)

    def response(self, response_id: str) -> bytes:
        if (entry := self._use(response_id)) is None:
            raise ApiError(404, self._not_stored(response_id), "not_found")
        return entry.response

    def delete(self, response_id: str) -> None:
        with self._lock:
            if (entry := self._entries.pop(response_id, None)) is None:
                raise ApiError(404, self._not_stored(response_id), "not_found")
            self._free_bytes += entry.size_bytes

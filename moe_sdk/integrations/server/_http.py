"""The HTTP side of a request: its key, its body, its reply, and a client that leaves."""

import hashlib
import hmac
import json
import logging
from collections.abc import Awaitable, Callable, Mapping

import anyio
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from moe_sdk._base.concurrency import task_group
from moe_sdk.integrations._completion import Json
from moe_sdk.integrations.server._messages import error_body
from moe_sdk.integrations.server._protocol import ApiError

# A client that stops sending or reading must not stay in the queue for ever.
_TIMEOUT_SECONDS = 120
# Proxies drop a connection that is silent through a long prompt.
_KEEP_ALIVE_SECONDS = 15

_logger = logging.getLogger(__name__)
_encoder = json.JSONEncoder(separators=(",", ":"))


def encoded(value: Json) -> bytes:
    """Unlike orjson, this can encode whatever was parsed, such as a schema's huge integer."""
    return _encoder.encode(value).encode()


def json_response(
    value: Json | bytes, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    body = value if isinstance(value, bytes) else encoded(value)
    return Response(body, status, headers, "application/json")


def error_response(
    scope: Scope, error: ApiError, headers: Mapping[str, str] | None = None
) -> Response:
    is_anthropic = "/v1/messages" in scope["path"] or "anthropic-version" in Headers(scope=scope)
    body = error_body(error) if is_anthropic else {"error": error.details()}
    return json_response(body, error.status, {**error.headers(), **(headers or {})})


def check_key(request: Request, api_key: str | None) -> None:
    if api_key is None:
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    keys = [request.headers.get("x-api-key", ""), given if scheme.lower() == "bearer" else ""]
    # Digests have one length, so the time taken does not tell the key's.
    right, *digests = (hashlib.sha256(key.strip().encode()).digest() for key in (api_key, *keys))
    if not any(hmac.compare_digest(right, each) for each in digests):
        message = (
            "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or x-api-key"
        )
        raise ApiError(401, message, "invalid_api_key")


async def read_body(request: Request, most_bytes: int) -> bytes:
    # A browser lets any page post other types here without asking the server first.
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise ApiError(415, "Content-Type must be application/json", "unsupported_media_type")
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "the body must not be compressed", "unsupported_media_type")

    too_large = ApiError(413, f"the body is larger than {most_bytes} bytes", "request_too_large")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > most_bytes:
        raise too_large
    body = bytearray()
    with anyio.move_on_after(_TIMEOUT_SECONDS):
        while True:
            message = await request.receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            if len(body) + len(chunk := message.get("body", b"")) > most_bytes:
                raise too_large
            body += chunk
            if not message.get("more_body"):
                return bytes(body)
    raise ApiError(408, f"the body took more than {_TIMEOUT_SECONDS} s to arrive", "timeout")


async def while_connected(receive: Receive, work: Callable[[], Awaitable[None]]) -> None:
    """Runs `work`, and cancels it if the client leaves. The body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        tasks.cancel_scope.cancel()

    async with task_group() as tasks:
        tasks.start_soon(watch)
        await work()
        tasks.cancel_scope.cancel()


class EventStream:
    """A reply of server-sent events, which several tasks may write."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._lock = anyio.Lock(fast_acquire=True)
        self.is_open = False

    async def _write(self, message: Json) -> None:
        try:
            with anyio.fail_after(_TIMEOUT_SECONDS):
                async with self._lock:
                    await self._send(message)
        except OSError as error:
            if isinstance(error, TimeoutError):
                _logger.warning("dropped a stream that was not read for %s s", _TIMEOUT_SECONDS)
            raise ClientDisconnect from error

    async def _write_body(self, body: bytes, *, more: bool = True) -> None:
        await self._write({"type": "http.response.body", "body": body, "more_body": more})

    async def open(self, headers: Mapping[str, str]) -> None:
        all_headers = {
            "content-type": "text/event-stream; charset=utf-8",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
            **headers,
        }
        raw = [(name.encode(), value.encode()) for name, value in all_headers.items()]
        await self._write({"type": "http.response.start", "status": 200, "headers": raw})
        self.is_open = True

    async def send(self, events: list[Json]) -> None:
        lines = []
        for event in events:
            if "type" in event:
                lines.append(f"event: {event['type']}\n".encode())
            lines.append(b"data: %b\n\n" % encoded(event))
        if lines:
            await self._write_body(b"".join(lines))

    async def keep_alive(self) -> None:
        while True:
            await anyio.sleep(_KEEP_ALIVE_SECONDS)
            if self.is_open:
                await self._write_body(b": keep-alive\n\n")

    async def close(self, last_bytes: bytes = b"") -> None:
        self.is_open = False
        await self._write_body(last_bytes, more=False)

"""The routes, and the course of a request: take a place, read, wait for a turn, generate."""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import anyio
import anyio.to_thread
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from moe_sdk._base.concurrency import task_group
from moe_sdk.integrations._server_settings import Settings
from moe_sdk.integrations.server import _chat, _http, _parsing, _responses
from moe_sdk.integrations.server._protocol import (
    Accepted,
    ApiError,
    Backend,
    Json,
    Order,
    Piece,
    Writer,
)
from moe_sdk.integrations.server._responses import ResponseWriter, Store

_MOST_BYTES_READ_ON_THE_LOOP = 32 << 10
_UNEXPECTED = ApiError(500, "the server failed; its log has the cause", "server_error")


@dataclass(slots=True)
class _Exchange:
    order: Order
    writer: Writer
    stream: bool
    last_bytes: bytes = b""


@dataclass(frozen=True, slots=True)
class _Raw:
    """Starlette hands `send` to an endpoint only if it is an object, not a function."""

    handle: Callable[[Request, Send], Awaitable[None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await self.handle(Request(scope, receive), send)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        code = {404: "unknown_url", 405: "method_not_allowed"}.get(error.status_code)
        return _http.error_response(ApiError(error.status_code, message, code), error.headers)
    return _http.error_response(error if isinstance(error, ApiError) else _UNEXPECTED)


class Service:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._backend = backend
        self._settings = settings
        self._store = Store(settings.store_bytes)
        self._free_places = settings.max_running + settings.max_queued
        self._turns = anyio.Semaphore(settings.max_running)
        # Threads that parse share the GIL, so more of them would only crowd the event loop out.
        self._parsers = anyio.CapacityLimiter(1)
        self._created = int(time.time())

    def app(self) -> Starlette:
        chat = _Raw(partial(self._generate, self._read_chat))
        responses = _Raw(partial(self._generate, self._read_response))
        routes = [
            Route("/v1/chat/completions", chat, methods=["POST"]),
            Route("/v1/responses", responses, methods=["POST"]),
            Route("/v1/responses/{id}", self._stored_response, methods=["GET", "DELETE"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{id:path}", self._model),
        ]
        # Starlette raises an unexpected exception again once it has replied, for the host's log.
        handlers = dict.fromkeys((ApiError, HTTPException, Exception), _on_error)
        return Starlette(routes=routes, exception_handlers=handlers)

    def _card(self) -> Json:
        name = self._settings.name
        return {"id": name, "object": "model", "created": self._created, "owned_by": "moe-sdk"}

    async def _models(self, request: Request) -> Response:
        _http.check_key(request, self._settings.api_key)
        return _http.json_response({"object": "list", "data": [self._card()]})

    async def _model(self, request: Request) -> Response:
        _http.check_key(request, self._settings.api_key)
        if request.path_params["id"] != self._settings.name:
            message = f"the only model here is {self._settings.name!r}"
            raise ApiError(404, message, "model_not_found", "model")
        return _http.json_response(self._card())

    async def _stored_response(self, request: Request) -> Response:
        _http.check_key(request, self._settings.api_key)
        response_id = request.path_params["id"]
        if request.method == "DELETE":
            self._store.delete(response_id)
            return _http.json_response({"id": response_id, "object": "response", "deleted": True})
        streams = request.query_params.get("stream") == "true"
        _parsing.Fields({"stream": streams}).refuse("stream", "a stream cannot be replayed")
        return _http.json_response(self._store.response(response_id))

    def _read_chat(self, body: bytes) -> _Exchange:
        request = _chat.read(_parsing.parse(body))
        writer = _chat.ChatWriter(request, self._settings.name)
        return _Exchange(request.order, writer, request.stream, b"data: [DONE]\n\n")

    def _read_response(self, body: bytes) -> _Exchange:
        request = _responses.read(_parsing.parse(body), self._store.messages)
        writer = ResponseWriter(request, self._settings.name, self._store)
        return _Exchange(request.order, writer, request.stream)

    @contextmanager
    def _place(self) -> Iterator[None]:
        """Taken before the body is read, so that the places also bound the memory of bodies."""
        if not self._free_places:
            raise ApiError(429, "the queue is full; try again later", "queue_full")
        self._free_places -= 1
        try:
            yield
        finally:
            self._free_places += 1

    async def _generate(
        self, read: Callable[[bytes], _Exchange], request: Request, send: Send
    ) -> None:
        async def answer() -> None:
            if len(body) <= _MOST_BYTES_READ_ON_THE_LOOP:
                exchange = read(body)
            else:
                exchange = await anyio.to_thread.run_sync(read, body, limiter=self._parsers)
            exchange.order = replace(exchange.order, body_bytes=len(body))
            async with self._turns:
                if exchange.stream:
                    await self._stream(exchange, _http.EventStream(send))
                    return
                response = await self._collect(exchange)
            await response(request.scope, request.receive, send)

        _http.check_key(request, self._settings.api_key)
        with self._place():
            body = await _http.read_body(request, self._settings.max_body_bytes)
            await _http.while_connected(request.receive, answer)

    async def _collect(self, exchange: _Exchange) -> Response:
        headers: dict[str, str] = {}

        async def emit(news: Accepted | Piece) -> None:
            if isinstance(news, Accepted):
                headers.update(news.headers)
            else:
                exchange.writer.add(news)

        exchange.writer.finish(await self._backend.generate(exchange.order, emit))
        return _http.json_response(exchange.writer.whole(), headers=headers)

    async def _stream(self, exchange: _Exchange, events: _http.EventStream) -> None:
        """The status waits for the order to be accepted; a later failure can only be an event."""
        writer = exchange.writer

        async def emit(news: Accepted | Piece) -> None:
            if isinstance(news, Accepted):
                await events.open(news.headers)
            await events.tell(writer.start() if isinstance(news, Accepted) else writer.add(news))

        try:
            async with task_group() as tasks:
                tasks.start_soon(events.keep_alive)
                usage = await self._backend.generate(exchange.order, emit)
                tasks.cancel_scope.cancel()
            await events.tell(writer.finish(usage))
        except Exception as error:
            if isinstance(error, ClientDisconnect) or not events.is_open:
                raise
            known = error if isinstance(error, ApiError) else _UNEXPECTED
            await events.tell(writer.fail(known.details()))
            await events.close()
            if known is _UNEXPECTED:
                raise
        else:
            await events.close(exchange.last_bytes)

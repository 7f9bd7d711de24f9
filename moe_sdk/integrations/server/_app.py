"""The routes, and the course of a request: admit it, read it, wait for a turn, generate."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import anyio
import anyio.to_thread
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from moe_sdk._base.concurrency import task_group
from moe_sdk.integrations._completion import Json
from moe_sdk.integrations._server_settings import Settings
from moe_sdk.integrations.server import _http, _messages, _parsing, _plain, _responses
from moe_sdk.integrations.server._chat import ChatTranslator
from moe_sdk.integrations.server._monitor import Course, Monitor
from moe_sdk.integrations.server._protocol import (
    Accepted,
    ApiError,
    Backend,
    Delta,
    Translator,
    unsupported,
)
from moe_sdk.integrations.server._store import Store
from moe_sdk.integrations.server._tools import Tools

_MOST_BYTES_READ_ON_THE_LOOP = 32 << 10
_Translate: TypeAlias = Callable[[_parsing.Fields], Translator]


@dataclass(frozen=True, slots=True)
class _Raw:
    """Starlette hands `send` to an endpoint only if it is an object, not a function."""

    handle: Callable[[Request, Send], Awaitable[None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await self.handle(Request(scope, receive), send)


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    return ApiError(500, "the server failed; its log has the cause", "server_error")


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        code = {404: "unknown_url", 405: "method_not_allowed"}.get(error.status_code)
        return _http.error_response(
            request.scope, ApiError(error.status_code, message, code), error.headers
        )
    # The host closes the connection after an unexpected error, and the client must know of that.
    headers = {} if isinstance(error, ApiError) else {"connection": "close"}
    return _http.error_response(request.scope, _as_api_error(error), headers)


class Service:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._backend = backend
        self._settings = settings
        self._store = Store(settings.store_bytes)
        self._admitted = 0
        self._running = anyio.Semaphore(settings.max_running)
        # Threads that parse share the GIL, so more of them would only crowd the event loop out.
        self._parsers = anyio.CapacityLimiter(1)
        self._monitor = Monitor(lambda: self._admitted)
        self._created = int(time.time())

    def app(self) -> Starlette:
        name, store = self._settings.name, self._store
        apis: dict[str, _Translate] = {
            "/v1/chat/completions": lambda body: ChatTranslator(body, name),
            "/v1/completions": lambda body: _plain.CompletionsTranslator(body, name),
            "/v1/embeddings": lambda body: _plain.EmbeddingsTranslator(body, name),
            "/v1/messages": lambda body: _messages.MessagesTranslator(body, name),
            "/v1/messages/count_tokens": lambda body: _plain.CountTranslator(
                body, _messages.read_request(body)
            ),
            "/v1/responses": lambda body: _responses.ResponsesTranslator(body, name, store),
            "/v1/responses/input_tokens": lambda body: _plain.CountTranslator(
                body,
                _responses.read_request(body, store, Tools())[0],
                object="response.input_tokens",
            ),
        }
        routes = [
            *(
                Route(path, _Raw(partial(self._handle, path, translate)), methods=["POST"])
                for path, translate in apis.items()
            ),
            Route("/health", self._health),
            Route("/metrics", self._metrics),
            Route("/v1/responses/{id}", self._stored_response, methods=["GET", "DELETE"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{id:path}", self._model),
        ]
        # Starlette raises an unexpected exception again once it has replied, for the host's log.
        handlers = dict.fromkeys((ApiError, HTTPException, Exception), _on_error)
        cors = Middleware(
            CORSMiddleware,
            allow_origins=self._settings.allow_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["retry-after"],
            allow_private_network=True,
        )
        middleware = [cors] if self._settings.allow_origins else []
        return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)

    async def _health(self, request: Request) -> Response:
        """It needs no key, since load balancers send none."""
        await self._backend.context_length()
        return _http.json_response({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        _http.check_key(request, self._settings.api_key)
        page, media_type = self._monitor.metrics()
        return Response(page, media_type=media_type)

    async def _card(self) -> Json:
        name = self._settings.name
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "moe-sdk"}
        with suppress(ApiError):  # the model is listed while it loads
            length = await self._backend.context_length()
            card |= {"context_length": length, "max_model_len": length}
        return card

    async def _models(self, request: Request) -> Response:
        _http.check_key(request, self._settings.api_key)
        return _http.json_response({"object": "list", "data": [await self._card()]})

    async def _model(self, request: Request) -> Response:
        _http.check_key(request, self._settings.api_key)
        if request.path_params["id"] != self._settings.name:
            message = f"the only model here is {self._settings.name!r}"
            raise ApiError(404, message, "model_not_found", "model")
        return _http.json_response(await self._card())

    async def _stored_response(self, request: Request) -> Response:
        _http.check_key(request, self._settings.api_key)
        response_id = request.path_params["id"]
        if request.method == "DELETE":
            self._store.delete(response_id)
            return _http.json_response({"id": response_id, "object": "response", "deleted": True})
        if request.query_params.get("stream") == "true":
            raise unsupported("stream", "a stream cannot be replayed")
        return _http.json_response(self._store.response(response_id))

    async def _handle(self, route: str, translate: _Translate, http: Request, send: Send) -> None:
        course = Course(route)
        try:
            await self._generate(translate, http, send, course)
        except Exception as error:
            if not isinstance(error, ClientDisconnect):
                course.status = _as_api_error(error).status
            raise
        finally:
            self._monitor.record(course)

    async def _generate(
        self, translate: _Translate, http: Request, send: Send, course: Course
    ) -> None:
        def read() -> tuple[Translator, set[str]]:
            translator = translate(fields := _parsing.parse(body))
            fields.finish()
            translator.request = replace(translator.request, body_bytes=len(body))
            return translator, fields.ignored

        async def answer() -> None:
            if len(body) <= _MOST_BYTES_READ_ON_THE_LOOP:
                translator, ignored = read()
            else:
                translator, ignored = await anyio.to_thread.run_sync(read, limiter=self._parsers)
            self._monitor.note_ignored(sorted(ignored))
            async with self._running:
                if translator.stream:
                    await self._stream(translator, _http.EventStream(send), course)
                    return
                response = await self._collect(translator, course)
            await response(http.scope, http.receive, send)

        _http.check_key(http, self._settings.api_key)
        # A request is admitted before its body is read, so the queue also bounds bodies' memory.
        if self._admitted >= self._settings.max_running + self._settings.max_queued:
            raise ApiError(429, "the queue is full; try again later", "queue_full")
        self._admitted += 1
        try:
            body = await _http.read_body(http, self._settings.max_body_bytes)
            await _http.while_connected(http.receive, answer)
        finally:
            self._admitted -= 1

    async def _collect(self, translator: Translator, course: Course) -> Response:
        headers: dict[str, str] = {}

        async def emit(event: Accepted | Delta) -> None:
            if isinstance(event, Accepted):
                headers.update(event.headers)
            else:
                translator.add(event)

        course.usage, course.status = await self._backend.generate(translator.request, emit), 200
        translator.finish(course.usage)
        return _http.json_response(translator.whole(), headers=headers)

    async def _stream(
        self, translator: Translator, events: _http.EventStream, course: Course
    ) -> None:
        """The status is sent once the request is accepted. A later failure can only be an event."""

        async def emit(event: Accepted | Delta) -> None:
            if isinstance(event, Accepted):
                await events.open(event.headers)
                await events.send(translator.start())
            else:
                await events.send(translator.add(event))

        try:
            async with task_group() as tasks:
                tasks.start_soon(events.keep_alive)
                usage = await self._backend.generate(translator.request, emit)
                tasks.cancel_scope.cancel()
            course.usage, course.status = usage, 200
            await events.send(translator.finish(usage))
        except Exception as error:
            if isinstance(error, ClientDisconnect) or not events.is_open:
                raise
            course.status = _as_api_error(error).status
            try:
                await events.send(translator.fail(_as_api_error(error)))
                await events.close()
            finally:
                if not isinstance(error, ApiError):
                    raise error  # for the host's log, even if the client has left meanwhile
        else:
            await events.close(translator.end_of_stream)

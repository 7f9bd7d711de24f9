"""The server's app on Ray Serve, with a model in each replica. It needs the extra `ray`.

One gateway runs the app, and so has the queue and the stored responses. Replicas hold only what
can be computed again, which is why losing one loses nothing.
"""

import asyncio
import dataclasses
import hashlib
import inspect
import logging
import os
import secrets
from collections import deque
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path
from typing import Any

try:
    from ray import serve
    from ray.exceptions import RayActorError
    from ray.serve.handle import DeploymentHandle
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("install moe-sdk with its extra `ray`", name=error.name) from error

import anyio
from starlette.types import ASGIApp

import moe_sdk
from moe_sdk._base import validate
from moe_sdk.integrations import _server_settings as defaults
from moe_sdk.integrations._completion import Usage
from moe_sdk.integrations._server_settings import Settings
from moe_sdk.integrations.server._app import Service
from moe_sdk.integrations.server._local import LocalBackend
from moe_sdk.integrations.server._protocol import Accepted, ApiError, ApiRequest, Delta, Emit

__all__ = ["build_app"]

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_SECONDS_TO_ANSWER = 5
_MOST_ATTEMPTS = 3
# Ray admits more requests than the app's queue holds, so that refusals have OpenAI's shape.
_SPARE_GATEWAY_REQUESTS = 1024

_logger = logging.getLogger(__name__)

_Event = Accepted | Delta | Usage | ApiError


class _Replica:
    async def __init__(self, source: str, load_options: dict[str, Any]) -> None:  # type: ignore[misc]
        self._headers = {"x-replica-id": serve.get_replica_context().replica_id.unique_id}
        self._model = await moe_sdk.load(source, **load_options)
        self._backend = LocalBackend(self._model)

    async def check_health(self) -> None:
        await self._backend.context_length()

    async def context_length(self) -> int:
        return await self._backend.context_length()

    async def __del__(self) -> None:
        if hasattr(self, "_model"):  # Ray calls this after a failed start too
            await self._model.aclose()

    async def generate(self, request: ApiRequest) -> AsyncIterator[list[_Event]]:
        """Yields the events in batches, since each item costs a round trip."""
        gathered: list[_Event] = []
        changed = asyncio.Event()

        async def emit(event: _Event) -> None:
            gathered.append(
                Accepted(headers=self._headers) if isinstance(event, Accepted) else event
            )
            changed.set()

        async def work() -> None:
            try:
                await emit(await self._backend.generate(request, emit))
            except ApiError as error:
                await emit(error)
            finally:
                changed.set()

        worker = asyncio.create_task(work())
        try:
            while gathered or not worker.done():
                await changed.wait()
                changed.clear()
                batch, gathered = gathered, []
                yield batch
            worker.result()
        finally:
            worker.cancel()


def _conversation_key(request: ApiRequest) -> str:
    """A key for all turns of a chat: each turn repeats the messages up to the user's first."""
    parts = [request.cache_key or request.user or ""]
    parts += [] if request.cache_key else [str(text[:256]) for text in request.texts[:1]]
    for message in () if request.cache_key else request.messages:
        parts.append(message["content"] or "")
        if message["role"] == "user":
            break
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()


class _Relay:
    """Passes on what a client has not had yet, through any number of attempts at one request."""

    def __init__(self, emit: Emit, choices: int) -> None:
        self._emit = emit
        self._accepted = False
        self._sent: list[list[Delta]] = [[] for _ in range(choices)]

    async def follow(self, batches: AsyncIterator[list[_Event]]) -> Usage:
        repeats = [deque(deltas) for deltas in self._sent]
        usage = Usage()
        async for batch in batches:
            for event in batch:
                if isinstance(event, ApiError):
                    raise event
                if isinstance(event, Usage):
                    usage = event
                elif isinstance(event, Accepted):
                    if not self._accepted:
                        self._accepted = True
                        await self._emit(event)
                elif not repeats[event.choice]:
                    self._sent[event.choice].append(event)
                    await self._emit(event)
                elif repeats[event.choice].popleft() != event:
                    message = "a replica was lost, and another could not continue its reply"
                    raise ApiError(503, message, "replica_lost")
        return usage


class _RemoteBackend:
    def __init__(self, replicas: DeploymentHandle[Any]) -> None:
        self._replicas = replicas
        self._context_length: int | None = None

    async def context_length(self) -> int:
        """It is asked for once, since a replica that is full would seem to be down."""
        if self._context_length is None:
            asked: Any = self._replicas.options(method_name="context_length").remote()
            try:
                with anyio.fail_after(_SECONDS_TO_ANSWER):
                    self._context_length = int(await asked)
            except (RayActorError, TimeoutError) as error:
                asked.cancel()
                raise ApiError(503, "no replica answers", "model_unavailable") from error
        return self._context_length

    async def generate(self, request: ApiRequest, emit: Emit) -> Usage:
        # With one seed, a second replica repeats a reply exactly, and so can take it over.
        if request.sampling.seed is None:
            sampling = dataclasses.replace(request.sampling, seed=secrets.randbits(63))
            request = dataclasses.replace(request, sampling=sampling)
        handle = self._replicas.options(
            method_name="generate", stream=True, session_id=_conversation_key(request)
        )
        relay = _Relay(emit, request.choices)
        for attempt in range(_MOST_ATTEMPTS):
            batches: Any = handle.remote(request)
            try:
                return await relay.follow(batches)
            except RayActorError as error:
                _logger.warning("a replica was lost during a request: %s", error)
                await anyio.sleep(attempt)  # so that the router learns of the loss
            except BaseException:
                batches.cancel()
                raise
        raise ApiError(503, "the replicas that took this request were lost", "replica_lost")


class _Gateway:
    def __init__(self, replicas: DeploymentHandle[Any], settings: Settings) -> None:
        self._service = Service(_RemoteBackend(replicas), settings)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._service.app()


def build_app(
    source: str | os.PathLike[str],
    *,
    replicas: int = 2,
    load_options: Mapping[str, Any] | None = None,
    ray_actor_options: Mapping[str, Any] | None = None,
    name: str = "local",
    api_key: str | None = None,
    max_body_size: int | str = defaults.MAX_BODY_SIZE,
    max_running: int = defaults.MAX_RUNNING,
    max_queued: int = defaults.MAX_QUEUED,
    store_size: int | str = defaults.STORE_SIZE,
    allow_origins: Iterable[str] = (),
) -> serve.Application:
    """An application for `ray.serve.run`, in which each replica loads `source` for itself.

    `load_options` are keywords of `moe_sdk.load`. A replica reserves as many CPUs as its
    `threads`; without that it uses every core, so no two share a node. `ray_actor_options` can
    reserve otherwise. The other keywords are those of `create_app`, and `max_running` and
    `max_queued` count for each replica.
    """
    if os.path.lexists(validate.path_text("source", source)):
        source = Path(source).absolute()  # a replica has another working folder
    replicas = validate.integer("replicas", replicas, 1)
    options = {"structured_output": True, **(load_options or {})}
    inspect.signature(moe_sdk.load).bind(source, **options)
    total = Settings(
        name, api_key, max_body_size, max_running, max_queued, store_size, allow_origins
    )
    total.max_running *= replicas
    total.max_queued *= replicas

    threads = options.get("threads")
    placement: dict[str, Any] = {} if threads else {"max_replicas_per_node": 1}
    models = serve.deployment(
        _Replica,
        name="Model",
        num_replicas=replicas,
        max_ongoing_requests=total.max_running // replicas,
        ray_actor_options={"num_cpus": threads or 1, **(ray_actor_options or {})},
        request_router_config={
            "request_router_class": _ROUTER,
            "request_router_kwargs": {"num_fallback_replicas": replicas - 1},
        },
        **placement,
    )
    gateway = serve.deployment(
        serve.ingress()(_Gateway),
        name="Gateway",
        max_ongoing_requests=total.max_running + total.max_queued + _SPARE_GATEWAY_REQUESTS,
        ray_actor_options={"num_cpus": 0},
    )
    app: serve.Application = gateway.bind(models.bind(os.fspath(source), options), total)
    return app

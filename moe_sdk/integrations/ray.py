"""The server's app on Ray Serve, with a model in each replica. It needs the extra `ray`.

One gateway runs the app, and so has the queue and the stored responses. Replicas hold only what
can be computed again, which is why losing one loses nothing.
"""

import asyncio
import dataclasses
import hashlib
import inspect
import os
import secrets
from collections import deque
from collections.abc import AsyncIterator, Mapping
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
from moe_sdk.integrations import _server_settings
from moe_sdk.integrations.server._app import Service
from moe_sdk.integrations.server._local import LocalBackend
from moe_sdk.integrations.server._protocol import Accepted, ApiError, Emit, Order, Piece, Usage

__all__ = ["build_app"]

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_MOST_ATTEMPTS = 3
# Beyond the app's own places, so that it is the app that refuses, in OpenAI's shape.
_SPARE_GATEWAY_REQUESTS = 1024

_News = Accepted | Piece | Usage | ApiError


class _Replica:
    async def __init__(self, source: str, load_options: dict[str, Any]) -> None:  # type: ignore[misc]
        self._headers = {"x-replica-id": serve.get_replica_context().replica_id.unique_id}
        self._closing = asyncio.Event()
        loaded: asyncio.Future[moe_sdk.Model] = asyncio.get_running_loop().create_future()

        # A Runtime is left by the task that entered it, and Ray makes a task for each call.
        async def own() -> None:
            async with moe_sdk.load(source, **load_options) as model:
                loaded.set_result(model)
                await self._closing.wait()

        self._owner = asyncio.create_task(own())
        either: list[asyncio.Future[Any]] = [self._owner, loaded]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        await self.check_health()
        self._backend = LocalBackend(loaded.result())

    async def check_health(self) -> None:
        if self._owner.done():
            self._owner.result()

    async def __del__(self) -> None:
        self._closing.set()
        await asyncio.wait([self._owner])

    async def generate(self, order: Order) -> AsyncIterator[list[_News]]:
        """Yields whatever has gathered, since each item costs a round trip."""
        gathered: list[_News] = []
        changed = asyncio.Event()

        async def emit(news: _News) -> None:
            gathered.append(Accepted(headers=self._headers) if isinstance(news, Accepted) else news)
            changed.set()

        async def work() -> None:
            try:
                await emit(await self._backend.generate(order, emit))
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


def _conversation_key(order: Order) -> str:
    """The same for every turn, since each repeats the messages up to the user's first."""
    parts = [order.cache_key or order.user or ""]
    for message in () if order.cache_key else order.messages:
        parts.append(message["content"] or "")
        if message["role"] == "user":
            break
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()


class _Relay:
    """Passes on what a client has not had yet, through any number of attempts at one order."""

    def __init__(self, emit: Emit, choices: int) -> None:
        self._emit = emit
        self._accepted = False
        self._sent: list[list[Piece]] = [[] for _ in range(choices)]

    async def follow(self, batches: AsyncIterator[list[_News]]) -> Usage:
        repeats = [deque(pieces) for pieces in self._sent]
        usage = Usage()
        async for batch in batches:
            for news in batch:
                if isinstance(news, ApiError):
                    raise news
                if isinstance(news, Usage):
                    usage = news
                elif isinstance(news, Accepted):
                    if not self._accepted:
                        self._accepted = True
                        await self._emit(news)
                elif not repeats[news.choice]:
                    self._sent[news.choice].append(news)
                    await self._emit(news)
                elif repeats[news.choice].popleft() != news:
                    message = "a replica was lost, and another could not continue its reply"
                    raise ApiError(503, message, "replica_lost")
        return usage


class _RemoteBackend:
    def __init__(self, replicas: DeploymentHandle[Any]) -> None:
        self._replicas = replicas

    async def generate(self, order: Order, emit: Emit) -> Usage:
        # With one seed, a second replica repeats a reply exactly, and so can take it over.
        if order.sampling.seed is None:
            sampling = dataclasses.replace(order.sampling, seed=secrets.randbits(63))
            order = dataclasses.replace(order, sampling=sampling)
        handle = self._replicas.options(
            method_name="generate", stream=True, session_id=_conversation_key(order)
        )
        relay = _Relay(emit, order.choices)
        for attempt in range(_MOST_ATTEMPTS):
            batches: Any = handle.remote(order)
            try:
                return await relay.follow(batches)
            except RayActorError:
                await anyio.sleep(attempt)  # for the router to hear of it
            except BaseException:
                batches.cancel()
                raise
        raise ApiError(503, "the replicas that took this request were lost", "replica_lost")


class _Gateway:
    def __init__(
        self, replicas: DeploymentHandle[Any], settings: _server_settings.Settings
    ) -> None:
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
    max_body_size: int | str = _server_settings.MAX_BODY_SIZE,
    max_running: int = _server_settings.MAX_RUNNING,
    max_queued: int = _server_settings.MAX_QUEUED,
    store_size: int | str = _server_settings.STORE_SIZE,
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
    each = _server_settings.checked(
        name=name,
        api_key=api_key,
        max_body_size=max_body_size,
        max_running=max_running,
        max_queued=max_queued,
        store_size=store_size,
    )
    total = dataclasses.replace(
        each, max_running=each.max_running * replicas, max_queued=each.max_queued * replicas
    )

    threads = options.get("threads")
    placement: dict[str, Any] = {} if threads else {"max_replicas_per_node": 1}
    models = serve.deployment(
        _Replica,
        name="Model",
        num_replicas=replicas,
        max_ongoing_requests=each.max_running,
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

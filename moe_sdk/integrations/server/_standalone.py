"""The app on uvicorn, in a process of its own."""

import asyncio
import errno
import ipaddress
import logging
import socket
from collections.abc import Awaitable, Callable, Collection
from typing import Any
from urllib.parse import urlsplit

import anyio
import uvicorn
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from moe_sdk.integrations.server._http import error_response
from moe_sdk.integrations.server._protocol import ApiError

_GRACE_SECONDS = 1
_SECONDS_BETWEEN_WARNINGS = 60

_logger = logging.getLogger(__name__)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listen(host: str, port: int) -> socket.socket:
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(address, family=family)
    # Connections inherit this option. asyncio sets it only on sockets that it made itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _is_local_origin(origin: str) -> bool:
    try:
        return is_loopback(urlsplit(origin).hostname or "")
    except ValueError:
        return False


def without_foreign_pages(app: ASGIApp, allowed: Collection[str] = ()) -> ASGIApp:
    """Guards against DNS rebinding: a page whose name resolves to this machine may send JSON, but
    its browser still sends the page's origin."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin")
        if origin is None or _is_local_origin(origin) or origin in allowed or "*" in allowed:
            await app(scope, receive, send)
        else:
            message = "pages of other hosts need this server to have --allow-origin or an API key"
            refusal = error_response(scope, ApiError(403, message, "forbidden_origin"))
            await refusal(scope, receive, send)

    return guarded


class Server(uvicorn.Server):
    """Stops promptly: `end_work` makes the requests fail, and none is waited for."""

    def __init__(self, app: ASGIApp, end_work: Callable[[], Awaitable[None]]) -> None:
        config = uvicorn.Config(
            app, interface="asgi3", lifespan="off", ws="none", log_config=None, access_log=False
        )
        super().__init__(config)
        self._end_work = end_work
        self._quiet_until = 0.0

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """asyncio reports every connection that it cannot accept, and each of its retries."""
        error = context.get("exception")
        if not (isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)):
            _logger.error("%s", context["message"], exc_info=error)
        elif loop.time() > self._quiet_until:
            self._quiet_until = loop.time() + _SECONDS_BETWEEN_WARNINGS
            _logger.warning(
                "clients have to wait: %s; raise the limit with ulimit -n", error.strerror
            )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_exception_handler(self._on_loop_error)
        await super().startup(sockets)

    async def _drop_connections(self) -> None:
        await anyio.sleep(_GRACE_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._end_work()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._drop_connections)
            await super().shutdown(sockets)
            tasks.cancel_scope.cancel()

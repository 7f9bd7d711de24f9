"""Runs work that a slow disk may hold up for any time, without holding up the process's exit.

On asyncio the interpreter waits for anyio's workers, even those that were abandoned.
"""

import contextlib
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import anyio

_Result = TypeVar("_Result")


async def in_daemon_thread(work: Callable[[], _Result]) -> _Result:
    """Cancelled, it abandons the work, which must therefore leave nothing to clean up."""
    outcome: Future[_Result] = Future()

    def run() -> None:
        with ringer:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)
            with contextlib.suppress(OSError):  # nobody listens any more
                ringer.shutdown(socket.SHUT_WR)  # which, unlike closing, a fork cannot delay

    bell, ringer = socket.socketpair()
    with bell:
        threading.Thread(target=run, name="moe_sdk files", daemon=True).start()
        await anyio.wait_readable(bell)
    return outcome.result()

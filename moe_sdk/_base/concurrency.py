"""The few primitives that anyio lacks: a reusable signal, timers, and ways to run work."""

import contextlib
import math
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio
import anyio.abc
import anyio.to_thread

from moe_sdk._base.errors import ClosedError

_Result = TypeVar("_Result")


class Signal:
    """Lets tasks wait for the next change of something that plain callbacks update."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        self._event = self._event or anyio.Event()
        await self._event.wait()


class Clock:
    """The time in seconds, and timers for code that is not a task."""

    def __init__(self) -> None:
        self.timers: dict[Callable[[], None], float] = {}
        self._changed = Signal()

    def now(self) -> float:
        return time.monotonic()

    def call_at(self, when: float, callback: Callable[[], None]) -> None:
        """A callback has one timer, and the earlier time wins."""
        if when < self.timers.get(callback, math.inf):
            self.timers[callback] = when
            self._changed.notify()

    def call_soon(self, callback: Callable[[], None]) -> None:
        self.call_at(self.now(), callback)

    def run_due(self) -> None:
        now = self.now()
        for callback in [each for each, when in self.timers.items() if when <= now]:
            del self.timers[callback]
            callback()

    async def run(self) -> None:
        """Runs until cancelled."""
        while True:
            with anyio.move_on_after(min(self.timers.values(), default=math.inf) - self.now()):
                await self._changed.wait()
            self.run_due()


@asynccontextmanager
async def task_group() -> AsyncIterator[anyio.abc.TaskGroup]:
    """Raises the first exception as itself. The others are usually the same one in other tasks."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
    except BaseExceptionGroup as group:
        if group.split((Exception, SystemExit))[1] is not None:
            raise
        first = group.exceptions[0]
        raise first from first.__cause__


async def off_loop(work: Callable[[Callable[[], None]], _Result]) -> _Result:
    """Runs `work` on a thread. It gets a function that raises once this call has been cancelled."""
    over = threading.Event()

    def check() -> None:
        if over.is_set():
            raise ClosedError("the call was cancelled")

    try:
        return await anyio.to_thread.run_sync(work, check, abandon_on_cancel=True)
    finally:
        over.set()


async def in_daemon_thread(work: Callable[[], _Result]) -> _Result:
    """Runs work that a slow disk may hold up for any time, without holding up the process's exit.

    On asyncio the interpreter would wait for anyio's workers, even abandoned ones. Cancelled, this
    abandons the work, which must therefore leave nothing to clean up.
    """
    outcome: Future[_Result] = Future()

    def run() -> None:
        with writer:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)
            with contextlib.suppress(OSError):  # the caller was cancelled, and closed its end
                writer.shutdown(socket.SHUT_WR)  # unlike closing, a fork cannot delay this

    reader, writer = socket.socketpair()
    with reader:
        threading.Thread(target=run, name="moe_sdk files", daemon=True).start()
        await anyio.wait_readable(reader)
    return outcome.result()

"""Runs a call on an asyncio or trio event loop, for a caller on any thread or loop.

A caller that is cancelled or interrupted returns at once, and its call is cancelled too.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import anyio

from moe_sdk import ClosedError

T = TypeVar("T")
_Task = Callable[[], Coroutine[Any, Any, None]]

# asyncio drops the calls that are queued when a loop closes, so those who wait have to look.
_LOOK_SECONDS = 0.5
_ENDED = "the model is closed, and its event loop has ended"


class Loop:
    """An asyncio loop or a trio token, and the thread that runs it."""

    def __init__(self, handle: Any, thread: threading.Thread) -> None:
        self._handle = handle
        self._is_asyncio = isinstance(handle, asyncio.AbstractEventLoop)
        self._process = os.getpid()
        self._thread = thread
        self._tasks: set[asyncio.Task[None]] = set()

    def post(self, callback: Callable[[], object]) -> bool:
        """Has the loop call back, unless it has ended. Safe in a finalizer."""
        if self._process != os.getpid():
            return False
        try:
            if self._is_asyncio:
                self._handle.call_soon_threadsafe(callback, context=contextvars.Context())
            else:
                self._handle.run_sync_soon(callback)
        except RuntimeError:
            return False
        return True

    def call(self, function: Callable[[], Awaitable[T]]) -> T:
        """Blocks this thread until the loop has run `function`."""
        with self._started(function) as future:
            while not concurrent.futures.wait([future], _LOOK_SECONDS).done:
                self._look(future)
            return future.result()

    async def acall(self, function: Callable[[], Awaitable[T]]) -> T:
        here = running_loop()
        if here is None:
            raise RuntimeError("async calls need asyncio or trio")
        if here._handle is self._handle:
            return await function()
        with self._started(function) as future:
            done = anyio.Event()
            future.add_done_callback(lambda _: here.post(done.set))
            while not future.done():
                with anyio.move_on_after(_LOOK_SECONDS):
                    await done.wait()
                self._look(future)
            return future.result()

    def _look(self, future: Future[T]) -> None:
        if self._has_ended() and not future.done():
            raise ClosedError(_ENDED)

    def _has_ended(self) -> bool:
        return not self.post(lambda: None)

    @contextlib.contextmanager
    def _started(self, function: Callable[[], Awaitable[T]]) -> Iterator[Future[T]]:
        if self._process != os.getpid():
            raise ClosedError("a loaded model does not survive fork(); make one in this process")
        if self._thread is threading.current_thread() and not self._has_ended():
            raise RuntimeError(
                "a synchronous call here would block the event loop that the model runs on: use "
                "the async form, call from another thread, or give a source instead of a Model"
            )
        future: Future[T] = Future()
        scope: anyio.CancelScope | None = None
        abandoned = False

        async def run() -> None:
            nonlocal scope
            try:
                with anyio.CancelScope() as scope:
                    if not abandoned:
                        future.set_result(await function())
            except Exception as error:
                future.set_exception(error)
            finally:
                if not future.done():
                    future.set_exception(ClosedError(_ENDED))

        def start() -> None:
            try:
                self._spawn(run)
            except RuntimeError:  # trio takes no tasks while it shuts down
                future.set_exception(ClosedError(_ENDED))

        def cancel() -> None:
            nonlocal abandoned
            abandoned = True
            if scope is not None:
                scope.cancel()

        try:
            if not self.post(start):
                raise ClosedError(_ENDED)
            yield future
        finally:
            if not future.done():
                self.post(cancel)

    def _spawn(self, run: _Task) -> None:
        if self._is_asyncio:
            task = self._handle.create_task(run())
            self._tasks.add(task)  # the loop holds its tasks only weakly
            task.add_done_callback(self._tasks.discard)
        else:
            sys.modules["trio"].lowlevel.spawn_system_task(run)


def running_loop() -> Loop | None:
    with contextlib.suppress(RuntimeError):
        return Loop(asyncio.get_running_loop(), threading.current_thread())
    if trio := sys.modules.get("trio"):
        with contextlib.suppress(RuntimeError):
            return Loop(trio.lowlevel.current_trio_token(), threading.current_thread())
    return None

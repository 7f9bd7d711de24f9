"""Event loops as other threads see them, and the background loop that plain code's models share.

A caller that is cancelled or interrupted returns at once, and its call is cancelled too. One whose
loop has ended gets ClosedError, and never hangs.

`anyio.from_thread` does not fit: a portal cannot be opened by a plain constructor or called from a
finalizer, and a call by token outlives Ctrl-C and hangs if the loop closes while it is queued.
"""

import asyncio
import atexit
import contextlib
import contextvars
import logging
import os
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import anyio

from moe_sdk._base.errors import ClosedError, MoeError

T = TypeVar("T")

# asyncio drops its queued callbacks when a loop closes, so a waiting caller has to poll for that.
_POLL_SECONDS = 0.5
# The engine stops at its next layer or read. This bounds the wait for a disk that hangs.
_EXIT_SECONDS = 2
_ENDED = "the model is closed, and its event loop has ended"

_logger = logging.getLogger(__name__)


# asyncio holds its tasks only weakly.
_tasks: set[asyncio.Task[None]] = set()


def _forget(task: asyncio.Task[None]) -> None:
    """Ctrl-C has come out of the loop already, and asyncio would log it as never retrieved."""
    _tasks.discard(task)
    if not task.cancelled() and isinstance(error := task.exception(), Exception):
        _logger.error("a task has failed", exc_info=error)


class WrongLoopError(MoeError, RuntimeError):
    """An async model was called from another event loop than its own."""


class _EndedError(ClosedError):
    """The loop cannot take the call."""


def _running_handle() -> object:
    if (loop := asyncio._get_running_loop()) is not None:
        return loop
    if trio := sys.modules.get("trio"):
        with contextlib.suppress(RuntimeError):
            return trio.lowlevel.current_trio_token()
    return None


class Loop:
    """An asyncio loop or a trio token, and the thread that runs it."""

    def __init__(self, handle: Any, thread: threading.Thread) -> None:
        self._handle = handle
        self._is_asyncio = isinstance(handle, asyncio.AbstractEventLoop)
        self.process = os.getpid()
        self.thread = thread

    @property
    def is_current(self) -> bool:
        return _running_handle() is self._handle

    def refuse_others(self) -> None:
        """A thread without a loop is let through, since it can only record and read."""
        if (handle := _running_handle()) is not self._handle and handle is not None:
            raise WrongLoopError(
                "this model belongs to another event loop; use it there, as through "
                "asyncio.run_coroutine_threadsafe, or load it with moe_sdk.sync, which any "
                "thread may call"
            )

    def spawn(self, function: Callable[[], Coroutine[Any, Any, None]], name: str) -> None:
        """On the loop: starts a task that is within no cancel scope. Raises RuntimeError if the
        loop takes no more."""
        if self._is_asyncio:
            _tasks.add(task := self._handle.create_task(function(), name=name))
            task.add_done_callback(_forget)
        else:
            sys.modules["trio"].lowlevel.spawn_system_task(function, name=name)

    def run_or_post(self, callback: Callable[[], object]) -> None:
        is_here = self.thread is threading.current_thread() and _running_handle() is None
        if self.is_current or is_here or not self.post(callback):
            callback()

    def post(self, callback: Callable[[], object]) -> bool:
        """Queues a callback, or returns False if the loop has ended. Safe in a finalizer."""
        if self.process != os.getpid():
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
            done = threading.Lock()
            done.acquire()
            future.add_done_callback(lambda _: done.release())
            while not done.acquire(timeout=_POLL_SECONDS):
                self._check_alive(future)
            return future.result()

    def run(self, function: Callable[[], T]) -> T:
        """Like `call`, for plain work that must still be done here once the loop has ended."""

        async def on_loop() -> T:
            return function()

        if not self.is_current:
            with contextlib.suppress(_EndedError):
                return self.call(on_loop)
        return function()

    async def acall(self, function: Callable[[], Awaitable[T]]) -> T:
        if (here := running_loop()) is None:
            raise RuntimeError("async calls need asyncio or trio")
        if self.is_current:
            return await function()
        with self._started(function) as future:
            done = anyio.Event()
            future.add_done_callback(lambda _: here.post(done.set))
            while not future.done():
                with anyio.move_on_after(_POLL_SECONDS):
                    await done.wait()
                self._check_alive(future)
            return future.result()

    def _check_alive(self, future: Future[T]) -> None:
        if self._has_ended() and not future.done():
            raise _EndedError(_ENDED)

    def _has_ended(self) -> bool:
        return not self.post(lambda: None)

    @contextlib.contextmanager
    def _started(self, function: Callable[[], Awaitable[T]]) -> Iterator[Future[T]]:
        """Runs `function` as a task of the loop, which is cancelled if the body leaves first."""
        if self.process != os.getpid():
            raise _EndedError("a loaded model does not survive fork(); make one in this process")
        if self.thread is threading.current_thread() and not self._has_ended():
            raise RuntimeError(
                "a synchronous call here would block the event loop that the model runs on: use "
                "the async form, or call from another thread"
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
                if abandoned:
                    _logger.info("a call raised %s after its caller left", type(error).__name__)
                future.set_exception(error)
            finally:
                if not future.done():
                    future.set_exception(_EndedError(_ENDED))

        def start() -> None:
            try:
                self.spawn(run, "moe_sdk call")
            except RuntimeError:  # trio takes no tasks while it shuts down
                future.set_exception(_EndedError(_ENDED))

        def cancel() -> None:
            nonlocal abandoned
            abandoned = True
            if scope is not None:
                scope.cancel()

        try:
            if not self.post(start):
                raise _EndedError(_ENDED)
            yield future
        finally:
            if not future.done():
                self.post(cancel)


def running_loop() -> Loop | None:
    handle = _running_handle()
    return None if handle is None else Loop(handle, threading.current_thread())


class Background:
    """A loop on a thread of its own, which ends when its last user has left."""

    _shared: "weakref.ref[Background] | None" = None
    _sharing = threading.RLock()  # a finalizer may take it again

    def __init__(self) -> None:
        # The loop is made here, so that calls can queue before the thread runs. The factory keeps
        # it from becoming this thread's loop.
        runner, self._stop = asyncio.Runner(loop_factory=asyncio.new_event_loop), asyncio.Event()
        # A daemon, or the interpreter would wait for it before running the exit handlers.
        thread = threading.Thread(None, self._run, "moe_sdk runtime", [runner], daemon=True)
        self.loop = Loop(runner.get_loop(), thread)
        self._users = 0
        _running.add(self)
        thread.start()

    def _run(self, runner: asyncio.Runner) -> None:
        with runner:  # which cancels the tasks of models that are still open
            runner.run(self._stop.wait())

    @classmethod
    def enter(cls) -> "Background":
        with cls._sharing:
            shared = None if cls._shared is None else cls._shared()
            if shared is None or not shared._users or shared.loop.process != os.getpid():
                cls._shared = weakref.ref(shared := cls())
            shared._users += 1
            return shared

    def leave(self) -> bool:
        """Returns at once, with whether the loop now ends."""
        with self._sharing:
            self._users -= 1
            return not self._users and self.loop.post(self._stop.set)

    def join(self, seconds: float | None = None) -> None:
        if (thread := self.loop.thread) is not threading.current_thread():
            thread.join(seconds)
            if thread.is_alive():
                _logger.warning("a model was still at work %s s after it was closed", seconds)


_running: weakref.WeakSet[Background] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """The engine must not be at work while the interpreter takes itself apart."""
    for background in list(_running):
        if background.loop.post(background._stop.set):
            background.join(_EXIT_SECONDS)

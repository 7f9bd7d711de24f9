"""Where a framework's model runs: on the application's event loop, or on a background thread.

Callers may be on any thread or loop. One that is cancelled or interrupted returns at once, and its
call is cancelled too. One whose model's loop has ended gets ClosedError, and never hangs.

`anyio.from_thread` does not fit: a portal cannot be opened by a plain constructor or called from a
finalizer, and a call by token outlives Ctrl-C and hangs if the loop closes while it is queued.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import contextvars
import functools
import inspect
import logging
import os
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Self, TypeAlias, TypeVar

import anyio
import anyio.to_thread

import moe_sdk
from moe_sdk import ClosedError

T = TypeVar("T")
ModelOrSource: TypeAlias = moe_sdk.Model | str | os.PathLike[str]

LOAD_KEYWORDS = frozenset(inspect.signature(moe_sdk.load).parameters) - {"source"}
_RUNTIME_KEYWORDS = frozenset(inspect.signature(moe_sdk.Runtime).parameters)

# asyncio drops its queued callbacks when a loop closes, so a waiting caller has to poll for that.
_POLL_SECONDS = 0.5
# The engine stops at its next layer or read. This bounds the wait for a disk that hangs.
_EXIT_SECONDS = 2
_CLOSED = "the model was closed; make a new one"
_ENDED = "the model is closed, and its event loop has ended"

_logger = logging.getLogger(__name__)


class Loop:
    """An asyncio loop or a trio token, and the thread that runs it."""

    def __init__(self, handle: Any, thread: threading.Thread) -> None:
        self._handle = handle
        self._is_asyncio = isinstance(handle, asyncio.AbstractEventLoop)
        self._tasks: set[asyncio.Task[None]] = set()  # asyncio holds its tasks only weakly
        self.process = os.getpid()
        self.thread = thread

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
            while not concurrent.futures.wait([future], _POLL_SECONDS).done:
                self._check_alive(future)
            return future.result()

    async def acall(self, function: Callable[[], Awaitable[T]]) -> T:
        if (here := _running_loop()) is None:
            raise RuntimeError("async calls need asyncio or trio")
        if here._handle is self._handle:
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
            raise ClosedError(_ENDED)

    def _has_ended(self) -> bool:
        return not self.post(lambda: None)

    @contextlib.contextmanager
    def _started(self, function: Callable[[], Awaitable[T]]) -> Iterator[Future[T]]:
        """Runs `function` as a task of the loop, which is cancelled if the body leaves first."""
        if self.process != os.getpid():
            raise ClosedError("a loaded model does not survive fork(); make one in this process")
        if self.thread is threading.current_thread() and not self._has_ended():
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
                if abandoned:
                    _logger.info("a call raised %s after its caller left", type(error).__name__)
                future.set_exception(error)
            finally:
                if not future.done():
                    future.set_exception(ClosedError(_ENDED))

        def start() -> None:
            if self._is_asyncio:
                self._tasks.add(task := self._handle.create_task(run()))
                task.add_done_callback(self._tasks.discard)
                return
            try:
                sys.modules["trio"].lowlevel.spawn_system_task(run)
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


def _running_loop() -> Loop | None:
    with contextlib.suppress(RuntimeError):
        return Loop(asyncio.get_running_loop(), threading.current_thread())
    if trio := sys.modules.get("trio"):
        with contextlib.suppress(RuntimeError):
            return Loop(trio.lowlevel.current_trio_token(), threading.current_thread())
    return None


class _Background:
    """A model that loads at its first use, on a thread that starts when `loop` is first called."""

    def __init__(self, source: str, options: Mapping[str, Any]) -> None:
        rest = dict(options)
        self._runtime = moe_sdk.Runtime(**{k: rest.pop(k) for k in _RUNTIME_KEYWORDS & set(rest)})
        self._load = functools.partial(self._runtime.load, source, **rest)
        self.loaded: moe_sdk.Model | None = None
        self._starting = threading.Lock()
        self._loop: Loop | None = None
        self._failure: Exception | None = None
        self._stopped = False
        self._opened = asyncio.Event()
        self._stop = asyncio.Event()
        self._loading = asyncio.Lock()
        self._load_scope: anyio.CancelScope | None = None

    @property
    def is_usable(self) -> bool:
        return not self._stopped and (self._loop is None or self._loop.process == os.getpid())

    def loop(self) -> Loop:
        with self._starting:
            if self._stopped:
                raise ClosedError(_CLOSED)
            if self._loop is None:
                # The loop is made here, so that calls can queue before the thread runs. The
                # factory keeps it from becoming this thread's loop.
                runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
                # A daemon, or the interpreter would wait for it before running the exit handlers.
                thread = threading.Thread(None, self._run, "moe_sdk runtime", [runner], daemon=True)
                loop = Loop(runner.get_loop(), thread)
                _running.add(self)
                thread.start()
                self._loop = loop
            return self._loop

    def _run(self, runner: asyncio.Runner) -> None:
        with runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self._runtime)
            except Exception as error:
                self._failure = error  # `model` raises it for each caller
            self._opened.set()
            await self._stop.wait()
            if self._load_scope is not None:
                self._load_scope.cancel()
            async with self._loading:
                self.loaded = None

    async def model(self) -> moe_sdk.Model:
        """Runs on `loop()`. A load that fails or is cancelled is tried again by the next caller."""
        await self._opened.wait()
        if self._failure is not None:
            raise self._failure
        async with self._loading:
            if self.loaded is None and not self._stopped:
                with anyio.CancelScope() as self._load_scope:
                    self.loaded = await self._load()
        if self.loaded is None or self._stopped:
            raise ClosedError(_CLOSED)
        return self.loaded

    def stop(self) -> None:
        """Returns at once, and takes no lock, since a finalizer calls it."""
        self._stopped = True
        if self._loop is not None:
            self._loop.post(self._stop.set)

    def close(self, seconds: float | None = None) -> None:
        """Stops, and blocks until the model is freed."""
        with self._starting:
            self.stop()
        if self._loop is not None and (thread := self._loop.thread) != threading.current_thread():
            thread.join(seconds)
            if thread.is_alive():
                _logger.warning("a model was still at work %s s after it was closed", seconds)


class _Shared:
    """The background of all hosts with one source and keywords. It stops when they are gone.

    Applications make a framework's model for each set of sampling settings, as if that were free.
    """

    def __init__(self, source: str, options: Mapping[str, Any]) -> None:
        self.key = (source, dict(options))
        self.background = _Background(source, options)
        self.hosts: weakref.WeakSet[Host] = weakref.WeakSet()
        weakref.finalize(self, self.background.stop)


_running: weakref.WeakSet[_Background] = weakref.WeakSet()
_shared: weakref.WeakSet[_Shared] = weakref.WeakSet()
_sharing = threading.Lock()


@atexit.register
def _stop_all() -> None:
    """The engine must not be at work while the interpreter takes itself apart."""
    for background in list(_running):
        background.close(_EXIT_SECONDS)


class Host:
    """One framework object's use of a model: the application's own, or one loaded from a source."""

    def __init__(self, model: ModelOrSource, options: Mapping[str, Any]) -> None:
        if unknown := sorted(options.keys() - LOAD_KEYWORDS):
            raise TypeError(f"unknown keywords {unknown}; `load` takes {sorted(LOAD_KEYWORDS)}")
        self._closed = False
        self._shared: _Shared | None = None
        if isinstance(model, moe_sdk.Model):
            if options:
                raise ValueError(f"{sorted(options)} cannot go with a Model, which is loaded")
            if (loop := _running_loop()) is None:
                raise RuntimeError(
                    "with a loaded Model, make this object on the event loop that loaded it; "
                    "anywhere else, give the model's source instead"
                )
            self.name, self._model, self._loop = model.plan.family, model, loop
        elif isinstance(model, str | os.PathLike):
            self.name = os.fspath(model)
            if not self.name:
                raise ValueError("the model's source must not be empty")
            with _sharing:
                usable = (each for each in _shared if each.background.is_usable)
                found = next((each for each in usable if each.key == (self.name, options)), None)
                self._shared = found or _Shared(self.name, options)
                self._shared.hosts.add(self)
                _shared.add(self._shared)
        else:
            kind = type(model).__name__
            raise TypeError(f"model must be a Model, a string or a path, not {kind}")

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def loaded(self) -> moe_sdk.Model | None:
        return self._shared.background.loaded if self._shared else self._model

    def loop(self) -> Loop:
        if self._closed:
            raise ClosedError(_CLOSED)
        return self._shared.background.loop() if self._shared else self._loop

    async def model(self) -> moe_sdk.Model:
        """Runs on `loop()`."""
        return await self._shared.background.model() if self._shared else self._model

    def _leave(self) -> _Background | None:
        """Stops the background and returns it, if this was its last host."""
        self._closed = True
        if self._shared is None:
            return None
        with _sharing:
            self._shared.hosts.discard(self)
            if self._shared.hosts:
                return None
            self._shared.background.stop()
            return self._shared.background

    def close(self) -> None:
        if background := self._leave():
            background.close()

    async def aclose(self) -> None:
        if background := self._leave():
            await anyio.to_thread.run_sync(background.close, abandon_on_cancel=True)

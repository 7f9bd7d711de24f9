"""Where an integration's model runs: on the application's event loop, or in the background."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import contextvars
import inspect
import os
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Self, TypeAlias, TypeVar

import anyio
import anyio.to_thread

import moe_sdk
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


LOAD_KEYWORDS = frozenset(inspect.signature(moe_sdk.load).parameters) - {"source"}
_RUNTIME_KEYWORDS = frozenset(inspect.signature(moe_sdk.Runtime).parameters)

# The engine stops at its next layer or read. This bounds the wait for a disk that hangs.
_EXIT_SECONDS = 2
CLOSED = "the model was closed; make a new one"


class Background:
    """Starts nothing until `loop` is called. `model` belongs to that loop, the rest to anyone."""

    def __init__(self, source: str, options: Mapping[str, Any]) -> None:
        self._source = source
        self._load_options = {k: v for k, v in options.items() if k not in _RUNTIME_KEYWORDS}
        self._runtime = moe_sdk.Runtime(
            **{k: v for k, v in options.items() if k in _RUNTIME_KEYWORDS}
        )
        self.loaded: moe_sdk.Model | None = None
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        self._process: int | None = None
        self._loop: Loop | None = None
        self._failure: Exception | None = None
        self._stopped = False
        self._opened = asyncio.Event()
        self._stop = asyncio.Event()
        self._loading = asyncio.Lock()
        self._load_scope: anyio.CancelScope | None = None

    @property
    def is_usable(self) -> bool:
        return not self._stopped and self._process in (None, os.getpid())

    def loop(self) -> Loop:
        with self._starting:
            if self._stopped:
                raise moe_sdk.ClosedError(CLOSED)
            if self._loop is None:
                self._loop = self._start()
            return self._loop

    def _start(self) -> Loop:
        # Made here, so that calls can queue before the thread runs. The factory keeps it from
        # becoming this thread's loop.
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        handle = runner.get_loop()

        def run() -> None:
            with runner:
                runner.run(self._serve())

        # A daemon, or the interpreter would wait for it before it came to the exit handlers.
        self._thread = threading.Thread(target=run, name="moe_sdk runtime", daemon=True)
        self._process = os.getpid()
        _started.add(self)
        self._thread.start()
        return Loop(handle, self._thread)

    async def _serve(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self._runtime)
            except Exception as error:
                self._failure = error
            self._opened.set()
            await self._stop.wait()
            if self._load_scope is not None:
                self._load_scope.cancel()
            async with self._loading:
                self.loaded = None

    async def model(self) -> moe_sdk.Model:
        """A load that fails or is cancelled is tried again by the next caller."""
        await self._opened.wait()
        if self._failure is not None:
            raise self._failure
        async with self._loading:
            if self.loaded is None and not self._stopped:
                with anyio.CancelScope() as self._load_scope:
                    self.loaded = await self._runtime.load(self._source, **self._load_options)
        if self.loaded is None or self._stopped:
            raise moe_sdk.ClosedError(CLOSED)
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
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(seconds)


_started: weakref.WeakSet[Background] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """The engine must not be at work while the interpreter takes itself apart."""
    for background in list(_started):
        background.close(_EXIT_SECONDS)


ModelOrSource: TypeAlias = moe_sdk.Model | str | os.PathLike[str]


class _Borrowed:
    """The application's own model."""

    def __init__(self, model: moe_sdk.Model) -> None:
        loop = running_loop()
        if loop is None:
            raise RuntimeError(
                "with a loaded Model, make this object on the event loop that loaded it; "
                "anywhere else, give the model's source instead"
            )
        self.model = model
        self.loop = loop


class _Shared:
    """The Background of all hosts with one source and keywords, which stops when they are gone.

    Applications make a framework's model for each set of sampling settings, as if it were free.
    """

    def __init__(self, source: str, options: Mapping[str, Any]) -> None:
        self.key = (source, dict(options))
        self.background = Background(source, options)
        self.hosts: weakref.WeakSet[Host] = weakref.WeakSet()
        weakref.finalize(self, self.background.stop)


_shared: weakref.WeakSet[_Shared] = weakref.WeakSet()
_sharing = threading.Lock()


class Host:
    def __init__(self, model: ModelOrSource, options: Mapping[str, Any]) -> None:
        if unknown := sorted(options.keys() - LOAD_KEYWORDS):
            raise TypeError(f"unknown keywords {unknown}; `load` takes {sorted(LOAD_KEYWORDS)}")
        self._closed = False
        self._place: _Shared | _Borrowed
        if isinstance(model, moe_sdk.Model):
            if options:
                raise ValueError(f"{sorted(options)} cannot go with a Model, which is loaded")
            self.name = model.plan.family
            self._place = _Borrowed(model)
        elif isinstance(model, str | os.PathLike):
            self.name = os.fspath(model)
            if not self.name:
                raise ValueError("the model's source must not be empty")
            self._place = self._share(options)
        else:
            raise TypeError(
                f"model must be a Model, a string or a path, not {type(model).__name__}"
            )

    def _share(self, options: Mapping[str, Any]) -> _Shared:
        with _sharing:
            usable = (each for each in _shared if each.background.is_usable)
            shared = next((each for each in usable if each.key == (self.name, options)), None)
            shared = shared or _Shared(self.name, options)
            shared.hosts.add(self)
            _shared.add(shared)
            return shared

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def loaded(self) -> moe_sdk.Model | None:
        place = self._place
        return place.model if isinstance(place, _Borrowed) else place.background.loaded

    def loop(self) -> Loop:
        if self._closed:
            raise moe_sdk.ClosedError(CLOSED)
        place = self._place
        return place.loop if isinstance(place, _Borrowed) else place.background.loop()

    async def model(self) -> moe_sdk.Model:
        """To be called on `loop()`."""
        place = self._place
        return place.model if isinstance(place, _Borrowed) else await place.background.model()

    def _leave(self) -> Background | None:
        """The Background that this stopped, if nobody else needs it."""
        self._closed = True
        if isinstance(self._place, _Borrowed):
            return None
        with _sharing:
            self._place.hosts.discard(self)
            if self._place.hosts:
                return None
            self._place.background.stop()
            return self._place.background

    def close(self) -> None:
        if background := self._leave():
            background.close()

    async def aclose(self) -> None:
        if background := self._leave():
            await anyio.to_thread.run_sync(background.close, abandon_on_cancel=True)

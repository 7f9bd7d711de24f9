"""A model that loads at its first use, in a Runtime on a thread of its own."""

import asyncio
import atexit
import contextlib
import inspect
import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import anyio

import moe_sdk
from moe_sdk.integrations._loops import Loop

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

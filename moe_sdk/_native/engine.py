"""One native engine, and the task that carries its events to the event loop."""

import contextlib
import itertools
import os
import socket
from collections.abc import Callable
from typing import Any, TypeAlias

import anyio

from moe_sdk._base.errors import BackendError, ClosedError
from moe_sdk._native.binding import call, create, ffi, lib

Listener: TypeAlias = Callable[[Any], None]
"""Gets each `moe_event` of a ticket, valid only during the call; or None if the engine closes."""


def instruction_sets() -> list[str]:
    """Those that this build and this CPU share, fastest first."""
    names = itertools.takewhile(bool, map(lib.moe_isa_name, itertools.count()))
    return [ffi.string(name).decode() for name in names]


class Core:
    def __init__(self, *, threads: int, memory_bytes: int, isa: str | None) -> None:
        usable = instruction_sets()
        if isa is not None and isa not in usable:
            raise BackendError(f"isa={isa!r} cannot run on this CPU; choose from {usable}")
        self.isa = isa or usable[0]
        self.threads = threads
        self.memory_bytes = memory_bytes
        self._process = os.getpid()
        self._listeners: dict[int, Listener] = {}
        self._afterwards: dict[Callable[[], None], None] = {}
        self._tickets = itertools.count()
        self._closed = False
        with contextlib.ExitStack() as undo:
            self._bell, self._ringer = map(undo.enter_context, socket.socketpair())
            self._bell.setblocking(False)
            options = {
                "threads": threads,
                "isa": ffi.new("char[]", self.isa.encode()),
                "memory_bytes": memory_bytes,
                "wake_socket": self._ringer.fileno(),
            }
            self._handle = create(
                "engine", lib.moe_engine_create, ffi.new("moe_engine_options *", options)
            )
            undo.pop_all()

    @property
    def is_open(self) -> bool:
        return not self._closed and self._process == os.getpid()

    def check_open(self) -> None:
        if self._closed:
            raise ClosedError("the Runtime is closed; use it inside its `async with`")
        if self._process != os.getpid():
            raise ClosedError("a Runtime does not survive fork(); open a new one in this process")

    @property
    def handle(self) -> Any:
        self.check_open()
        return self._handle

    def free_bytes(self) -> int:
        """Of the budget, with what caches have only borrowed."""
        return lib.moe_engine_free_bytes(self.handle)

    def start(self, begin: Callable[[int], object], listener: Listener) -> None:
        """Calls `begin` with a new ticket, whose events go to `listener`."""
        ticket = next(self._tickets)
        # First, since Ctrl-C may come between any two lines and the events will come all the same.
        self._listeners[ticket] = listener
        try:
            begin(ticket)
        except Exception:
            del self._listeners[ticket]
            raise

    def after_events(self, callback: Callable[[], None]) -> None:
        """For a listener: calls back once, when all the events that are waiting have been heard."""
        self._afterwards[callback] = None

    async def flush(self) -> None:
        """Waits until everything released so far has been freed."""
        if self._closed:
            return
        done = anyio.Event()
        self.start(
            lambda ticket: call(lib.moe_engine_flush, self.handle, ticket), lambda _: done.set()
        )
        await done.wait()

    async def deliver_events(self) -> None:
        """Runs until cancelled, and closes the engine then."""
        event = ffi.new("moe_event *")
        try:
            while True:
                await anyio.wait_readable(self._bell)
                with contextlib.suppress(BlockingIOError):
                    self._bell.recv(4096)
                while lib.moe_engine_poll(self._handle, event):
                    last = event.kind == lib.MOE_EVENT_DONE
                    listeners = self._listeners
                    (listeners.pop(event.ticket) if last else listeners[event.ticket])(event)
                while self._afterwards:
                    self._afterwards.popitem()[0]()
        finally:
            self.close()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        # First, because a step may be writing to arrays that only its listener keeps alive.
        ffi.release(self._handle)
        self._bell.close()
        self._ringer.close()
        while self._listeners:
            self._listeners.popitem()[1](None)

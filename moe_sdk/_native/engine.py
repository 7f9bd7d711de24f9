"""One native engine, and the task that carries its events to the event loop."""

import contextlib
import itertools
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio

from moe_sdk._base import hardware
from moe_sdk._base.concurrency import Signal
from moe_sdk._base.errors import BackendError, ClosedError
from moe_sdk._base.loops import Loop
from moe_sdk._native.binding import call, create, error_from, ffi, lib
from moe_sdk._native.protocol import (
    Checkpoints,
    Done,
    Drafted,
    Draw,
    Evaluated,
    Event,
    EventHandler,
    Failed,
    Left,
    Progressed,
)

if TYPE_CHECKING:
    from _moe_sdk_native import _Event


def instruction_sets() -> list[str]:
    """The instruction sets that both this build and this CPU have, fastest first."""
    names = itertools.takewhile(bool, map(lib.moe_isa_name, itertools.count()))
    return [ffi.string(name).decode() for name in names]


def default_threads() -> int:
    """One for each usable core, and only the performance cores if there are two kinds."""
    fast, usable = ffi.new("int32_t *"), hardware.usable_cores()
    call(lib.moe_count_performance_cores, fast)
    return min(usable, int(fast[0]) or usable)


def draw_of(raw: "_Event") -> Draw:
    top = tuple((choice.token, choice.logprob) for choice in raw.top[0 : raw.top_count])
    return Draw(raw.chosen.token, raw.chosen.logprob, top)


def _typed(raw: "_Event") -> Event:
    match raw.kind:
        case lib.MOE_EVENT_DONE:
            return Done()
        case lib.MOE_EVENT_PROGRESS:
            return Progressed(raw.count)
        case lib.MOE_EVENT_DRAFTED:
            return Drafted(raw.entry, draw_of(raw))
        case lib.MOE_EVENT_FAILED:
            return Failed(None if raw.entry < 0 else raw.entry, error_from(raw.status, raw.message))
    checkpoints = Checkpoints(raw.checkpoints.all_from, tuple(raw.checkpoints.others))
    if raw.kind == lib.MOE_EVENT_LEFT:
        return Left(raw.entry, raw.count, checkpoints, raw.paged_length)
    draw = None if raw.chosen.token < 0 else draw_of(raw)
    return Evaluated(raw.entry, raw.count, checkpoints, raw.paged_length, draw, raw.seconds)


@dataclass(eq=False, slots=True)
class Ticket:
    """Collects the events of one call, for a task that waits for it."""

    kept: object = None
    """Stays alive until the call ends, since the core may write to it even after a cancel."""
    reports: list[Event] = field(default_factory=list)
    done: bool = False
    error: Exception | None = None
    changed: Signal = field(default_factory=Signal)

    def on_event(self, event: Event) -> None:
        match event:
            case Failed():
                self.error = event.error
            case Done():
                self.done = True
            case _:
                self.reports.append(event)
        self.changed.notify()

    @property
    def progress(self) -> int:
        return max((each.count for each in self.reports if isinstance(each, Progressed)), default=0)

    async def wait(self) -> None:
        """Raises what the call failed with."""
        while not self.done:
            await self.changed.wait()
        if self.error is not None:
            raise self.error


class Engine:
    def __init__(self, *, loop: Loop, threads: int, memory_bytes: int, isa: str | None) -> None:
        usable = instruction_sets()
        if isa is not None and isa not in usable:
            raise BackendError(f"isa={isa!r} cannot run on this CPU; choose from {usable}")
        self.isa = isa or usable[0]
        self.threads = threads
        self.memory_bytes = memory_bytes
        self.loop = loop
        self._handlers: dict[int, EventHandler] = {}
        self._after_events: dict[Callable[[], None], None] = {}
        self._tickets = itertools.count()
        self._closed = False
        with contextlib.ExitStack() as undo:
            self._wakeup_reader, self._wakeup_writer = map(undo.enter_context, socket.socketpair())
            self._wakeup_reader.setblocking(False)
            options = {
                "threads": threads,
                "isa": ffi.new("char[]", self.isa.encode()),
                "memory_bytes": memory_bytes,
                "wake_socket": self._wakeup_writer.fileno(),
            }
            self._handle = create(
                "engine", lib.moe_engine_create, ffi.new("moe_engine_options *", options)
            )
            undo.pop_all()

    @property
    def is_inherited(self) -> bool:
        """This process is a fork, which has the core's locks but none of its threads."""
        return self.loop.process != os.getpid()

    @property
    def is_open(self) -> bool:
        return not (self._closed or self.is_inherited)

    def check_open(self) -> None:
        if self._closed:
            raise ClosedError("the Runtime is closed; use it inside its `async with`")
        if self.is_inherited:
            raise ClosedError("a Runtime does not survive fork(); open a new one in this process")
        self.loop.refuse_others()

    @property
    def handle(self) -> Any:
        self.check_open()
        return self._handle

    def free_bytes(self) -> int:
        return lib.moe_engine_free_bytes(self.handle)

    def start(
        self, on_event: EventHandler, function: Any, *arguments: Any, makes: str | None = None
    ) -> Any:
        """Calls a function of the core that takes a ticket. Returns the handle that it `makes`."""
        self.check_open()
        ticket = next(self._tickets)
        # First, since Ctrl-C may come between any two lines and the events will come all the same.
        self._handlers[ticket] = on_event
        try:
            if makes is not None:
                return create(makes, function, *arguments, ticket)
            return call(function, *arguments, ticket)
        except Exception:
            del self._handlers[ticket]
            raise

    def request(self, function: Any, *arguments: Any) -> Ticket:
        """Like `start`, for a task that will wait for the call."""
        ticket = Ticket(kept=arguments)
        self.start(ticket.on_event, function, *arguments)
        return ticket

    def after_events(self, callback: Callable[[], None]) -> None:
        self._after_events[callback] = None

    def after_earlier_calls(self, callback: Callable[[], None]) -> None:
        def on_event(event: Event) -> None:
            if isinstance(event, Done):
                callback()

        if self.is_open:
            self.start(on_event, lib.moe_engine_flush, self._handle)

    async def flush(self) -> None:
        """Waits until everything released so far has been freed. Closing frees it too."""
        if not self._closed:
            ticket = self.request(lib.moe_engine_flush, self.handle)
            while not ticket.done:
                await ticket.changed.wait()

    async def time_formats(
        self, formats: Sequence[tuple[str, bool]], size_bytes: int
    ) -> list[float]:
        """The seconds that a token takes for a byte of weights, in each (name, is_scaled)."""
        times = ffi.new("moe_format_time[]", [(name.encode(), scaled) for name, scaled in formats])
        arguments = (self.handle, size_bytes, times, len(formats))
        await self.request(lib.moe_engine_time_formats, *arguments).wait()
        return [times[index].seconds for index in range(len(formats))]

    async def time_reads(self, path: Path, *, direct: bool) -> float:
        """The seconds for a byte of scattered reads."""
        seconds = ffi.new("double *")
        arguments = (self.handle, os.fsencode(path), direct, seconds)
        await self.request(lib.moe_engine_time_reads, *arguments).wait()
        return float(seconds[0])

    async def deliver_events(self) -> None:
        """Runs until cancelled, and closes the engine then."""
        raw, handlers = ffi.new("moe_event *"), self._handlers
        try:
            while True:
                await anyio.wait_readable(self._wakeup_reader)
                with contextlib.suppress(BlockingIOError):
                    self._wakeup_reader.recv(4096)
                while lib.moe_engine_poll(self._handle, raw):
                    event = _typed(raw)
                    is_last = isinstance(event, Done)
                    (handlers.pop(raw.ticket) if is_last else handlers[raw.ticket])(event)
                while self._after_events:
                    self._after_events.popitem()[0]()
        finally:
            self.close()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        # First, because a step may be writing to arrays that only its handler keeps alive.
        ffi.release(self._handle)
        self._wakeup_reader.close()
        self._wakeup_writer.close()
        while self._handlers:
            _, on_event = self._handlers.popitem()
            on_event(Failed(None, ClosedError("the Runtime was closed")))
            on_event(Done())

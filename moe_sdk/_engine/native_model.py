"""A model in the core, from its description to its release."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

from moe_sdk._compiler.binding import Program
from moe_sdk._compiler.plan import Footprint
from moe_sdk._engine.builder import build
from moe_sdk._engine.core import Core
from moe_sdk._engine.job import Job, Sequence
from moe_sdk._engine.native import call, create, error_from, ffi, lib
from moe_sdk._engine.policy import STEP_TOKENS
from moe_sdk._engine.signal import Signal
from moe_sdk._engine.step import Step
from moe_sdk._errors import ClosedError
from moe_sdk._progress import Progress, ProgressCallback, report


def _fields(struct: Any) -> dict[str, int]:
    return {name: getattr(struct, name) for name in dir(struct)}


@dataclasses.dataclass
class _Load:
    bytes_read: int = 0
    done: bool = False
    error: Exception | None = None
    changed: Signal = dataclasses.field(default_factory=Signal)

    def on_event(self, event: Any) -> None:
        if event is None:
            self.error = ClosedError("the Runtime was closed while the model was loading")
        elif event.kind == lib.MOE_EVENT_PROGRESS:
            self.bytes_read = max(self.bytes_read, event.count)
        elif event.kind == lib.MOE_EVENT_FAILED:
            self.error = error_from(event.status, event.message)
        else:
            self.done = True
        self.changed.notify()


class NativeModel:
    def __init__(self, core: Core, handle: Any) -> None:
        self._core = core
        self._handle = handle
        self._sequences: weakref.WeakSet[Sequence] = weakref.WeakSet()
        self._last_statistics: dict[str, int] = {}
        footprint = ffi.new("moe_footprint *")
        call(lib.moe_model_measure, handle, footprint)
        self.footprint = Footprint(**_fields(footprint))

    @classmethod
    async def describe(cls, core: Core, program: Program, kv_dtype: str) -> Self:
        return cls(core, await build(core, program, kv_dtype=kv_dtype, step_tokens=STEP_TOKENS))

    def check_open(self) -> None:
        self._core.check_open()
        if self._handle is None:
            raise ClosedError("the model is closed; load it again")

    async def load(self, host_bytes: int, on_progress: ProgressCallback | None) -> None:
        """Reads the weights. If this fails or is cancelled, `close` stops the reading."""
        self.check_open()
        load = _Load()
        self._core.start(
            lambda ticket: call(lib.moe_model_load, self._handle, host_bytes, ticket), load.on_event
        )
        total = self.footprint.file_bytes
        reported = None
        while load.error is None and not load.done:
            if reported == load.bytes_read:
                await load.changed.wait()
            else:
                reported = load.bytes_read
                await report(on_progress, Progress(stage="weights", done=reported, total=total))
        if load.error is not None:
            raise load.error
        await report(on_progress, Progress(stage="weights", done=total, total=total))

    def submit(self, work: Mapping[Job, int], *, repeat: bool, on_done: Callable[[], None]) -> Step:
        """Starts a step with this many tokens of each job."""
        self.check_open()
        for job in work:
            if job.sequence.handle is None:
                job.sequence.handle = create("sequence", lib.moe_sequence_create, self._handle)
                self._sequences.add(job.sequence)
        return Step(self._core, self._handle, work, repeat=repeat, on_done=on_done)

    def statistics(self) -> dict[str, int]:
        if self._handle is not None:
            statistics = ffi.new("moe_statistics *")
            lib.moe_model_statistics(self._handle, statistics)
            self._last_statistics = _fields(statistics)
        return self._last_statistics

    def close(self) -> None:
        """Hands the memory to the engine thread to free; `Core.flush` waits for that."""
        if self._handle is None:
            return
        self._last_statistics = self.statistics() | {"resident_bytes": 0, "state_bytes": 0}
        for sequence in list(self._sequences):
            sequence.release()
        ffi.release(self._handle)
        self._handle = None

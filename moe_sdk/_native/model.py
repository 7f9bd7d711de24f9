"""A model in the core, from its description to its release."""

import os
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from moe_sdk._base.errors import ClosedError
from moe_sdk._base.progress import Progress, ProgressCallback, report
from moe_sdk._compiler.binding import Program
from moe_sdk._native.binding import call, ffi, fields_of, lib
from moe_sdk._native.builder import build
from moe_sdk._native.engine import Core, Listener
from moe_sdk._native.shares import placement_fields
from moe_sdk._native.ticket import Ticket
from moe_sdk._planner.devices import Offload
from moe_sdk._planner.placement import STEP_TOKEN_CHOICES, Footprint, Placement
from moe_sdk._planner.plan import Plan
from moe_sdk._types.load_options import IoMode

_IO_MODES: dict[IoMode, int] = {
    "auto": lib.MOE_IO_AUTO,
    "direct": lib.MOE_IO_DIRECT,
    "buffered": lib.MOE_IO_BUFFERED,
    "mmap": lib.MOE_IO_MMAP,
}
_POLICIES = {"frequency": lib.MOE_CACHE_FREQUENCY, "arc": lib.MOE_CACHE_ARC}


class NativeModel:
    def __init__(self, core: Core, handle: Any) -> None:
        self.core = core
        self._handle = handle
        self._process = os.getpid()
        self._last_statistics: dict[str, Any] = {}
        footprint = ffi.new("moe_footprint *")
        call(lib.moe_model_measure, handle, footprint)
        scratch_bytes = {tokens: self._measure_scratch(tokens) for tokens in STEP_TOKEN_CHOICES}
        self.footprint = Footprint(**fields_of(footprint), scratch_bytes=scratch_bytes)
        self._expert_tokens = np.zeros(self.footprint.expert_count, np.uint64)

    def _measure_scratch(self, step_tokens: int) -> int:
        size = ffi.new("uint64_t *")
        call(lib.moe_model_measure_scratch, self._handle, step_tokens, size)
        return int(size[0])

    @classmethod
    async def describe(cls, core: Core, program: Program, kv_dtype: str) -> Self:
        return cls(core, await build(core, program, kv_dtype=kv_dtype))

    def check_open(self) -> None:
        self.core.check_open()
        if self._handle is None:
            raise ClosedError("the model is closed; load it again")

    @property
    def is_open(self) -> bool:
        return self._handle is not None and self.core.is_open

    @property
    def is_inherited(self) -> bool:
        """This process is a fork, with the core's locks as they were and none of its threads."""
        return self._process != os.getpid()

    @property
    def handle(self) -> Any:
        self.check_open()
        return self._handle

    def start(self, begin: Callable[[int], object], listener: Listener) -> None:
        """As `Core.start`, for work on this model."""
        self.check_open()
        self.core.start(begin, listener)

    def _placement(
        self, plan: Plan, placement: Placement, offload: Offload, *, may_borrow: bool
    ) -> dict[str, Any]:
        footprint = self.footprint
        # More than the plan's, since another model may yet give its memory back.
        most_bytes = min(self.core.memory_bytes, footprint.full_cache_bytes)
        taken_bytes = plan.dense_bytes + plan.scratch_bytes + plan.expert_cache_bytes
        taken_bytes += offload.host_bytes
        uncached_bytes = footprint.expert_file_bytes - plan.expert_cache_bytes
        return placement_fields(offload) | {
            "host_bytes": plan.tokenizer_bytes + offload.host_bytes,
            "step_tokens": plan.step_tokens,
            "io": _IO_MODES[plan.io],
            "least_cache_bytes": placement.own_cache_bytes,
            "most_cache_bytes": most_bytes if may_borrow else placement.own_cache_bytes,
            "cache_policy": _POLICIES[plan.cache_policy],
            "page_cache_has_room": 0
            < uncached_bytes
            <= plan.hardware.available_bytes - taken_bytes,
        }

    async def load(
        self,
        plan: Plan,
        placement: Placement,
        offload: Offload,
        on_progress: ProgressCallback | None,
        *,
        may_borrow: bool,
    ) -> IoMode:
        """Reads the weights, and returns the mode in which it did.

        If this fails or is cancelled, `close` stops the reading.
        """
        counts = [0]
        fields = self._placement(plan, placement, offload, may_borrow=may_borrow)
        load = self._begin(lib.moe_model_load, ffi.new("moe_placement *", fields), counts=counts)
        total = self.footprint.dense_file_bytes
        total += 0 if placement.on_demand else self.footprint.expert_file_bytes
        reported = None
        while not load.done:
            if reported == max(counts):
                await load.changed.wait()
            else:
                reported = max(counts)
                await report(on_progress, Progress(stage="weights", done=reported, total=total))
        await load.wait()
        await report(on_progress, Progress(stage="weights", done=total, total=total))
        return {code: mode for mode, code in _IO_MODES.items()}[lib.moe_model_io(self._handle)]

    def _begin(self, function: Callable[..., int], *arguments: Any, counts: list[int]) -> Ticket:
        """Starts a piece of the core's work on this model, whose reports are added to `counts`."""
        return Ticket.start(
            self.core,
            function,
            self.handle,
            *arguments,
            on_report=lambda event: counts.append(event.count),
        )

    async def warm(self, keys: list[int], request: int) -> int:
        """Returns how many of the first keys are held. It must not be cancelled."""
        counts = [0]
        await self._begin(lib.moe_model_warm, keys, len(keys), request, counts=counts).wait()
        return max(counts)

    async def admit(self, evicted: list[int], admitted: list[int]) -> None:
        """Changes which Experts the devices hold. It must not be cancelled."""
        keys = evicted + admitted
        await self._begin(lib.moe_model_admit, keys, len(keys), len(evicted), counts=[]).wait()

    def device_experts(self, pools: int) -> tuple[NDArray[np.bool_], list[int]]:
        """Whether a device holds each key, and the slots of each pool."""
        held, slots = np.zeros(self.footprint.expert_count, np.bool_), ffi.new("int32_t[]", pools)
        flags = ffi.from_buffer("uint8_t[]", held)
        lib.moe_model_device_experts(self.handle, flags, len(held), slots, pools)
        return held, list(slots)

    def compact(self, on_done: Callable[[], None]) -> None:
        """Gives the budget the memory that released sequences have left unused."""

        def on_event(event: Any) -> None:
            if event is None or event.kind == lib.MOE_EVENT_DONE:
                on_done()

        self.start(lambda ticket: call(lib.moe_model_compact, self._handle, ticket), on_event)

    async def charge(self, count: int) -> None:
        """Takes bytes from the budget for as long as the model lives, unless it has done so."""
        await self._begin(lib.moe_model_charge, count, counts=[]).wait()

    def used_state_bytes(self) -> int:
        return lib.moe_model_used_state_bytes(self.handle)

    def _is_readable(self) -> bool:
        if self.is_inherited:
            self.core.check_open()
        return self._handle is not None

    def statistics(self) -> dict[str, Any]:
        if self._is_readable():
            statistics = ffi.new("moe_statistics *")
            lib.moe_model_statistics(self._handle, statistics)
            fields = fields_of(statistics)
            self._last_statistics = fields | {"device_error": fields["device_error"] or None}
        return self._last_statistics

    def expert_tokens(self) -> NDArray[np.uint64]:
        """By key. Like the statistics, they outlive the model; the next call overwrites them."""
        if self._is_readable():
            tokens = ffi.from_buffer("uint64_t[]", self._expert_tokens)
            lib.moe_model_expert_tokens(self._handle, tokens, len(tokens))
        return self._expert_tokens

    def close(self) -> None:
        """Hands the memory to the engine thread to free; `Core.flush` waits for that."""
        if self._handle is None:
            return
        freed = ("resident_bytes", "cached_expert_bytes", "state_bytes", "device_expert_bytes")
        self._last_statistics = self.statistics() | dict.fromkeys(freed, 0)
        self.expert_tokens()
        ffi.release(self._handle)
        self._handle = None

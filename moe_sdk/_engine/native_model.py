"""A model in the core, from its description to its release."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from moe_sdk._compiler.binding import Program
from moe_sdk._compiler.devices import Spread
from moe_sdk._compiler.placement import STEP_TOKEN_CHOICES, Footprint, Placement
from moe_sdk._compiler.plan import Plan
from moe_sdk._engine.builder import build
from moe_sdk._engine.core import Core, Listener
from moe_sdk._engine.native import call, ffi, fields_of, lib
from moe_sdk._engine.shares import placement_fields
from moe_sdk._engine.ticket import Ticket
from moe_sdk._errors import ClosedError
from moe_sdk._load_options import IoMode
from moe_sdk._progress import Progress, ProgressCallback, report

_IO_MODES: dict[IoMode, int] = {
    "auto": lib.MOE_IO_AUTO,
    "direct": lib.MOE_IO_DIRECT,
    "buffered": lib.MOE_IO_BUFFERED,
    "mmap": lib.MOE_IO_MMAP,
}
_POLICIES = {"frequency": lib.MOE_CACHE_FREQUENCY, "arc": lib.MOE_CACHE_ARC}


def _reading(counts: list[int]) -> Ticket:
    """For a load or a warming, whose reports are added to `counts`."""
    why_closed = "the Runtime was closed while weights were being read"
    return Ticket(lambda event: counts.append(event.count), why_closed)


class NativeModel:
    def __init__(self, core: Core, handle: Any) -> None:
        self.core = core
        self._handle = handle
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
    def handle(self) -> Any:
        self.check_open()
        return self._handle

    def start(self, begin: Callable[[int], object], listener: Listener) -> None:
        """As `Core.start`, for work on this model."""
        self.check_open()
        self.core.start(begin, listener)

    def _placement(
        self, plan: Plan, placement: Placement, spread: Spread, *, may_borrow: bool
    ) -> dict[str, Any]:
        footprint = self.footprint
        # More than the plan's, since another model may yet give its memory back.
        most_bytes = min(self.core.memory_bytes, footprint.full_cache_bytes)
        taken_bytes = plan.dense_bytes + plan.scratch_bytes + plan.expert_cache_bytes
        taken_bytes += spread.host_bytes
        uncached_bytes = footprint.expert_file_bytes - plan.expert_cache_bytes
        return placement_fields(spread) | {
            "host_bytes": plan.tokenizer_bytes + spread.host_bytes,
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
        spread: Spread,
        on_progress: ProgressCallback | None,
        *,
        may_borrow: bool,
    ) -> IoMode:
        """Reads the weights, and returns the mode in which it did.

        If this fails or is cancelled, `close` stops the reading.
        """
        counts = [0]
        fields = self._placement(plan, placement, spread, may_borrow=may_borrow)
        load, wanted = _reading(counts), ffi.new("moe_placement *", fields)
        self.start(
            lambda ticket: call(lib.moe_model_load, self._handle, wanted, ticket), load.on_event
        )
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

    async def _perform(self, function: Callable[..., int], *arguments: Any) -> list[int]:
        """Waits for one piece of the core's work on this model, and returns its reports."""
        counts: list[int] = []
        work = _reading(counts)
        self.start(lambda ticket: call(function, self._handle, *arguments, ticket), work.on_event)
        await work.wait()
        return counts

    async def warm(self, keys: list[int], request: int) -> int:
        """Returns how many of the first keys are held. It must not be cancelled."""
        return max(await self._perform(lib.moe_model_warm, keys, len(keys), request), default=0)

    async def admit(self, evicted: list[int], admitted: list[int]) -> None:
        """Changes which Experts the devices hold. It must not be cancelled."""
        keys = evicted + admitted
        await self._perform(lib.moe_model_admit, keys, len(keys), len(evicted))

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
        work = Ticket(lambda _: None)
        self.start(
            lambda ticket: call(lib.moe_model_charge, self._handle, count, ticket), work.on_event
        )
        await work.wait()

    def used_state_bytes(self) -> int:
        return lib.moe_model_used_state_bytes(self.handle)

    def statistics(self) -> dict[str, Any]:
        if self._handle is not None:
            statistics = ffi.new("moe_statistics *")
            lib.moe_model_statistics(self._handle, statistics)
            fields = fields_of(statistics)
            self._last_statistics = fields | {"device_error": fields["device_error"] or None}
        return self._last_statistics

    def expert_tokens(self) -> NDArray[np.uint64]:
        """By key. Like the statistics, they outlive the model; the next call overwrites them."""
        if self._handle is not None:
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

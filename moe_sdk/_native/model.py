"""A model in the core, from its description to its release."""

from collections.abc import Sequence
from typing import Any, Self

import anyio.lowlevel
import numpy as np
from numpy.typing import NDArray

from moe_sdk._base.errors import ClosedError
from moe_sdk._base.progress import Progress, ProgressCallback, report
from moe_sdk._compiler.binding import Program
from moe_sdk._native.binding import call, create, ffi, fields_of, lib
from moe_sdk._native.builder import build
from moe_sdk._native.engine import Engine
from moe_sdk._native.protocol import (
    Entry,
    EventHandler,
    Growth,
    HeadEntries,
    StateBytes,
    StepKind,
)
from moe_sdk._native.step import Step, run_head
from moe_sdk._planner.devices import LEAST_SNAPSHOTS, ModelNeeds, Needs, Offload, Part, Sizes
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
_SHARE_FIELDS = (
    "sizes",
    "head",
    "pages",
    "window_pages",
    "snapshots",
    "streamed_tokens",
    "piece_operations",
)


def _offload_fields(offload: Offload) -> dict[str, Any]:
    """The devices' fields of a `moe_placement`. They own the arrays that it points to."""
    shares = [
        {
            "device": share.device.number,
            "first_layer": share.layers.start,
            "layers": len(share.layers),
            **{name: getattr(share, name) for name in _SHARE_FIELDS},
        }
        for share in offload.shares
    ]
    pools = [
        {"share": number, "slots": pool.slots, "slot_bytes": pool.slot_bytes}
        for number, share in enumerate(offload.shares)
        for pool in share.pools
    ]
    return {
        "shares": ffi.new("moe_device_share[]", shares),
        "share_count": len(shares),
        "pools": ffi.new("moe_expert_pool[]", pools),
        "pool_count": len(pools),
    }


class NativeModel:
    """It is the scheduler's `ModelRunner`."""

    def __init__(self, engine: Engine, handle: Any) -> None:
        self.engine = engine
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
    async def describe(cls, engine: Engine, program: Program, kv_dtype: str) -> Self:
        return cls(engine, await build(engine, program, kv_dtype=kv_dtype))

    def check_open(self) -> None:
        self.engine.check_open()
        if self._handle is None:
            raise ClosedError("the model is closed; load it again")

    @property
    def is_open(self) -> bool:
        return self._handle is not None and self.engine.is_open

    @property
    def handle(self) -> Any:
        self.check_open()
        return self._handle

    async def measure_device_needs(
        self, layers: int, step_tokens: int, *, streams: bool
    ) -> ModelNeeds:
        def measure(**share: int) -> Needs:
            needs, wanted = ffi.new("moe_device_needs *"), ffi.new("moe_device_share *", share)
            call(lib.moe_model_measure_share, self.handle, step_tokens, wanted, needs)
            fields = fields_of(needs)
            parts, left_parts = Part(fields.pop("parts")), Part(fields.pop("left_parts"))
            return Needs(parts=parts, left_parts=left_parts, **fields)

        everything = {"sizes": Sizes.ALL, "pages": 1, "window_pages": 1}
        everything |= {"snapshots": LEAST_SNAPSHOTS, "streamed_tokens": int(streams)}
        needs = []
        for layer in range(layers):
            needs.append(measure(first_layer=layer, layers=1, **everything))
            await anyio.lowlevel.checkpoint()
        return ModelNeeds(layers=needs, head=measure(head=Sizes.ALL))

    def _placement(
        self, plan: Plan, placement: Placement, offload: Offload, *, may_borrow: bool
    ) -> dict[str, Any]:
        footprint = self.footprint
        # More than the plan's, since another model may yet give its memory back.
        most_bytes = min(self.engine.memory_bytes, footprint.full_cache_bytes)
        taken_bytes = plan.dense_bytes + plan.scratch_bytes + plan.expert_cache_bytes
        taken_bytes += offload.host_bytes
        uncached_bytes = footprint.expert_file_bytes - plan.expert_cache_bytes
        return _offload_fields(offload) | {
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
        fields = self._placement(plan, placement, offload, may_borrow=may_borrow)
        load = self.engine.request(
            lib.moe_model_load, self.handle, ffi.new("moe_placement *", fields)
        )
        total = self.footprint.dense_file_bytes
        total += 0 if placement.on_demand else self.footprint.expert_file_bytes
        reported = None
        while not load.done:
            if reported == load.progress:
                await load.changed.wait()
            else:
                reported = load.progress
                await report(on_progress, Progress(stage="weights", done=reported, total=total))
        await load.wait()
        await report(on_progress, Progress(stage="weights", done=total, total=total))
        return {code: mode for mode, code in _IO_MODES.items()}[lib.moe_model_io(self._handle)]

    async def charge(self, size_bytes: int) -> None:
        """Takes bytes from the budget for as long as the model lives. Only the first call does."""
        await self.engine.request(lib.moe_model_charge, self.handle, size_bytes).wait()

    # Sequences and steps.

    def create_sequence(self) -> object:
        return create("sequence", lib.moe_sequence_create, self.handle)

    def share(self, sequence: object, source: object, length: int, on_event: EventHandler) -> None:
        self.engine.start(on_event, lib.moe_sequence_share, sequence, source, length)

    def truncate(self, sequence: object, length: int) -> None:
        self.check_open()
        call(lib.moe_sequence_truncate, sequence, length)

    def release(self, sequence: object) -> None:
        ffi.release(sequence)

    def submit(self, kind: StepKind, entries: Sequence[Entry], on_event: EventHandler) -> Step:
        return Step(self.engine, self.handle, kind, entries, on_event)

    def draft(self, entries: HeadEntries, on_event: EventHandler) -> None:
        """The `logprob` of each draft is the head's chance."""
        run_head(self.engine, self.handle, entries, on_event)

    def measure_growth(self, growth: Growth) -> StateBytes:
        fields = {name: getattr(growth, name) for name in growth.__slots__}
        size = ffi.new("moe_state_bytes *")
        lib.moe_model_measure_growth(self.handle, ffi.new("moe_growth *", fields), size)
        return StateBytes(size.pages, size.other)

    def spare_page_bytes(self) -> int:
        return lib.moe_model_spare_page_bytes(self.handle)

    def used_state_bytes(self) -> int:
        return lib.moe_model_used_state_bytes(self.handle)

    def compact(self) -> None:
        """Gives the budget the memory that released sequences have left unused."""
        self.engine.request(lib.moe_model_compact, self.handle)

    # Experts.

    async def warm(self, keys: list[int], request: int) -> int:
        """Returns how many of the first keys are held. It must not be cancelled."""
        ticket = self.engine.request(lib.moe_model_warm, self.handle, keys, len(keys), request)
        await ticket.wait()
        return ticket.progress

    async def admit(self, evicted: list[int], admitted: list[int]) -> None:
        """Changes which Experts the devices hold. It must not be cancelled."""
        keys = evicted + admitted
        arguments = (self.handle, keys, len(keys), len(evicted))
        await self.engine.request(lib.moe_model_admit, *arguments).wait()

    def device_experts(self, pools: int) -> tuple[NDArray[np.bool_], list[int]]:
        """Whether a device holds each key, and the slots of each pool."""
        held, slots = np.zeros(self.footprint.expert_count, np.bool_), ffi.new("int32_t[]", pools)
        flags = ffi.from_buffer("uint8_t[]", held)
        lib.moe_model_device_experts(self.handle, flags, len(held), slots, pools)
        return held, list(slots)

    def time_shaders(self, *, on: bool) -> dict[str, float]:
        """Turns the devices' timestamps on or off. Returns each shader's seconds so far."""
        lib.moe_model_time_shaders(self.handle, on)
        time, seconds = ffi.new("moe_shader_time *"), dict[str, float]()
        while lib.moe_model_shader_time(self.handle, len(seconds), time):
            seconds[fields_of(time)["name"]] = time.seconds
        return seconds

    # Statistics, which outlive the model.

    def _is_readable(self) -> bool:
        if self.engine.is_inherited:
            self.engine.check_open()
        return self._handle is not None

    def statistics(self) -> dict[str, Any]:
        if self._is_readable():
            statistics = ffi.new("moe_statistics *")
            lib.moe_model_statistics(self._handle, statistics)
            fields = fields_of(statistics)
            self._last_statistics = fields | {"device_error": fields["device_error"] or None}
        return self._last_statistics

    def expert_tokens(self) -> NDArray[np.uint64]:
        """How many tokens have gone to each key's Expert. The next call overwrites the array."""
        if self._is_readable():
            tokens = ffi.from_buffer("uint64_t[]", self._expert_tokens)
            lib.moe_model_expert_tokens(self._handle, tokens, len(tokens))
        return self._expert_tokens

    def close(self) -> None:
        """Hands the memory to the engine thread to free; `Engine.flush` waits for that."""
        if self._handle is None:
            return
        freed = ("resident_bytes", "cached_expert_bytes", "state_bytes", "device_expert_bytes")
        self._last_statistics = self.statistics() | dict.fromkeys(freed, 0)
        self.expert_tokens()
        ffi.release(self._handle)
        self._handle = None

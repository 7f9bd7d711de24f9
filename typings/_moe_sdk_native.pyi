"""The cffi module that build_ffi.py makes from csrc/include/moe.h, which documents each name."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, overload

_Pointer: TypeAlias = Any

# The structures that the core fills in. Those that it reads are built from dictionaries.
class _Message:
    text: _Pointer

class _Checkpoints:
    all_from: int
    others: _Pointer

class _Choice:
    token: int
    logprob: float

class _Event:
    ticket: int
    kind: int
    status: int
    entry: int
    top_count: int
    count: int
    checkpoints: _Checkpoints
    paged_length: int
    seconds: float
    chosen: _Choice
    top: Sequence[_Choice]
    message: _Message

class _Footprint:
    dense_bytes: int
    expert_bytes: int
    dense_file_bytes: int
    expert_file_bytes: int
    least_cache_bytes: int
    full_cache_bytes: int
    cache_scratch_bytes: int
    page_bytes: int
    sequence_bytes: int
    step_page_bytes: int
    bare_page_bytes: int
    snapshot_bytes: int
    window_tokens: int
    page_tokens: int
    checkpoint_tokens: int
    expert_count: int

class _StateBytes:
    pages: int
    other: int

class _Statistics:
    steps: int
    expert_hits: int
    expert_misses: int
    prefetches_used: int
    prefetches_wasted: int
    bytes_read: int
    read_wait_seconds: float
    resident_bytes: int
    cached_expert_bytes: int
    state_bytes: int
    device_submissions: int
    device_waits: int
    device_wait_seconds: float
    device_attention_tokens: int
    device_hits: int
    device_uploads: int
    device_upload_bytes: int
    device_expert_bytes: int
    device_error: _Message

class _DeviceInfo:
    name: _Pointer
    lacks: _Pointer
    kind: int
    card: int
    free_bytes: int
    largest_buffer_bytes: int
    has_integer_dots: int
    has_transfer_queue: int

class _DeviceSpeed:
    round_trip_seconds: float
    few: float
    many: float
    cpu_few: float
    cpu_many: float
    upload: float

class _ShaderTime:
    name: _Pointer
    runs: int
    seconds: float

class _DeviceNeeds:
    parts: int
    left_parts: int
    weight_bytes: int
    scratch_bytes: int
    pinned_bytes: int
    snapshot_bytes: int
    page_bytes: int
    window: int
    slot_bytes: int
    first_key: int
    experts: int

class _Ffi:
    NULL: _Pointer
    @overload
    def new(self, ctype: Literal["moe_message *"], /) -> _Message: ...
    @overload
    def new(self, ctype: Literal["moe_event *"], /) -> _Event: ...
    @overload
    def new(self, ctype: Literal["moe_footprint *"], /) -> _Footprint: ...
    @overload
    def new(self, ctype: Literal["moe_state_bytes *"], /) -> _StateBytes: ...
    @overload
    def new(self, ctype: Literal["moe_statistics *"], /) -> _Statistics: ...
    @overload
    def new(self, ctype: Literal["moe_device_info *"], /) -> _DeviceInfo: ...
    @overload
    def new(self, ctype: Literal["moe_device_speed *"], /) -> _DeviceSpeed: ...
    @overload
    def new(self, ctype: Literal["moe_device_needs *"], /) -> _DeviceNeeds: ...
    @overload
    def new(self, ctype: Literal["moe_shader_time *"], /) -> _ShaderTime: ...
    @overload
    def new(self, ctype: Any, init: object = ..., /) -> _Pointer: ...
    def from_buffer(self, ctype: str, buffer: object, /) -> _Pointer: ...
    def typeof(self, ctype: str, /) -> Any: ...
    def unpack(self, pointer: _Pointer, count: int, /) -> list[Any]: ...
    def string(self, pointer: _Pointer, /) -> bytes: ...
    def gc(self, pointer: _Pointer, destructor: Callable[[_Pointer], None], /) -> _Pointer: ...
    def release(self, pointer: _Pointer, /) -> None: ...

class _Lib:
    MOE_HEADER_DIGEST: _Pointer
    MOE_MAX_TOP_LOGPROBS: int
    MOE_MAX_DRAFT_TOKENS: int
    MOE_NAME_BYTES: int
    MOE_QUICK_STEP_TOKENS: int
    MOE_MARKS: int
    MOE_OTHER_CHECKPOINTS: int
    MOE_FEW_ROWS: int
    MOE_MANY_ROWS: int
    MOE_MOST_FEW_ROWS: int
    MOE_PROBE_ROWS: int
    MOE_MOST_DEVICE_PAGES: int
    MOE_UPLOAD_BYTES: int

    MOE_OK: int
    MOE_BAD_ARGUMENT: int
    MOE_BAD_FILE: int
    MOE_UNSUPPORTED: int
    MOE_OUT_OF_MEMORY: int
    MOE_NOT_FINITE: int
    MOE_BACKEND_FAILED: int

    MOE_EVENT_PROGRESS: int
    MOE_EVENT_EVALUATED: int
    MOE_EVENT_DRAFTED: int
    MOE_EVENT_LEFT: int
    MOE_EVENT_FAILED: int
    MOE_EVENT_DONE: int

    MOE_IO_AUTO: int
    MOE_IO_DIRECT: int
    MOE_IO_BUFFERED: int
    MOE_IO_MMAP: int

    MOE_CACHE_FREQUENCY: int
    MOE_CACHE_ARC: int

    MOE_DEVICE_DISCRETE: int
    MOE_DEVICE_INTEGRATED: int
    MOE_DEVICE_SOFTWARE: int

    MOE_PART_PROJECTIONS: int
    MOE_PART_ATTENTION: int
    MOE_PART_FEED_FORWARD: int
    MOE_PART_EXPERTS: int
    MOE_PART_HEAD: int
    MOE_PART_RECURRENCE: int

    MOE_OUTPUT_LOGITS: int
    MOE_OUTPUT_HIDDEN: int
    MOE_OUTPUT_LOGPROB: int
    MOE_STEP_ONCE: int
    MOE_STEP_REPEAT: int
    MOE_STEP_LONG: int

    def moe_isa_name(self, index: int, /) -> _Pointer: ...
    def moe_count_performance_cores(self, count: _Pointer, error: _Pointer, /) -> int: ...
    def moe_engine_create(self, options: _Pointer, engine: _Pointer, error: _Pointer, /) -> int: ...
    def moe_engine_poll(self, engine: _Pointer, event: _Pointer, /) -> int: ...
    def moe_engine_flush(self, engine: _Pointer, ticket: int, error: _Pointer, /) -> int: ...
    def moe_engine_free_bytes(self, engine: _Pointer, /) -> int: ...
    def moe_engine_release(self, engine: _Pointer, /) -> None: ...
    def moe_engine_time_formats(
        self,
        engine: _Pointer,
        bytes: int,
        formats: _Pointer,
        count: int,
        ticket: int,
        error: _Pointer,
        /,
    ) -> int: ...
    def moe_engine_time_reads(
        self,
        engine: _Pointer,
        path: bytes,
        direct: int,
        seconds: _Pointer,
        ticket: int,
        error: _Pointer,
        /,
    ) -> int: ...
    def moe_has_vulkan(self) -> int: ...
    def moe_engine_find_devices(
        self, engine: _Pointer, loader: bytes, ticket: int, error: _Pointer, /
    ) -> int: ...
    def moe_engine_device(self, engine: _Pointer, index: int, info: _Pointer, /) -> int: ...
    def moe_engine_open_device(
        self, engine: _Pointer, index: int, seconds: float, ticket: int, error: _Pointer, /
    ) -> int: ...
    def moe_engine_probe_device(
        self, engine: _Pointer, device: int, speed: _Pointer, ticket: int, error: _Pointer, /
    ) -> int: ...
    def moe_engine_close_devices(self, engine: _Pointer, /) -> None: ...
    def moe_model_create(
        self, engine: _Pointer, options: _Pointer, model: _Pointer, error: _Pointer, /
    ) -> int: ...
    def moe_model_add_layer(self, model: _Pointer, layer: _Pointer, error: _Pointer, /) -> int: ...
    def moe_model_measure(
        self, model: _Pointer, footprint: _Pointer, error: _Pointer, /
    ) -> int: ...
    def moe_model_measure_scratch(
        self, model: _Pointer, step_tokens: int, size: _Pointer, error: _Pointer, /
    ) -> int: ...
    def moe_model_measure_share(
        self,
        model: _Pointer,
        step_tokens: int,
        share: _Pointer,
        needs: _Pointer,
        error: _Pointer,
        /,
    ) -> int: ...
    def moe_model_admit(
        self,
        model: _Pointer,
        keys: _Pointer,
        key_count: int,
        evicted_count: int,
        ticket: int,
        error: _Pointer,
        /,
    ) -> int: ...
    def moe_model_device_experts(
        self, model: _Pointer, held: _Pointer, key_count: int, slots: _Pointer, pool_count: int, /
    ) -> None: ...
    def moe_model_time_shaders(self, model: _Pointer, on: int, /) -> None: ...
    def moe_model_shader_time(self, model: _Pointer, index: int, time: _Pointer, /) -> int: ...
    def moe_model_load(
        self, model: _Pointer, placement: _Pointer, ticket: int, error: _Pointer, /
    ) -> int: ...
    def moe_model_io(self, model: _Pointer, /) -> int: ...
    def moe_model_expert_tokens(
        self, model: _Pointer, tokens: _Pointer, key_count: int, /
    ) -> None: ...
    def moe_model_warm(
        self,
        model: _Pointer,
        keys: _Pointer,
        key_count: int,
        request: int,
        ticket: int,
        error: _Pointer,
        /,
    ) -> int: ...
    def moe_model_statistics(self, model: _Pointer, statistics: _Pointer, /) -> None: ...
    def moe_model_used_state_bytes(self, model: _Pointer, /) -> int: ...
    def moe_model_spare_page_bytes(self, model: _Pointer, /) -> int: ...
    def moe_model_measure_growth(
        self, model: _Pointer, growth: _Pointer, size: _Pointer, /
    ) -> None: ...
    def moe_model_compact(self, model: _Pointer, ticket: int, error: _Pointer, /) -> int: ...
    def moe_model_charge(
        self, model: _Pointer, count: int, ticket: int, error: _Pointer, /
    ) -> int: ...
    def moe_model_draft(
        self,
        model: _Pointer,
        requests: _Pointer,
        count: int,
        ticket: int,
        error: _Pointer,
        /,
    ) -> int: ...
    def moe_model_release(self, model: _Pointer, /) -> None: ...
    def moe_sequence_create(
        self, model: _Pointer, sequence: _Pointer, error: _Pointer, /
    ) -> int: ...
    def moe_sequence_share(
        self, sequence: _Pointer, source: _Pointer, length: int, ticket: int, error: _Pointer, /
    ) -> int: ...
    def moe_sequence_truncate(self, sequence: _Pointer, length: int, error: _Pointer, /) -> int: ...
    def moe_sequence_release(self, sequence: _Pointer, /) -> None: ...
    def moe_image_take(
        self, sequence: _Pointer, length: int, ticket: int, image: _Pointer, error: _Pointer, /
    ) -> int: ...
    def moe_image_give(
        self,
        sequence: _Pointer,
        tokens: _Pointer,
        token_count: int,
        outline: _Pointer,
        outline_count: int,
        ticket: int,
        image: _Pointer,
        error: _Pointer,
        /,
    ) -> int: ...
    def moe_image_describe(self, image: _Pointer, outline: _Pointer, size: _Pointer, /) -> int: ...
    def moe_image_read(
        self, image: _Pointer, offset: int, data: _Pointer, count: int, error: _Pointer, /
    ) -> int: ...
    def moe_image_write(
        self, image: _Pointer, offset: int, data: _Pointer, count: int, error: _Pointer, /
    ) -> int: ...
    def moe_image_release(self, image: _Pointer, /) -> None: ...
    def moe_draw(
        self,
        isa: bytes,
        logits: _Pointer,
        scores: _Pointer,
        sampling: _Pointer,
        history: _Pointer,
        history_count: int,
        mask: _Pointer,
        drawn: _Pointer,
        error: _Pointer,
        /,
    ) -> int: ...
    def moe_step_submit(
        self,
        model: _Pointer,
        entries: _Pointer,
        entry_count: int,
        kind: int,
        ticket: int,
        step: _Pointer,
        error: _Pointer,
        /,
    ) -> int: ...
    def moe_step_limit(self, step: _Pointer, entry: int, length_limit: int, /) -> None: ...
    def moe_step_weigh(self, step: _Pointer, weight: float, /) -> None: ...
    def moe_step_finish(self, step: _Pointer, /) -> None: ...
    def moe_step_release(self, step: _Pointer, /) -> None: ...

ffi: _Ffi
lib: _Lib

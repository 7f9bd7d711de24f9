"""The owner of the threads, the tasks and the memory budget."""

import weakref
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from types import TracebackType
from typing import Self, get_args

import anyio
import anyio.abc

from moe_sdk._api.model import Model
from moe_sdk._base import hardware, validate
from moe_sdk._base.concurrency import Clock
from moe_sdk._base.errors import ClosedError
from moe_sdk._base.progress import ProgressCallback
from moe_sdk._loader.load import Host, load_model, plan_model
from moe_sdk._loader.resources import LoadedModel
from moe_sdk._native.devices import Devices
from moe_sdk._native.engine import Engine, default_threads
from moe_sdk._planner.plan import Plan
from moe_sdk._scheduler.memory import Memory
from moe_sdk._types.load_options import (
    Backend,
    CachePolicy,
    ExpertMode,
    IoMode,
    KvDtype,
    LoadOptions,
    Source,
)
from moe_sdk.ir import Adapter

_MOST_THREADS = 1024
# The rest is for the interpreter and the application.
_DEFAULT_SHARE_OF_MEMORY = 0.9


def _ending_in(error: BaseException) -> BaseException | None:
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(_ending_in, error.exceptions)), None)
    return error if isinstance(error, KeyboardInterrupt | SystemExit) else None


class Runtime(validate.Sealed):
    """An async context manager in which models are loaded and run.

    `threads` and `memory` default to the cores and memory that are really available, container
    limits included. `memory` is bytes, or text such as "12GiB". `isa` forces one instruction set.

    `backend` is "cpu", "vulkan", or "auto" for a GPU only where it is measured to be faster.
    `devices` lists Vulkan devices by index, and `device_memory` bounds the cache of Experts on
    them; 0 turns it off. With "vulkan", entering raises BackendError if no device can be used.

    Leaving it does not wait for readers, which get ClosedError. An exception from the body comes
    out as itself, not in a group.
    """

    def __init__(
        self,
        threads: int | None = None,
        memory: int | str | None = None,
        backend: Backend = "cpu",
        devices: Sequence[int] | None = None,
        device_memory: int | str | None = None,
        isa: str | None = None,
    ) -> None:
        if threads is not None:
            threads = validate.integer("threads", threads, 1, _MOST_THREADS)
        validate.choice("backend", backend, get_args(Backend))
        self._indices = None if devices is None else validate.indices("devices", devices)
        if device_memory is not None:
            device_memory = validate.size("device_memory", device_memory, least=0)
        if backend == "cpu" and (devices is not None or device_memory):
            raise ValueError("devices and device_memory need backend='vulkan' or backend='auto'")
        self._devices = Devices(backend, device_memory)
        self._threads = threads
        self._memory_bytes = None if memory is None else validate.size("memory", memory)
        self._isa = None if isa is None else validate.text("isa", isa)
        self._engine: Engine | None = None
        # A model that nobody can reach any more frees itself.
        self._models: weakref.WeakSet[LoadedModel] = weakref.WeakSet()

    async def __aenter__(self) -> Self:
        if self._engine is not None:
            raise ClosedError("a Runtime can be entered only once; make a new one")
        default_bytes = int(hardware.available_memory() * _DEFAULT_SHARE_OF_MEMORY)
        self._engine = Engine(
            threads=self._threads or default_threads(),
            memory_bytes=self._memory_bytes or default_bytes,
            isa=self._isa,
        )
        # Shielded, so that the body's own clean-up can still use the engine after a cancel.
        self._events_scope = anyio.CancelScope(shield=True)
        self._clock = Clock()
        self._memory = Memory(self._engine, self._clock)
        self._tasks: anyio.abc.TaskGroup = await anyio.create_task_group().__aenter__()
        self._tasks.start_soon(self._deliver_events, self._engine, name="moe_sdk events")
        try:
            await self._devices.open(self._engine, self._indices)
        except BaseException:
            await self.__aexit__(None, None, None)
            raise
        return self

    async def _deliver_events(self, engine: Engine) -> None:
        with self._events_scope:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._clock.run, name="moe_sdk timers")
                await engine.deliver_events()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            with anyio.CancelScope(shield=True):
                for model in list(self._models):
                    model.close()
                await self._open_engine().flush()
                await self._devices.close(self._open_engine())
        finally:
            self._events_scope.cancel()
            # The task group is not shown the body's exception, so it cannot wrap it in a group,
            # and it is shielded so that a pending cancellation cannot replace that exception.
            self._tasks.cancel_scope.shield = True
            try:
                await self._tasks.__aexit__(None, None, None)
            except BaseExceptionGroup as group:
                # A signal's handler raises in whichever task is running, and that may be ours.
                if (ending := _ending_in(group)) is None:
                    raise
                raise ending from None

    def _open_engine(self) -> Engine:
        if self._engine is None:
            raise ClosedError("the Runtime is not open; use `async with Runtime() as runtime`")
        return self._engine

    def _host(self) -> Host:
        engine = self._open_engine()
        engine.check_open()
        return Host(
            engine=engine,
            clock=self._clock,
            memory=self._memory,
            devices=self._devices,
            tasks=self._tasks,
        )

    async def load(
        self,
        source: Source,
        *,
        context_length: int | None = None,
        kv_dtype: KvDtype = "f16",
        experts: ExpertMode = "auto",
        expert_cache: int | str | None = None,
        cache_policy: CachePolicy = "frequency",
        io: IoMode = "auto",
        structured_output: bool = False,
        sidecar: Source | None = "auto",
        draft_head: Source | None = "auto",
        adapter: Adapter | None = None,
        on_progress: ProgressCallback | None = None,
    ) -> Model:
        """Loads a folder, a .gguf file, a Hub id, or "owner/repo:Q4_K_M".

        `context_length` defaults to the model's own, or as much of it as the budget holds.
        Experts that do not all fit are read on demand, in the mode `io`, into a cache that takes
        `expert_cache` or else whatever the budget leaves. `sidecar` names an encoding that
        `moe-sdk pack` wrote, or a file; "auto" takes the lossless one if it is there. `draft_head`
        is the source of a DFlash checkpoint, or "auto" for the model's own head if it has one.
        `adapter` replaces the one that the checkpoint's architecture selects. With
        `structured_output`, grammar tables are planned for and built now, and not at first use.

        Cancelled, the load stops and gives its memory back.
        """
        options = LoadOptions(
            source=source,
            context_length=context_length,
            kv_dtype=kv_dtype,
            experts=experts,
            expert_cache=expert_cache,
            cache_policy=cache_policy,
            io=io,
            structured_output=structured_output,
            sidecar=sidecar,
            draft_head=draft_head,
            adapter=adapter,
        )
        validate.callback("on_progress", on_progress)
        loaded = await load_model(self._host(), options, on_progress)
        self._models.add(loaded)
        return Model(loaded)


@asynccontextmanager
async def load(
    source: Source,
    *,
    threads: int | None = None,
    memory: int | str | None = None,
    backend: Backend = "cpu",
    devices: Sequence[int] | None = None,
    device_memory: int | str | None = None,
    isa: str | None = None,
    context_length: int | None = None,
    kv_dtype: KvDtype = "f16",
    experts: ExpertMode = "auto",
    expert_cache: int | str | None = None,
    cache_policy: CachePolicy = "frequency",
    io: IoMode = "auto",
    structured_output: bool = False,
    sidecar: Source | None = "auto",
    draft_head: Source | None = "auto",
    adapter: Adapter | None = None,
    on_progress: ProgressCallback | None = None,
) -> AsyncIterator[Model]:
    """A Runtime with one model in it, with the keywords of `Runtime` and `Runtime.load`."""
    async with Runtime(threads, memory, backend, devices, device_memory, isa) as runtime:
        yield await runtime.load(
            source,
            context_length=context_length,
            kv_dtype=kv_dtype,
            experts=experts,
            expert_cache=expert_cache,
            cache_policy=cache_policy,
            io=io,
            structured_output=structured_output,
            sidecar=sidecar,
            draft_head=draft_head,
            adapter=adapter,
            on_progress=on_progress,
        )


async def inspect(
    source: Source,
    *,
    threads: int | None = None,
    memory: int | str | None = None,
    backend: Backend = "cpu",
    devices: Sequence[int] | None = None,
    device_memory: int | str | None = None,
    isa: str | None = None,
    context_length: int | None = None,
    kv_dtype: KvDtype = "f16",
    experts: ExpertMode = "auto",
    expert_cache: int | str | None = None,
    cache_policy: CachePolicy = "frequency",
    io: IoMode = "auto",
    structured_output: bool = False,
    sidecar: Source | None = "auto",
    draft_head: Source | None = "auto",
    adapter: Adapter | None = None,
) -> Plan:
    """The plan that `load` would follow with these keywords, from the checkpoint's headers.

    No weights are loaded or downloaded. A budget that is too small is no error: see `Plan.fits`.
    """
    options = LoadOptions(
        source=source,
        context_length=context_length,
        kv_dtype=kv_dtype,
        experts=experts,
        expert_cache=expert_cache,
        cache_policy=cache_policy,
        io=io,
        structured_output=structured_output,
        sidecar=sidecar,
        draft_head=draft_head,
        adapter=adapter,
    )
    async with Runtime(threads, memory, backend, devices, device_memory, isa) as runtime:
        return await plan_model(runtime._host(), options)

"""The owner of the threads, the tasks and the memory budget."""

import asyncio
import functools
import logging
import signal
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from types import TracebackType
from typing import Any, Self, get_args

import anyio
import anyio.abc

from moe_sdk._api.model import Model
from moe_sdk._base import hardware, validate
from moe_sdk._base.concurrency import Clock
from moe_sdk._base.errors import ClosedError
from moe_sdk._base.loops import running_loop
from moe_sdk._base.progress import ProgressCallback
from moe_sdk._loader.load import Host, load_model, plan_model
from moe_sdk._loader.resources import LoadedModel
from moe_sdk._native.devices import Devices
from moe_sdk._native.engine import Engine, default_threads
from moe_sdk._planner.plan import Plan
from moe_sdk._scheduler.memory import Memory
from moe_sdk._types.load_options import (
    PREFIX_CACHE_SIZE,
    Backend,
    CachePolicy,
    ExpertMode,
    IoMode,
    KvDtype,
    LoadOptions,
    Source,
)
from moe_sdk.ir import Adapter

_log = logging.getLogger(__name__)

_MOST_THREADS = 1024
# The rest is for the interpreter and the application.
_DEFAULT_SHARE_OF_MEMORY = 0.9


def _ending_in(error: BaseException) -> BaseException | None:
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(_ending_in, error.exceptions)), None)
    return error if isinstance(error, KeyboardInterrupt | SystemExit) else None


def _pass_on(failure: BaseException) -> None:
    """From the Runtime's task. The rest of the program learns of Ctrl-C as from a signal."""
    if not isinstance(failure, KeyboardInterrupt | SystemExit):
        _log.error("the Runtime has failed", exc_info=failure)
    elif threading.current_thread() is threading.main_thread():
        signal.raise_signal(signal.SIGINT)  # trio takes no exception from a task like this


class Runtime(validate.Sealed):
    """An async context manager in which models are loaded and run.

    `threads` and `memory` default to the cores and memory that are really available, container
    limits included. `memory` is bytes, or text such as "12GiB". `isa` forces one instruction set.

    `backend` is "cpu", "vulkan", or "auto" for a GPU only where it is measured to be faster.
    `devices` lists Vulkan devices by index, and `device_memory` bounds the cache of Experts on
    them; 0 turns it off. With "vulkan", entering raises BackendError if no device can be used.

    Leaving it waits for prefix caches to be written, but not for readers, which get ClosedError.
    An exception from the body comes out as itself, not in a group.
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
        self._failure: BaseException | None = None
        # A model that nobody can reach any more frees itself.
        self._models: weakref.WeakSet[LoadedModel] = weakref.WeakSet()

    async def __aenter__(self) -> Self:
        if self._engine is not None:
            raise ClosedError("a Runtime can be entered only once; make a new one")
        default_bytes = int(hardware.available_memory() * _DEFAULT_SHARE_OF_MEMORY)
        if (loop := running_loop()) is None:
            raise RuntimeError("a Runtime needs asyncio or trio; in plain code, use moe_sdk.sync")
        self._engine = Engine(
            loop=loop,
            threads=self._threads or default_threads(),
            memory_bytes=self._memory_bytes or default_bytes,
            isa=self._isa,
        )
        self._clock = Clock()
        self._memory = Memory(self._engine, self._clock)
        self._started, self._stopping, self._stopped = anyio.Event(), anyio.Event(), anyio.Event()
        loop.spawn(self._run, "moe_sdk runtime")
        try:
            await self._started.wait()
            await self._devices.open(self._engine, self._indices)
        except BaseException:
            await self._close()
            raise
        return self

    async def _run(self) -> None:
        """A task of its own, so that the opener's task holds no cancel scope and any may close."""
        engine = self._open_engine()
        try:
            async with anyio.create_task_group() as self._tasks:
                self._tasks.start_soon(self._clock.run, name="moe_sdk timers")
                self._tasks.start_soon(engine.deliver_events, name="moe_sdk events")
                self._started.set()
                await self._stopping.wait()
                self._close_models()
                await self._memory.finish_writes()
                await engine.flush()
                await self._devices.close(engine)
                self._tasks.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            # A signal's handler raises in whichever task is running, and that may be ours.
            # asyncio has let it out of the loop already, and a second would cut its cleanup short.
            if (ending := _ending_in(group)) is None or asyncio._get_running_loop() is None:
                self._failure = ending or group
                _pass_on(self._failure)
        finally:
            engine.close()
            self._close_models()
            self._started.set()
            self._stopped.set()

    def _close_models(self) -> None:
        for model in list(self._models):
            model.close()

    def _stop_soon(self) -> None:
        """For a finalizer."""
        self._open_engine().loop.post(self._stopping.set)

    async def _close(self) -> None:
        if self._open_engine().is_inherited or self._stopped.is_set():
            return
        self._close_models()
        self._stopping.set()
        with anyio.CancelScope(shield=True):
            await self._stopped.wait()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._close()
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure from None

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
        prefix_cache: Source | None = None,
        prefix_cache_size: int | str = PREFIX_CACHE_SIZE,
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
        `prefix_cache` is a folder for the state that memory gives up, where later prompts find it.

        Cancelled, the load stops and gives its memory back.
        """
        options = LoadOptions(
            source=source,
            context_length=context_length,
            kv_dtype=kv_dtype,
            prefix_cache=prefix_cache,
            prefix_cache_size=prefix_cache_size,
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


class Loading(Coroutine[Any, Any, Model]):
    """What `load` returns. Await it, or enter it with `async with`."""

    def __init__(self, runtime: Runtime, load: Callable[[], Awaitable[Model]]) -> None:
        self._runtime = runtime
        self._load = load
        self._coroutine: Coroutine[Any, Any, Model] | None = None

    async def __aenter__(self) -> Model:
        await self._runtime.__aenter__()
        try:
            return await self._load()
        except BaseException:
            await self._runtime.__aexit__(None, None, None)
            raise

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._runtime.__aexit__(kind, error, traceback)

    async def _owning_model(self) -> Model:
        model = await self.__aenter__()
        model._close_runtime = self._runtime._close
        weakref.finalize(model._loaded, self._runtime._stop_soon).atexit = False
        return model

    def _begun(self) -> Coroutine[Any, Any, Model]:
        """Made late, since a coroutine that is never awaited gets a warning."""
        self._coroutine = self._coroutine or self._owning_model()
        return self._coroutine

    def __await__(self) -> Generator[Any, None, Model]:
        return self._begun().__await__()

    def send(self, value: Any) -> Any:
        return self._begun().send(value)

    def throw(self, *error: Any) -> Any:
        return self._begun().throw(*error)

    def close(self) -> None:
        self._begun().close()


def load(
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
    prefix_cache: Source | None = None,
    prefix_cache_size: int | str = PREFIX_CACHE_SIZE,
    experts: ExpertMode = "auto",
    expert_cache: int | str | None = None,
    cache_policy: CachePolicy = "frequency",
    io: IoMode = "auto",
    structured_output: bool = False,
    sidecar: Source | None = "auto",
    draft_head: Source | None = "auto",
    adapter: Adapter | None = None,
    on_progress: ProgressCallback | None = None,
) -> Loading:
    """A Runtime with one model in it, with the keywords of `Runtime` and `Runtime.load`.

    With `async with`, the model lives to the end of the block. Awaited, it lives until `aclose`,
    until it is dropped, or until the event loop ends.
    """
    runtime = Runtime(threads, memory, backend, devices, device_memory, isa)
    load = functools.partial(
        runtime.load,
        source,
        context_length=context_length,
        kv_dtype=kv_dtype,
        prefix_cache=prefix_cache,
        prefix_cache_size=prefix_cache_size,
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
    return Loading(runtime, load)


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
    prefix_cache: Source | None = None,
    prefix_cache_size: int | str = PREFIX_CACHE_SIZE,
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
        prefix_cache=prefix_cache,
        prefix_cache_size=prefix_cache_size,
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

"""The owner of the threads, the tasks and the memory budget."""

import os
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from types import TracebackType
from typing import Literal, Self

import anyio
import anyio.abc

from moe_sdk import _arguments, _hardware
from moe_sdk._engine.core import Core
from moe_sdk._errors import BackendError, ClosedError
from moe_sdk._loaded import LoadedModel, load_model
from moe_sdk._model import Model
from moe_sdk._progress import ProgressCallback
from moe_sdk.ir import Adapter

Backend = Literal["cpu", "vulkan", "auto"]
KvDtype = Literal["f16", "bf16", "f32"]

_MOST_THREADS = 1024
# The rest is for the interpreter and the application.
_DEFAULT_SHARE_OF_MEMORY = 0.9


class Runtime:
    """An async context manager in which models are loaded and run.

    `threads` and `memory` default to the cores and memory that are really available, container
    limits included. `memory` is bytes, or text such as "12GiB". `isa` forces one instruction set.

    Leaving it does not wait for readers, which get ClosedError. An exception from the body comes
    out as itself, not in a group.
    """

    def __init__(
        self,
        threads: int | None = None,
        memory: int | str | None = None,
        backend: Backend = "cpu",
        *,
        isa: str | None = None,
    ) -> None:
        if threads is not None:
            threads = _arguments.integer("threads", threads, 1, _MOST_THREADS)
        if _arguments.choice("backend", backend, ("cpu", "vulkan", "auto")) == "vulkan":
            raise BackendError("this build has no Vulkan backend; use backend='cpu'")
        self._threads = threads
        self._memory_bytes = None if memory is None else _arguments.size("memory", memory)
        self._isa = None if isa is None else _arguments.text("isa", isa)
        self._core: Core | None = None
        # A model that nobody can reach any more frees itself.
        self._models: weakref.WeakSet[LoadedModel] = weakref.WeakSet()

    async def __aenter__(self) -> Self:
        if self._core is not None:
            raise ClosedError("a Runtime can be entered only once; make a new one")
        default_bytes = int(_hardware.available_memory() * _DEFAULT_SHARE_OF_MEMORY)
        self._core = Core(
            threads=self._threads or _hardware.usable_cores(),
            memory_bytes=self._memory_bytes or default_bytes,
            isa=self._isa,
        )
        # Shielded, so that the body's own clean-up can still use the engine after a cancel.
        self._events_scope = anyio.CancelScope(shield=True)
        self._tasks: anyio.abc.TaskGroup = await anyio.create_task_group().__aenter__()
        self._tasks.start_soon(self._deliver_events, self._core, name="moe_sdk events")
        return self

    async def _deliver_events(self, core: Core) -> None:
        with self._events_scope:
            await core.deliver_events()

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
                await self._open_core().flush()
        finally:
            self._events_scope.cancel()
            # The task group is not shown the body's exception, so it cannot wrap it in a group,
            # and it is shielded so that a pending cancellation cannot replace that exception.
            self._tasks.cancel_scope.shield = True
            await self._tasks.__aexit__(None, None, None)

    def _open_core(self) -> Core:
        if self._core is None:
            raise ClosedError("the Runtime is not open; use `async with Runtime() as runtime`")
        return self._core

    async def load(
        self,
        source: str | os.PathLike[str],
        *,
        context_length: int | None = None,
        kv_dtype: KvDtype = "f16",
        adapter: Adapter | None = None,
        on_progress: ProgressCallback | None = None,
    ) -> Model:
        """Loads a folder, a .gguf file, a Hub id, or "owner/repo:Q4_K_M".

        `context_length` defaults to the model's own, or as much of it as the budget holds.
        `adapter` replaces the one that the checkpoint's architecture selects. Cancelled, the
        load stops and gives its memory back.
        """
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"source must be a string or a path, not {type(source).__name__}")
        if not os.fspath(source):
            raise ValueError("source must not be empty")
        if context_length is not None:
            context_length = _arguments.integer("context_length", context_length, 2)
        _arguments.choice("kv_dtype", kv_dtype, ("f16", "bf16", "f32"))
        _arguments.callback("on_progress", on_progress)
        if adapter is not None and (isinstance(adapter, type) or not hasattr(adapter, "describe")):
            raise TypeError("adapter must be an instance of a class with a describe() method")
        core = self._open_core()
        core.check_open()
        loaded = await load_model(
            core,
            source,
            context_length=context_length,
            kv_dtype=kv_dtype,
            adapter=adapter,
            on_progress=on_progress,
        )
        self._models.add(loaded)
        return Model(loaded)


@asynccontextmanager
async def load(
    source: str | os.PathLike[str],
    *,
    threads: int | None = None,
    memory: int | str | None = None,
    backend: Backend = "cpu",
    isa: str | None = None,
    context_length: int | None = None,
    kv_dtype: KvDtype = "f16",
    adapter: Adapter | None = None,
    on_progress: ProgressCallback | None = None,
) -> AsyncIterator[Model]:
    """A Runtime with one model in it, with the keywords of `Runtime` and `Runtime.load`."""
    async with Runtime(threads, memory, backend, isa=isa) as runtime:
        yield await runtime.load(
            source,
            context_length=context_length,
            kv_dtype=kv_dtype,
            adapter=adapter,
            on_progress=on_progress,
        )

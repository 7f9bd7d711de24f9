"""Saves and restores sessions, with the files' reads and writes on a worker thread."""

import threading
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TypeVar

import anyio.to_thread

from moe_sdk._base.errors import ClosedError, ContextOverflowError, MemoryBudgetError
from moe_sdk._loader.resources import LoadedModel
from moe_sdk._native import image as images
from moe_sdk._native.image import Image
from moe_sdk._saved import file
from moe_sdk._saved.record import Record, decode, encode
from moe_sdk._scheduler.request import Tenant
from moe_sdk._scheduler.sequence import Sequence, shared_length

_Result = TypeVar("_Result")


async def _off_loop(work: Callable[[Callable[[], None]], _Result]) -> _Result:
    """`work` gets a function that raises once this call has been cancelled."""
    over = threading.Event()

    def check() -> None:
        if over.is_set():
            raise ClosedError("the call was cancelled")

    try:
        return await anyio.to_thread.run_sync(work, check, abandon_on_cancel=True)
    finally:
        over.set()


async def save(model: LoadedModel, record: Record, tenant: Tenant, path: Path) -> None:
    """The history must not change meanwhile."""
    tokens, image = record.history.tokens, None
    async with AsyncExitStack() as stack:
        if (sequence := tenant.sequence) is not None:
            stack.enter_context(model.pressure.holding())
            taken = images.taken(model.native, sequence, shared_length(sequence.tokens, tokens))
            image = await stack.enter_async_context(taken)

        def write(check: Callable[[], None]) -> None:
            contents = file.Contents(tokens=tokens, record=encode(record), image=image)
            file.write(path, model.identity, contents, check)

        await _off_loop(write)


def _read(model: LoadedModel, path: Path) -> tuple[file.Saved, Record]:
    saved = file.read(path, model.identity)
    try:
        record = decode(model, saved.record, saved.tokens)
    except (LookupError, TypeError, ValueError) as error:
        raise file.damaged(path) from error
    needed = len(saved.tokens) + (not record.history.accepted_reply.finished)
    if needed > model.plan.context_length:
        raise ContextOverflowError(
            f"{path}: needs a context of {needed} tokens, and the model has one of "
            f"{model.plan.context_length}; load it with a larger context_length or memory"
        )
    return saved, record


async def _memory_for(
    model: LoadedModel, saved: file.Saved, sequence: Sequence, stack: AsyncExitStack
) -> Image | None:
    """None if the state is of no use, or only active sessions could make room for it."""
    evictions = 1
    while saved.outline and saved.tokens:
        try:
            given = images.given(model.native, sequence, saved.tokens, saved.outline)
            image = await stack.enter_async_context(given)
        except ValueError:
            break
        except MemoryBudgetError:
            if not model.pressure.evict_unused(evictions):
                break
            evictions *= 2
        else:
            return image if image.size_bytes == saved.state.size_bytes else None
    return None


async def restore(model: LoadedModel, path: Path, tenant: Tenant) -> Record:
    """Gives the tenant the file's state, if it can."""
    saved, record = await _off_loop(lambda _: _read(model, path))
    states = model.scheduler.states
    states.collect()
    # No other session may see it until it is whole, and known to be sound.
    sequence = states.new(shares=False)
    with model.pressure.holding():
        try:
            async with AsyncExitStack() as stack:
                image = await _memory_for(model, saved, sequence, stack)
                whole = await _off_loop(lambda check: saved.read_state(image, check))
            if whole and image is not None:
                copy = states.new(shares=True, source=sequence, length=len(sequence.tokens))
                copy.prompt_length = record.history.accepted_reply.first_position
                states.give(tenant, copy)
        finally:
            states.release(sequence)
    model.native.check_open()
    return record

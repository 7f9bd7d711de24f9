"""Saves and restores sessions, with the files' reads and writes on a worker thread."""

import dataclasses
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path

import orjson

from moe_sdk._base.concurrency import off_loop
from moe_sdk._base.errors import ContextOverflowError, MemoryBudgetError
from moe_sdk._loader.resources import LoadedModel
from moe_sdk._native import image as images
from moe_sdk._native.image import Image
from moe_sdk._saved import file
from moe_sdk._saved.other_models import from_text, has_same_tokens
from moe_sdk._saved.record import Record, decode, encode
from moe_sdk._scheduler.request import Slot
from moe_sdk._scheduler.sequence import Sequence
from moe_sdk._types.tokens import common_prefix_length

_log = logging.getLogger(__name__)


async def save(model: LoadedModel, record: Record, slot: Slot, path: Path) -> None:
    """The history must not change meanwhile."""
    tokens, image = record.history.tokens, None
    async with AsyncExitStack() as stack:
        if (sequence := slot.sequence) is not None:
            stack.enter_context(model.memory.open_image(model.scheduler.cache))
            length = common_prefix_length(sequence.tokens, tokens)
            opened = images.for_reading(model.native, sequence.handle, length)
            image = await stack.enter_async_context(opened)

        def write(check: Callable[[], None]) -> None:
            contents = file.Contents(tokens=tokens, record=encode(record), image=image)
            file.write(path, model.identity, contents, check)

        await off_loop(write)


def _decoded(model: LoadedModel, saved: file.Saved, *, strict: bool) -> Record:
    fields, limit = orjson.loads(saved.record), model.plan.context_length
    if saved.has_same_weights or has_same_tokens(model, fields):
        record = decode(model, fields, saved.tokens)
        needed = len(saved.tokens) + (not record.history.accepted_reply.finished)
        if needed <= limit:
            return record
        if strict or not record.history.is_chat:
            raise ContextOverflowError(
                f"{saved.path}: needs a context of {needed} tokens, and the model has one of "
                f"{limit}; load it with a larger context_length or memory"
                + ", or restore it with strict=False"
                * bool(record.history.is_chat),
                tokens=needed,
                limit=limit,
            )
    return from_text(model, saved.path, orjson.loads(saved.record))


def _read(model: LoadedModel, path: Path, *, strict: bool) -> tuple[file.Saved, Record]:
    saved = file.read(path, model.identity, strict=strict)
    try:
        record = _decoded(model, saved, strict=strict)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise file.damaged(path) from error
    if record.history.tokens != saved.tokens:
        saved = dataclasses.replace(saved, outline=saved.outline[:0])
    return saved, record


async def _memory_for(
    model: LoadedModel, saved: file.Saved, sequence: Sequence, stack: AsyncExitStack
) -> Image | None:
    """None if the state is of no use, or only active sessions could make room for it."""
    if not (saved.outline and saved.tokens):
        return None
    await model.memory.make_room(saved.state.size_bytes)
    try:
        opened = images.for_writing(model.native, sequence.handle, saved.tokens, saved.outline)
        image = await stack.enter_async_context(opened)
    except (ValueError, MemoryBudgetError) as error:
        _log.info("%s: its tokens will be evaluated again: %s", saved.path, error)
        return None
    if image.size_bytes != saved.state.size_bytes:
        _log.info("%s: its tokens will be evaluated again: the state has another size", saved.path)
        return None
    return image


async def restore(model: LoadedModel, path: Path, slot: Slot, *, strict: bool) -> Record:
    """Gives the slot the file's state, if it can."""
    saved, record = await off_loop(lambda _: _read(model, path, strict=strict))
    cache = model.scheduler.cache
    cache.collect()
    # No other session may see it until it is whole, and known to be sound.
    sequence = cache.create(public=False)
    with model.memory.open_image(cache):
        try:
            async with AsyncExitStack() as stack:
                image = await _memory_for(model, saved, sequence, stack)
                whole = await off_loop(lambda check: saved.read_state(image, check))
            if whole and image is not None:
                cache.record(sequence, image.report, saved.tokens)
                outline = images.Outline.of(saved.outline)
                sequence.regular_from = outline.regular_from(model.native.footprint)
                copy = cache.create(public=True, source=sequence, length=len(sequence.tokens))
                copy.prompt_length = record.history.accepted_reply.first_position
                cache.assign(slot, copy)
        finally:
            cache.release(sequence)
    model.native.check_open()
    return record

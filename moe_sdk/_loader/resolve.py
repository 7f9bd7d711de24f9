"""Finds a model's files, and compiles their headers into a program. No weight is read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from moe_sdk._base.concurrency import in_daemon_thread
from moe_sdk._base.errors import ModelFileError, MoeError
from moe_sdk._base.progress import ProgressCallback
from moe_sdk._checkpoints import hub
from moe_sdk._checkpoints.checkpoint import Checkpoint
from moe_sdk._checkpoints.hub import Place
from moe_sdk._checkpoints.source import open_checkpoint
from moe_sdk._compiler import heads
from moe_sdk._compiler.adapters import check_settings, describe
from moe_sdk._compiler.binding import Program, bind
from moe_sdk._sidecar.reader import Sidecar, open_sidecar
from moe_sdk._text.assets import TextAssets, read_assets
from moe_sdk._types.load_options import LoadOptions
from moe_sdk.ir import Adapter


@dataclass(frozen=True, kw_only=True, slots=True)
class Compiled:
    checkpoint: Checkpoint
    head_checkpoint: Checkpoint | None
    heads_seen: tuple[str, ...]
    program: Program
    sidecar: Sidecar | None
    assets: TextAssets


@dataclass(frozen=True, slots=True)
class Places:
    model: Place
    head: Place | None
    head_is_optional: bool = False
    """It is the MTP file beside the model, which nobody named."""

    @property
    def are_local(self) -> bool:
        return self.model.remote is None and (self.head is None or self.head.remote is None)


def open_model(place: Place, adapter: Adapter | None) -> Checkpoint:
    """Each header on the Hub costs a request, so the settings get their say first."""
    if place.remote is None:
        return open_checkpoint(place.path)
    return open_checkpoint(place.path, place.opened, lambda each: check_settings(each, adapter))


def _bound(checkpoint: Checkpoint, adapter: Adapter | None) -> Program:
    try:
        return bind(describe(checkpoint, adapter), checkpoint)
    except MoeError:
        if not heads.is_only_a_head(checkpoint):
            raise
    raise ModelFileError(
        f"{checkpoint.config_file}: holds only a draft head; load the model that it goes with, and "
        "pass this as draft_head"
    )


def _add_head(
    program: Program, checkpoint: Checkpoint, places: Places, options: LoadOptions
) -> tuple[Program, Checkpoint | None]:
    if options.draft_head is None:
        return heads.without_head(program, "it was loaded with draft_head=None"), None
    place, is_optional = places.head, places.head_is_optional
    if place is None or (is_optional and program.model.draft_head is not None):
        return heads.with_own_head(program, checkpoint), None
    try:
        other = open_checkpoint(place.path, place.opened)
        return heads.with_other_head(program, other), other
    except MoeError as error:
        if not is_optional:
            raise
        return heads.leaving_out(program, error), None


def _compile(places: Places, options: LoadOptions) -> Compiled:
    checkpoint = open_model(places.model, options.adapter)
    program = _bound(checkpoint, options.adapter)
    model = program.model
    if options.context_length is not None and options.context_length > model.context_length:
        raise ValueError(
            f"context_length is {options.context_length}, but the model was made for at most "
            f"{model.context_length} tokens"
        )
    sidecar = open_sidecar(program, options.sidecar)
    program = sidecar.program if sidecar else program
    program, head_checkpoint = _add_head(program, checkpoint, places, options)
    return Compiled(
        checkpoint=checkpoint,
        head_checkpoint=head_checkpoint,
        heads_seen=tuple(sorted(places.model.heads)),
        program=program,
        sidecar=sidecar,
        assets=read_assets(checkpoint, model),
    )


def _head_beside(model: Place, wanted: str) -> str | None:
    """By its file's name, or by its kind."""
    prefixes = (f"{wanted.lower()}-", f"{wanted.lower()}_")
    for name in model.heads:
        file = PurePosixPath(name).name
        if wanted in (name, file) or file.lower().startswith(prefixes):
            return name
    return None


@contextmanager
def _doing_without() -> Iterator[None]:
    try:
        yield
    except ModelFileError as error:
        heads.warn_left_out(error)


async def locate(options: LoadOptions, on_progress: ProgressCallback | None) -> Places:
    """No weights are downloaded."""
    model, head = await hub.locate(options.source, on_progress), options.draft_head
    if head is None:
        return Places(model, None)
    if head != "auto":
        is_name = isinstance(head, str) and not await in_daemon_thread(
            lambda: os.path.lexists(head)
        )
        name = _head_beside(model, os.fspath(head)) if is_name else None
        try:
            return Places(model, await hub.locate(model.heads[name] if name else head, on_progress))
        except ModelFileError as error:
            if name or not model.heads:
                raise
            beside = ", ".join(sorted(model.heads))
            raise ModelFileError(f"{error}; the heads beside the model are {beside}") from error
    if name := _head_beside(model, "mtp"):
        with _doing_without():
            return Places(
                model, await hub.locate(model.heads[name], on_progress), head_is_optional=True
            )
    return Places(model, None)


async def fetch_weights(places: Places, on_progress: ProgressCallback | None) -> Places:
    model = await hub.fetch_weights(places.model, on_progress)
    if places.head is not None:
        with _doing_without() if places.head_is_optional else nullcontext():
            return replace(
                places, model=model, head=await hub.fetch_weights(places.head, on_progress)
            )
    return Places(model, None)


async def compile_model(places: Places, options: LoadOptions) -> Compiled:
    return await in_daemon_thread(lambda: _compile(places, options))

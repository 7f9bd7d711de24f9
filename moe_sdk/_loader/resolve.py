"""Finds a model's files, and compiles their headers into a program. No weight is read."""

from dataclasses import dataclass

from moe_sdk._base.concurrency import in_daemon_thread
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
    program: Program
    sidecar: Sidecar | None
    assets: TextAssets


@dataclass(frozen=True, slots=True)
class Places:
    model: Place
    head: Place | None

    @property
    def are_local(self) -> bool:
        return self.model.remote is None and (self.head is None or self.head.remote is None)


def open_model(place: Place, adapter: Adapter | None) -> Checkpoint:
    """Each header on the Hub costs a request, so the settings get their say first."""
    if place.remote is None:
        return open_checkpoint(place.path)
    return open_checkpoint(place.path, place.opened, lambda each: check_settings(each, adapter))


def _compile(places: Places, options: LoadOptions) -> Compiled:
    checkpoint, head_place = open_model(places.model, options.adapter), places.head
    model = describe(checkpoint, options.adapter)
    if options.context_length is not None and options.context_length > model.context_length:
        raise ValueError(
            f"context_length is {options.context_length}, but the model was made for at most "
            f"{model.context_length} tokens"
        )
    program = bind(model, checkpoint)
    sidecar = open_sidecar(program, options.sidecar)
    program = sidecar.program if sidecar else program
    head_checkpoint = open_checkpoint(head_place.path, head_place.opened) if head_place else None
    if head_checkpoint is not None:
        program = heads.with_other_head(program, head_checkpoint)
    elif options.draft_head is None:
        program = heads.without_head(program, "it was loaded with draft_head=None")
    else:
        program = heads.with_own_head(program, checkpoint)
    return Compiled(
        checkpoint=checkpoint,
        head_checkpoint=head_checkpoint,
        program=program,
        sidecar=sidecar,
        assets=read_assets(checkpoint, model),
    )


async def locate(options: LoadOptions, on_progress: ProgressCallback | None) -> Places:
    """No weights are downloaded."""
    model, head = await hub.locate(options.source, on_progress), options.draft_head
    return Places(
        model, None if head is None or head == "auto" else await hub.locate(head, on_progress)
    )


async def fetch_weights(places: Places, on_progress: ProgressCallback | None) -> Places:
    model = await hub.fetch_weights(places.model, on_progress)
    return Places(model, places.head and await hub.fetch_weights(places.head, on_progress))


async def compile_model(places: Places, options: LoadOptions) -> Compiled:
    return await in_daemon_thread(lambda: _compile(places, options))

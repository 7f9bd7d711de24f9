"""Finds a model's files, and compiles their headers into a program. No weight is read."""

import functools
from dataclasses import dataclass

from moe_sdk._base.concurrency import in_daemon_thread
from moe_sdk._base.progress import ProgressCallback
from moe_sdk._checkpoints import hub
from moe_sdk._checkpoints.checkpoint import Checkpoint
from moe_sdk._checkpoints.source import Place, open_checkpoint
from moe_sdk._compiler import heads
from moe_sdk._compiler.adapters import describe
from moe_sdk._compiler.binding import Program, bind
from moe_sdk._sidecar.reader import Sidecar, open_sidecar
from moe_sdk._text.assets import TextAssets, read_assets
from moe_sdk._types.load_options import LoadOptions


@dataclass(frozen=True, kw_only=True, slots=True)
class Compiled:
    checkpoint: Checkpoint
    head_checkpoint: Checkpoint | None
    program: Program
    sidecar: Sidecar | None
    assets: TextAssets


def _compile(where: Place, head_place: Place | None, options: LoadOptions) -> Compiled:
    checkpoint = open_checkpoint(where.path, where.opened)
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


async def compile_model(
    options: LoadOptions, on_progress: ProgressCallback | None, *, headers_only: bool
) -> Compiled:
    """With `headers_only`, no weights are downloaded."""
    locate = functools.partial(hub.locate, on_progress=on_progress, headers_only=headers_only)
    where, head = await locate(options.source), options.draft_head
    head_place = None if head is None or head == "auto" else await locate(head)
    return await in_daemon_thread(lambda: _compile(where, head_place, options))

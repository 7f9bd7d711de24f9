"""Adds a draft head to a program: the model's own, or one from a checkpoint of its own."""

import logging
from dataclasses import replace

from moe_sdk._base.errors import ModelFileError, MoeError
from moe_sdk._checkpoints.checkpoint import Checkpoint
from moe_sdk._compiler.adapters import describe_head
from moe_sdk._compiler.binding import Program, bind_weights, files_of
from moe_sdk.ir import BlockHead, DraftHead

_log = logging.getLogger(__name__)


def without_head(program: Program, reason: str) -> Program:
    model = replace(program.model, draft_head=None)
    return replace(program, model=model, head_tensors={}, why_no_head=reason)


def _with_head(
    program: Program, head: DraftHead, checkpoint: Checkpoint, skipped: list[str]
) -> Program:
    layers = len(program.model.layers)
    if isinstance(head, BlockHead) and not set(head.taps) <= set(range(layers)):
        raise ModelFileError(
            f"{checkpoint.config_file}: the draft head reads a layer that the model, with its "
            f"{layers}, does not have"
        )
    shapes = head._shapes(program.model._sizes())
    return replace(
        program,
        model=replace(program.model, draft_head=head),
        files=list(dict.fromkeys([*program.files, *files_of(checkpoint)])),
        head_tensors=bind_weights(checkpoint, shapes, skipped, "a draft head"),
    )


def with_own_head(program: Program, checkpoint: Checkpoint) -> Program:
    """A head that cannot be used is left out, since the model is whole without it."""
    if program.model.draft_head is None:
        return without_head(program, f"{program.config_file}: the checkpoint has none")
    try:
        return _with_head(program, program.model.draft_head, checkpoint, ["*"])
    except MoeError as error:
        _log.warning("the model's draft head is left out: %s", error)
        return without_head(program, str(error))


def with_other_head(program: Program, checkpoint: Checkpoint) -> Program:
    return _with_head(program, describe_head(checkpoint), checkpoint, [])

"""Adds a draft head to a program: the model's own, or one from a checkpoint of its own."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace

from moe_sdk._base.errors import ModelFileError, MoeError
from moe_sdk._checkpoints.checkpoint import Checkpoint
from moe_sdk._compiler.adapters import describe_head
from moe_sdk._compiler.binding import Program, bind_weights, files_of
from moe_sdk.ir import DraftHead, EagleHead, HeadTarget, ModelIR, MtpHead

_log = logging.getLogger(__name__)


def without_head(program: Program, reason: str) -> Program:
    model = replace(program.model, draft_head=None)
    return replace(program, model=model, head_tensors={}, why_no_head=reason)


def warn_left_out(error: MoeError) -> None:
    _log.warning("the model's draft head is left out: %s", error)


def leaving_out(program: Program, error: MoeError) -> Program:
    """For a head that was not asked for by name, since the model is whole without it."""
    warn_left_out(error)
    return without_head(program, str(error))


def _for_another_model(checkpoint: Checkpoint, cause: str) -> ModelFileError:
    return ModelFileError(
        f"{checkpoint.config_file}: the draft head was made for another model: {cause}"
    )


def _as_target(model: ModelIR) -> HeadTarget:
    return HeadTarget(
        hidden_size=model.hidden_size,
        vocabulary_size=model.vocabulary_size,
        layer_count=len(model.layers),
    )


def _check_target(checkpoint: Checkpoint, target: HeadTarget, model: ModelIR) -> None:
    for name, actual in asdict(_as_target(model)).items():
        if (stated := getattr(target, name)) not in (None, actual):
            raise _for_another_model(checkpoint, f"{name} is {stated} there, and {actual} here")


def _with_head(
    program: Program, head: DraftHead, checkpoint: Checkpoint, skipped: Sequence[str]
) -> Program:
    layers = len(program.model.layers)
    if isinstance(head, EagleHead) and not head.taps:
        head = replace(head, taps=[1, layers // 2 - 1, layers - 4])
    if not isinstance(head, MtpHead):
        _check_target(checkpoint, head.target, program.model)
        if not set(head.taps) <= set(range(-1, layers)):
            cause = f"it reads a layer that this one, with its {layers}, does not have"
            raise _for_another_model(checkpoint, cause)
    shapes = head._shapes(program.model._sizes())
    return replace(
        program,
        model=replace(program.model, draft_head=head),
        files=list(dict.fromkeys([*program.files, *files_of(checkpoint)])),
        head_tensors=bind_weights(checkpoint, shapes, skipped, "a draft head"),
    )


def is_only_a_head(checkpoint: Checkpoint) -> bool:
    try:
        described = describe_head(checkpoint)
    except MoeError:
        return False
    # An MTP file has its model's settings, and none of its layers.
    has_layers = checkpoint.format != "gguf" or any("blk.0." in each for each in checkpoint.tensors)
    return not (isinstance(described, ModelIR) and has_layers)


def with_own_head(program: Program, checkpoint: Checkpoint) -> Program:
    if program.model.draft_head is None:
        return without_head(program, f"{program.config_file}: the checkpoint has none")
    try:
        return _with_head(program, program.model.draft_head, checkpoint, ["*"])
    except MoeError as error:
        return leaving_out(program, error)


def with_other_head(program: Program, checkpoint: Checkpoint) -> Program:
    described = describe_head(checkpoint)
    if not isinstance(described, ModelIR):
        skipped = () if isinstance(described, MtpHead) else described.skipped
        return _with_head(program, described, checkpoint, skipped)
    _check_target(checkpoint, _as_target(described), program.model)
    assert described.draft_head is not None
    return _with_head(program, described.draft_head, checkpoint, ["*"])

"""Resolves each weight of a ModelIR to bytes of a file, checking every shape on the way."""

import fnmatch
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from moe_sdk._base.errors import ModelFileError, UnsupportedModelError
from moe_sdk._checkpoints.checkpoint import Checkpoint, Tensor
from moe_sdk._compiler.scales import as_weights, factor_of, grid_of
from moe_sdk.ir import Mixture, ModelIR, Weight
from moe_sdk.ir._weights import ANY_ROWS, Shapes


@dataclass(frozen=True, kw_only=True, slots=True)
class Program:
    model: ModelIR
    config_file: Path
    files: Sequence[Path]
    tensors: Mapping[Weight, Tensor]
    """Each is a matrix or a vector, and contiguous in its file."""
    sidecar: Path | None = None
    head_tensors: Mapping[Weight, Tensor] = field(default_factory=dict)
    """Kept apart from `tensors`, since a head from another checkpoint may reuse their names."""
    why_no_head: str = ""

    def mixtures(self) -> dict[int, Mixture]:
        """The MoE blocks, by the number of their layer."""
        return {
            number: block
            for number, layer in enumerate(self.model.layers)
            for block in layer._in_full()._blocks()
            if isinstance(block, Mixture)
        }


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _select(tensor: Tensor, weight: Weight, shape: tuple[int, ...]) -> Tensor:
    """The part of `tensor` that `weight` names. `shape` is in the order of the file."""
    first, total = weight.rows or (0, shape[0])
    needed = (total, *shape[1:])
    index = weight.index or 0
    stacked = weight.index is not None
    items = tensor.shape[0] if stacked and tensor.shape else 1
    stored = tensor.shape[stacked:]
    same = stored == needed or _squeezed(stored) == _squeezed(needed)
    same = same or (math.prod(stored),) == needed  # a GGUF folds some vectors into rows
    if not (same and 0 <= index < items and 0 <= first <= total - shape[0]):
        wanted = f"item {index} of a stack of {list(needed)}" if stacked else list(needed)
        raise ModelFileError(
            f"{tensor.file}: tensor {tensor.name} has the shape {list(tensor.shape)}, but the "
            f"model's settings call for {wanted}"
        )
    kind = tensor.format
    skipped = (index * total + first) * math.prod(shape[1:])
    offset = tensor.offset + skipped // kind.block_weights * kind.block_bytes
    name = f"{tensor.name}[{index}]" if stacked else tensor.name
    return Tensor(name, kind, shape, tensor.file, offset, None, weight.transposed)


def _resolve(checkpoint: Checkpoint, weight: Weight, shape: tuple[int, ...]) -> Tensor:
    try:
        stored = checkpoint.tensors[weight.name]
        scales = None if weight.scales is None else checkpoint.tensors[weight.scales]
        factor_name = weight.factor or weight.divisor
        factor = checkpoint.tensors[factor_name] if factor_name else None
    except KeyError as error:
        raise ModelFileError(
            f"{checkpoint.config_file}: the model needs the tensor {error.args[0]}, which its "
            "files do not hold"
        ) from None
    if shape[0] == ANY_ROWS:
        shape = (*stored.shape[:1], *shape[1:])
    if weight.transposed:
        shape = shape[::-1]
    if scales is None and factor is None:
        return _select(stored, weight, shape)
    if len(shape) != 2:
        raise UnsupportedModelError(
            f"{checkpoint.config_file}: tensor {weight.name} has scales, but is not a matrix"
        )
    whole = as_weights(stored, scales, weight) if scales else stored
    selected = _select(whole, weight, shape)
    selected.scales = grid_of(whole, scales, weight) if scales else None
    selected.factor = factor_of(whole, factor, weight) if factor else None
    return selected


def bind_weights(
    checkpoint: Checkpoint, shapes: Shapes, skipped: Sequence[str], whole: str
) -> dict[Weight, Tensor]:
    tensors = {weight: _resolve(checkpoint, weight, shape) for weight, shape in shapes}

    # A tensor that nothing reads usually means maths that the adapter does not know about.
    read = {
        name for each in tensors for name in (each.name, each.scales, each.factor, each.divisor)
    }
    pattern = re.compile("|".join(map(fnmatch.translate, skipped)) or "(?!)")
    if unread := [name for name in checkpoint.tensors.keys() - read if not pattern.match(name)]:
        raise UnsupportedModelError(
            f"{checkpoint.tensors[min(unread)].file}: tensor {min(unread)} has no place in "
            f"{whole}, so this variant is not supported"
        )
    return tensors


def files_of(checkpoint: Checkpoint) -> list[Path]:
    return list(dict.fromkeys(tensor.file for tensor in checkpoint.tensors.values()))


def bind(model: ModelIR, checkpoint: Checkpoint) -> Program:
    """Binds the model without its draft head."""
    tensors = bind_weights(checkpoint, model._shapes(), model.skipped, f"a {model.family} model")
    files = files_of(checkpoint)
    return Program(model=model, config_file=checkpoint.config_file, files=files, tensors=tensors)

"""Resolves each weight of a ModelIR to bytes of a file, checking every shape on the way."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from moe_sdk._checkpoints.checkpoint import Checkpoint, Tensor
from moe_sdk._errors import ModelFileError, UnsupportedModelError
from moe_sdk.ir import ModelIR, Weight


@dataclass(frozen=True, kw_only=True, slots=True)
class Program:
    model: ModelIR
    config_file: Path
    tensors: Mapping[Weight, Tensor]
    """Each is a matrix or a vector, and contiguous in its file."""


def _select(tensor: Tensor, weight: Weight, shape: tuple[int, ...]) -> Tensor:
    part, parts = weight.part
    needed = (shape[0] * parts, *shape[1:])
    index = weight.index or 0
    stacked = weight.index is not None
    items = tensor.shape[0] if stacked and tensor.shape else 1
    if tensor.shape[stacked:] != needed or not (0 <= index < items and 0 <= part < parts):
        wanted = f"item {index} of a stack of {list(needed)}" if stacked else list(needed)
        raise ModelFileError(
            f"{tensor.file}: tensor {tensor.name} has the shape {list(tensor.shape)}, but the "
            f"model's settings call for {wanted}"
        )
    piece = replace(tensor, name=f"{tensor.name}[{index}]" if stacked else tensor.name, shape=shape)
    return replace(piece, offset=tensor.offset + (index * parts + part) * piece.size_bytes)


def bind(model: ModelIR, checkpoint: Checkpoint) -> Program:
    tensors = {}
    for weight, shape in model._shapes():
        if weight.name not in checkpoint.tensors:
            raise ModelFileError(
                f"{checkpoint.config_file}: the model needs the tensor {weight.name}, which its "
                "files do not hold"
            )
        tensors[weight] = _select(checkpoint.tensors[weight.name], weight, shape)

    # A tensor that nothing reads usually means maths that the adapter does not know about.
    for name in sorted(checkpoint.tensors.keys() - {weight.name for weight in tensors}):
        if not any(fnmatchcase(name, pattern) for pattern in model.skipped):
            raise UnsupportedModelError(
                f"{checkpoint.tensors[name].file}: tensor {name} has no place in a "
                f"{model.family} model, so this variant is not supported"
            )
    return Program(model=model, config_file=checkpoint.config_file, tensors=tensors)

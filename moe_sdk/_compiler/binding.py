"""Resolves each weight of a ModelIR to bytes of a file, checking every shape on the way.

In safetensors, FP8, INT8 and MXFP4 matrices have their scales in a tensor of their own. The types
of the two tensors tell the format, and the shape of the scales tells their tiles.
"""

import fnmatch
import functools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from moe_sdk._base.errors import ModelFileError, UnsupportedModelError
from moe_sdk._checkpoints.checkpoint import Checkpoint, ScaleGrid, Tensor
from moe_sdk._checkpoints.formats import StoredFormat
from moe_sdk.ir import Mixture, ModelIR, Weight
from moe_sdk.ir._weights import ANY_ROWS, Shapes

_MXFP4 = StoredFormat("MXFP4", 32, 16)
_FP8 = StoredFormat("FP8", 1, 1)
_INT8 = StoredFormat("INT8", 1, 1)
_FP8_TILE = 128
_SCALE_FORMATS = {"F32": "F32", "F16": "F16", "BF16": "BF16", "U8": "E8M0", "F8_E8M0": "E8M0"}


@functools.lru_cache(64)
def _tiles(kind: str, rows: int, columns: int) -> dict[tuple[int, ...], tuple[int, int]]:
    """For each shape that the scales may have, the rows of a tile and the columns of the grid."""
    if kind == _MXFP4.name:
        return {(rows, columns // _MXFP4.block_weights): (1, columns // _MXFP4.block_weights)}
    tiles: dict[tuple[int, ...], tuple[int, int]] = dict.fromkeys([(), (1,), (1, 1)], (rows, 1))
    tiles[rows,] = tiles[rows, 1] = (1, 1)
    if kind == _FP8.name:
        grid = (-(-rows // _FP8_TILE), -(-columns // _FP8_TILE))
        tiles[grid] = (_FP8_TILE, grid[1])
    return tiles


def _as_weights(codes: Tensor, scales: Tensor, weight: Weight) -> Tensor:
    """`codes`, with the format and the shape of the weights that they stand for."""
    stored, encoding = codes.format.name, _SCALE_FORMATS.get(scales.format.name)
    if stored in ("U8", "I8") and encoding == "E8M0":
        # A row is [columns / 2] or [columns / 32, 16].
        outer = 1 if weight.index is None else 2
        kind, shape = _MXFP4, (*codes.shape[:outer], 2 * math.prod(codes.shape[outer:]))
    elif stored in ("F8_E4M3", "I8") and encoding is not None:
        kind, shape = _INT8 if stored == "I8" else _FP8, codes.shape
    else:
        raise UnsupportedModelError(
            f"{codes.file}: tensor {codes.name} is {stored} with {scales.format.name} scales, for "
            "which there is no kernel; choose another quantization"
        )
    return Tensor(codes.name, kind, shape, codes.file, codes.offset)


def _grid_of(whole: Tensor, scales: Tensor, weight: Weight) -> ScaleGrid:
    """The scales of the part of `whole` that `weight` takes."""
    *stack, rows, columns = whole.shape
    tiles = _tiles(whole.format.name, rows, columns)
    shape = scales.shape[len(stack) :]
    if list(scales.shape[: len(stack)]) != stack or shape not in tiles:
        raise UnsupportedModelError(
            f"{scales.file}: tensor {scales.name} has the shape {list(scales.shape)}, and the "
            f"scales of a {rows} by {columns} matrix in {whole.format.name} can be "
            f"{' or '.join(str([*stack, *known]) for known in tiles)}"
        )
    offset = scales.offset + (weight.index or 0) * scales.size_bytes // math.prod(stack)
    first_row = weight.rows[0] if weight.rows else 0
    return ScaleGrid(
        _SCALE_FORMATS[scales.format.name], scales.file, offset, *tiles[shape], first_row
    )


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
        blocks = enumerate(layer.feed_forward for layer in self.model.layers)
        return {number: block for number, block in blocks if isinstance(block, Mixture)}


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
    except KeyError as error:
        raise ModelFileError(
            f"{checkpoint.config_file}: the model needs the tensor {error.args[0]}, which its "
            "files do not hold"
        ) from None
    if shape[0] == ANY_ROWS:
        shape = (*stored.shape[:1], *shape[1:])
    if weight.transposed:
        shape = shape[::-1]
    if scales is None:
        return _select(stored, weight, shape)
    if len(shape) != 2:
        raise UnsupportedModelError(
            f"{checkpoint.config_file}: tensor {weight.name} has scales, but is not a matrix"
        )
    whole = _as_weights(stored, scales, weight)
    selected = _select(whole, weight, shape)
    selected.scales = _grid_of(whole, scales, weight)
    return selected


def bind_weights(
    checkpoint: Checkpoint, shapes: Shapes, skipped: Sequence[str], whole: str
) -> dict[Weight, Tensor]:
    tensors = {weight: _resolve(checkpoint, weight, shape) for weight, shape in shapes}

    # A tensor that nothing reads usually means maths that the adapter does not know about.
    read = {name for weight in tensors for name in (weight.name, weight.scales)}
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

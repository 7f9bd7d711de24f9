"""Matrices whose scales lie in a tensor of their own: FP8, INT8, and MXFP4 in safetensors.

The types of the two tensors tell the format, and the shape of the scales tells their tiles.
"""

import functools
import math

from moe_sdk._base.errors import UnsupportedModelError
from moe_sdk._checkpoints.checkpoint import ScaleGrid, Tensor
from moe_sdk._checkpoints.formats import StoredFormat
from moe_sdk.ir import Weight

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


def as_weights(codes: Tensor, scales: Tensor, weight: Weight) -> Tensor:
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


def grid_of(whole: Tensor, scales: Tensor, weight: Weight) -> ScaleGrid:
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

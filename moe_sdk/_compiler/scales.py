"""Matrices whose scales are in tensors of their own.

In safetensors, the types of the codes and of the scales tell the format, and the shape of the
scales tells their tiles. NVFP4 has one more factor for the whole matrix, in a GGUF too.
"""

import functools
import math

from moe_sdk._base.errors import UnsupportedModelError
from moe_sdk._checkpoints.checkpoint import ScaleGrid, Tensor
from moe_sdk._checkpoints.formats import StoredFormat
from moe_sdk.ir import Weight

_MXFP4 = StoredFormat("MXFP4", 32, 16)
_NVFP4 = StoredFormat("NVFP4", 64, 32)
_FP8 = StoredFormat("FP8", 1, 1)
_INT8 = StoredFormat("INT8", 1, 1)
_FLOATS = ("F32", "F16", "BF16")
_ENCODINGS = {"U8": "E8M0", "F8_E8M0": "E8M0", "F8_E4M3": "E4M3"} | {each: each for each in _FLOATS}
# By the type of the codes and the encoding of the scales.
_FORMATS = {
    **{("F8_E4M3", each): _FP8 for each in (*_FLOATS, "E8M0")},
    **{("I8", each): _INT8 for each in _FLOATS},
    **dict.fromkeys([("U8", "E8M0"), ("I8", "E8M0")], _MXFP4),
    **dict.fromkeys([("I32", "F16"), ("I32", "F32")], StoredFormat("INT4_F32", 32, 16)),
    ("I32", "BF16"): StoredFormat("INT4", 32, 16),
    ("U8", "E4M3"): _NVFP4,
}
_FP8_TILE = 128
_INT4_GROUPS = (32, 64, 128, 256)


@functools.lru_cache(64)
def _tiles(kind: str, rows: int, columns: int) -> dict[tuple[int, ...], tuple[int, int]]:
    """For each shape that the scales may have, the rows of a tile and the columns of the grid."""
    if size := {"MXFP4": 32, "NVFP4": 16}.get(kind):
        return {(rows, columns // size): (1, columns // size)}
    tiles: dict[tuple[int, ...], tuple[int, int]] = dict.fromkeys([(), (1,), (1, 1)], (rows, 1))
    tiles[rows,] = tiles[rows, 1] = (1, 1)
    if kind == "FP8":
        grid = (-(-rows // _FP8_TILE), -(-columns // _FP8_TILE))
        tiles[grid] = (_FP8_TILE, grid[1])
    elif kind.startswith("INT4"):
        counts = (columns // size for size in _INT4_GROUPS if not columns % size)
        tiles |= {(rows, count): (1, count) for count in counts}
    return tiles


def as_weights(codes: Tensor, scales: Tensor, weight: Weight) -> Tensor:
    """`codes`, with the format and the shape of the weights that they stand for."""
    kind = _FORMATS.get((codes.format.name, _ENCODINGS.get(scales.format.name, "")))
    if kind is None:
        raise UnsupportedModelError(
            f"{codes.file}: tensor {codes.name} is {codes.format.name} with {scales.format.name} "
            "scales, for which there is no kernel; choose another quantization"
        )
    shape = codes.shape
    if kind.block_weights > 1:  # a row is a run of bytes, in however many dimensions
        outer = 1 if weight.index is None else 2
        shape = (*shape[:outer], 2 * codes.format.block_bytes * math.prod(shape[outer:]))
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
    return ScaleGrid(_ENCODINGS[scales.format.name], scales.file, offset, *tiles[shape], first_row)


def factor_of(whole: Tensor, factor: Tensor, weight: Weight) -> ScaleGrid:
    """The factor of the part of `whole` that `weight` takes. A stack may have one for each item."""
    count, items = math.prod(factor.shape), 1 if weight.index is None else whole.shape[0]
    is_known = (whole.format.name, factor.format.name) == ("NVFP4", "F32") and count in (1, items)
    if not is_known or (weight.factor and weight.divisor):
        raise UnsupportedModelError(
            f"{factor.file}: tensor {factor.name} scales a whole matrix in {whole.format.name}, "
            "and only NVFP4 has such a scale, as one F32 for each matrix"
        )
    offset = factor.offset + (weight.index or 0) % count * factor.format.block_bytes
    return ScaleGrid("1/F32" if weight.divisor else "F32", factor.file, offset, 2**31 - 1, 1, 0)

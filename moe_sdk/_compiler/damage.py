"""Reads every weight of a program, and lists those that are not finite.

Nothing is decoded. Integer codes are always finite, so only the floats of each block are checked.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from moe_sdk._base.progress import Progress
from moe_sdk._checkpoints import files
from moe_sdk._checkpoints.checkpoint import Tensor
from moe_sdk._checkpoints.formats import StoredFormat
from moe_sdk._compiler.binding import Program

_PIECE_BYTES = 4 << 20


@dataclass(frozen=True, slots=True)
class _Float:
    """A float within a block. It is not finite when all the bits of `mask` are set."""

    offset: int
    size_bytes: int
    mask: int


def _halves(*offsets: int) -> tuple[_Float, ...]:
    return tuple(_Float(offset, 2, 0x7C00) for offset in offsets)


_FLOATS: dict[str, tuple[_Float, ...]] = {
    **dict.fromkeys(("INT8", "I32", "I64"), ()),
    **dict.fromkeys(("F32", "Q8_K"), (_Float(0, 4, 0x7F80_0000),)),
    **dict.fromkeys(("E8M0", "MXFP4"), (_Float(0, 1, 0xFF),)),
    **dict.fromkeys(("F16", "Q2_0", "Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"), _halves(0)),
    **dict.fromkeys(("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), _halves(0)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), _halves(0, 2)),
    "Q2_K": _halves(80, 82),
    "Q3_K": _halves(108),
    "Q6_K": _halves(208),
    "IQ1_M": (_Float(48, 8, 0x7000_C000_0000_0000),),  # the top four bits of four words
    "BF16": (_Float(0, 2, 0x7F80),),
    "FP8": (_Float(0, 1, 0x7F),),
}


@dataclass(frozen=True, kw_only=True, slots=True)
class _Blocks:
    file: Path
    offset: int
    size_bytes: int
    block_bytes: int
    floats: tuple[_Float, ...]

    def are_finite(self, on_read: Callable[[int], None]) -> bool:
        finite = True
        piece_bytes = _PIECE_BYTES // self.block_bytes * self.block_bytes
        for start in range(0, self.size_bytes, piece_bytes):
            size = min(piece_bytes, self.size_bytes - start)
            piece = files.read_range(self.file, self.offset + start, size)
            for each in self.floats:
                count, strides = size // self.block_bytes, (self.block_bytes,)
                bits = np.ndarray(count, f"<u{each.size_bytes}", piece, each.offset, strides)
                mask = bits.dtype.type(each.mask)
                finite = finite and (bits & mask).max() != mask
            on_read(size)
        return bool(finite)


def _floats_of(kind: StoredFormat) -> tuple[_Float, ...]:
    has_scale_apart = (kind.name, kind.block_bytes) == ("MXFP4", 16)
    return () if has_scale_apart else _FLOATS[kind.name]


def _parts(tensor: Tensor) -> list[_Blocks]:
    codes = _Blocks(
        file=tensor.file,
        offset=tensor.offset,
        size_bytes=tensor.size_bytes,
        block_bytes=tensor.format.block_bytes,
        floats=_floats_of(tensor.format),
    )
    if (grid := tensor.scales) is None:
        return [codes]
    (scale,) = _FLOATS[grid.format]
    place = grid.bytes_for(math.prod(tensor.shape[:-1]))
    scales = _Blocks(
        file=grid.file,
        offset=place.start,
        size_bytes=len(place),
        block_bytes=scale.size_bytes,
        floats=(scale,),
    )
    return [codes, scales]


def stored_bytes(tensor: Tensor) -> int:
    """With its scales."""
    return sum(part.size_bytes for part in _parts(tensor))


def is_finite(tensor: Tensor, on_read: Callable[[int], None]) -> bool:
    """Reads all of a tensor that the core can use, and calls `on_read` with each piece's size."""
    verdicts = [part.are_finite(on_read) for part in _parts(tensor)]
    return all(verdicts)


@dataclass(frozen=True, kw_only=True, slots=True)
class Damage:
    file: str
    tensor: str
    layer: int | None = None
    expert: int | None = None
    """These two are set for a part of one of the model's Experts."""

    def __str__(self) -> str:
        expert = "" if self.expert is None else f"layer {self.layer}, Expert {self.expert}: "
        return f"{expert}{self.tensor} in {self.file}"


def find_damage(program: Program, on_progress: Callable[[Progress], object]) -> list[Damage]:
    """In the order of the files."""
    experts = {
        weight: {"layer": layer, "expert": number}
        for layer, mixture in program.mixtures().items()
        for number, expert in enumerate(mixture.experts)
        for weight, _ in expert._shapes(program.model.hidden_size)
    }
    weights = [(tensor, experts.get(weight, {})) for weight, tensor in program.tensors.items()]
    weights += [(tensor, {}) for tensor in program.head_tensors.values()]
    weights.sort(key=lambda pair: (pair[0].file, pair[0].offset))
    done, total = 0, sum(stored_bytes(tensor) for tensor, _ in weights)

    def on_read(size_bytes: int) -> None:
        nonlocal done
        done += size_bytes
        on_progress(Progress(stage="weights", done=done, total=total))

    found = (
        Damage(file=str(tensor.file), tensor=tensor.name, **place)
        for tensor, place in weights
        if not is_finite(tensor, on_read)
    )
    return list(dict.fromkeys(found))  # a fused tensor may be several weights

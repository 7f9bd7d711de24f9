"""Reads every weight of a program, and lists those that are not finite.

Nothing is decoded. Integer codes are always finite, so only the floats of each block are checked.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from moe_sdk._base.progress import Progress
from moe_sdk._checkpoints.checkpoint import Tensor
from moe_sdk._checkpoints.files import Span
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


def _unsigned_e4m3(*offsets: int) -> tuple[_Float, ...]:
    """The core takes a sign for damage too."""
    return tuple(_Float(offset, 1, mask) for offset in offsets for mask in (0x7F, 0x80))


_FLOATS: dict[str, tuple[_Float, ...]] = {
    **dict.fromkeys(("I32", "I64"), ()),
    **dict.fromkeys(("F32", "1/F32", "Q8_K"), (_Float(0, 4, 0x7F80_0000),)),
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
    "E4M3": _unsigned_e4m3(0),
    "NVFP4": _unsigned_e4m3(0, 1, 2, 3),
}


def _blocks_are_finite(
    span: Span, block_bytes: int, floats: tuple[_Float, ...], on_read: Callable[[int], None]
) -> bool:
    finite = True
    for piece in span.pieces(_PIECE_BYTES // block_bytes * block_bytes):
        count = len(piece) // block_bytes
        for each in floats:
            bits = np.ndarray(count, f"<u{each.size_bytes}", piece, each.offset, (block_bytes,))
            mask = bits.dtype.type(each.mask)
            finite = finite and (bits & mask).max() != mask
        on_read(len(piece))
    return bool(finite)


def is_finite(tensor: Tensor, on_read: Callable[[int], None]) -> bool:
    """Reads the whole tensor and its scales, and calls `on_read` with the size of each piece."""
    kind = tensor.format
    floats = () if tensor.scales and kind.name != "FP8" else _FLOATS[kind.name]
    finite = _blocks_are_finite(tensor.span, kind.block_bytes, floats, on_read)
    for grid in tensor.grids.values():
        floats = _FLOATS[grid.format]
        span = grid.span(tensor.shape[0])
        finite &= _blocks_are_finite(span, floats[0].size_bytes, floats, on_read)
    return finite


@dataclass(frozen=True, kw_only=True, slots=True)
class Damage:
    file: str
    tensor: str
    layer: int | None = None
    expert: int | None = None
    """`layer` and `expert` are set if the tensor belongs to one of the model's Experts."""

    def __str__(self) -> str:
        expert = "" if self.expert is None else f"layer {self.layer}, Expert {self.expert}: "
        return f"{expert}{self.tensor} in {self.file}"


def find_damage(program: Program, on_progress: Callable[[Progress], object]) -> list[Damage]:
    """Reads the weights, and lists the damaged ones, in the order of the files."""
    experts = {
        weight: {"layer": layer, "expert": number}
        for layer, mixture in program.mixtures().items()
        for number, expert in enumerate(mixture.experts)
        for weight, _ in expert._shapes(mixture._expert_size(program.model.hidden_size))
    }
    weights = [(tensor, experts.get(weight, {})) for weight, tensor in program.tensors.items()]
    weights += [(tensor, {}) for tensor in program.head_tensors.values()]
    weights.sort(key=lambda pair: (pair[0].file, pair[0].offset))
    done, total = 0, 0
    for tensor, _ in weights:
        total += tensor.size_bytes
        total += sum(grid.span(tensor.shape[0]).size for grid in tensor.grids.values())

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

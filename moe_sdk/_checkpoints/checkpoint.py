"""What the headers of a checkpoint say, in one form for every kind of file."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from moe_sdk._base.errors import ModelFileError
from moe_sdk._checkpoints.files import ModelFolder, Span
from moe_sdk._checkpoints.formats import StoredFormat

_SCALE_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "E8M0": 1}


# ScaleGrid and Tensor are neither frozen nor keyword-only. A checkpoint can have 70,000 of each,
# and such dataclasses take several times as long to make.
@dataclass(slots=True)
class ScaleGrid:
    """A matrix's scales, one for each tile, stored in a tensor of their own."""

    format: str
    file: Path
    offset: int
    tile_rows: int
    columns: int
    """The grid's columns. With 1, a tile is as wide as the matrix."""
    first_row: int
    """Where the matrix starts among the rows that the grid covers, if it is part of a fused one."""


@dataclass(slots=True)
class Tensor:
    name: str
    format: StoredFormat
    shape: tuple[int, ...]
    """Row-major, outermost dimension first."""
    file: Path
    offset: int
    scales: ScaleGrid | None = None
    transposed: bool = False
    """Whether the matrix is stored as `[inputs, outputs]`."""
    size_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        blocks = math.prod(self.shape) // self.format.block_weights
        self.size_bytes = blocks * self.format.block_bytes

    @property
    def span(self) -> Span:
        return Span(self.file, self.offset, self.size_bytes)

    @property
    def scale_span(self) -> Span | None:
        """Where the scales of a matrix's rows are, if they lie apart from it."""
        if (grid := self.scales) is None:
            return None
        row_bytes = grid.columns * _SCALE_BYTES[grid.format]
        first = grid.first_row // grid.tile_rows
        end = -(-(grid.first_row + self.shape[0]) // grid.tile_rows)
        return Span(grid.file, grid.offset + first * row_bytes, (end - first) * row_bytes)


@dataclass(frozen=True, kw_only=True, slots=True)
class Checkpoint:
    format: Literal["safetensors", "gguf"]
    folder: ModelFolder
    config_file: Path
    """config.json, or the first GGUF file."""
    architecture: str
    settings: Mapping[str, Any]
    tensors: Mapping[str, Tensor]


def check_ranges(file: Path, file_bytes: int, tensors: Iterable[Tensor]) -> None:
    """Refuses tensors that overlap or that run past the end of their file."""
    ordered = sorted((each.offset, each.offset + each.size_bytes, each.name) for each in tensors)
    for (_, end, first), (start, _, second) in itertools.pairwise(ordered):
        if end > start:
            raise ModelFileError(f"{file}: tensors {first} and {second} overlap")
    cut = next((name for _, end, name in ordered if end > file_bytes), None)
    if cut is not None:
        raise ModelFileError(
            f"{file}: is truncated at tensor {cut}: it has {file_bytes} bytes and its tensors "
            f"need {ordered[-1][1]}; download it again"
        )


def by_name(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    named: dict[str, Tensor] = {}
    for tensor in tensors:
        if named.setdefault(tensor.name, tensor) is not tensor:
            raise ModelFileError(f"{tensor.file}: tensor {tensor.name} appears twice")
    return named

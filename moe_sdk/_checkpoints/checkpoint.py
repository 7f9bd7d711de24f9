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

_SCALE_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "E8M0": 1, "E4M3": 1, "1/F32": 4}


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
    """The grid's columns. They share the matrix's equally, but for FP8's last tile."""
    first_row: int
    """Where the matrix starts among the rows that the grid covers, if it is part of a fused one."""

    def span(self, rows: int) -> Span:
        """Where the scales of a matrix with that many rows are."""
        row_bytes = self.columns * _SCALE_BYTES[self.format]
        first = self.first_row // self.tile_rows
        end = -(-(self.first_row + rows) // self.tile_rows)
        return Span(self.file, self.offset + first * row_bytes, (end - first) * row_bytes)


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
    factor: ScaleGrid | None = None
    """One more scale for the whole matrix, as a grid of one tile."""
    size_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        blocks = math.prod(self.shape) // self.format.block_weights
        self.size_bytes = blocks * self.format.block_bytes

    @property
    def span(self) -> Span:
        return Span(self.file, self.offset, self.size_bytes)

    @property
    def grids(self) -> dict[str, ScaleGrid]:
        """The scales that lie apart from the matrix, by their field's name."""
        grids = {"scales": self.scales, "factor": self.factor}
        return {name: grid for name, grid in grids.items() if grid is not None}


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

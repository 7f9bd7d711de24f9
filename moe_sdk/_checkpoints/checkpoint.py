"""What the headers of a checkpoint say, in one form for every kind of file."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from moe_sdk._checkpoints.formats import StoredFormat
from moe_sdk._errors import ModelFileError


@dataclass(frozen=True, kw_only=True, slots=True)
class ScaleGrid:
    """Scales that lie apart from their matrix, one for each tile of it."""

    format: str
    file: Path
    offset: int
    tile_rows: int
    columns: int
    """Of the grid. With 1, a tile is as wide as the matrix."""
    first_row: int
    """The matrix may be a run of the rows that the grid covers."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Tensor:
    name: str
    format: StoredFormat
    shape: tuple[int, ...]
    """Row-major, outermost dimension first."""
    file: Path
    offset: int
    scales: ScaleGrid | None = None

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) // self.format.block_weights * self.format.block_bytes


@dataclass(frozen=True, kw_only=True, slots=True)
class Checkpoint:
    format: Literal["safetensors", "gguf"]
    config_file: Path
    """config.json, or the first GGUF file."""
    architecture: str
    settings: Mapping[str, Any]
    tensors: Mapping[str, Tensor]


def check_ranges(file: Path, file_bytes: int, tensors: Iterable[Tensor]) -> None:
    """Refuses tensors that overlap or that run past the end of their file."""
    ordered = sorted(tensors, key=lambda tensor: (tensor.offset, tensor.size_bytes))
    for first, second in itertools.pairwise(ordered):
        if first.offset + first.size_bytes > second.offset:
            raise ModelFileError(f"{file}: tensors {first.name} and {second.name} overlap")
    if ordered and (needed := ordered[-1].offset + ordered[-1].size_bytes) > file_bytes:
        raise ModelFileError(
            f"{file}: is truncated: it has {file_bytes} bytes and its tensors need {needed}; "
            "download it again"
        )


def by_name(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    named: dict[str, Tensor] = {}
    for tensor in tensors:
        if named.setdefault(tensor.name, tensor) is not tensor:
            raise ModelFileError(f"{tensor.file}: tensor {tensor.name} appears twice")
    return named

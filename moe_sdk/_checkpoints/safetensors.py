"""Reads a Hugging Face folder: config.json and the headers of its safetensors files."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from moe_sdk._base import limits
from moe_sdk._base.errors import ModelFileError, UnsupportedModelError
from moe_sdk._checkpoints import files
from moe_sdk._checkpoints.checkpoint import Checkpoint, Tensor, by_name, check_ranges
from moe_sdk._checkpoints.files import ModelFolder, check_name, parse_object
from moe_sdk._checkpoints.formats import SAFETENSORS_FORMATS

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_SHARD_NAMES = "model*-of-*.safetensors"
_LARGEST_HEADER_BYTES = 100_000_000  # the format's own limit
_MOST_DIMENSIONS = limits.DIMENSIONS.most


def _tensor(path: Path, data_offset: int, name: str, entry: Any) -> Tensor:
    try:
        dtype, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        sound = type(dtype) is str and type(shape) is list
        for count in (begin, end, *shape):
            sound = sound and type(count) is int and count >= 0
    except (KeyError, TypeError, ValueError):
        sound = False
    if not sound:
        raise ModelFileError(f"{path}: the header's entry for tensor {name} is malformed")
    if len(shape) > _MOST_DIMENSIONS:
        raise limits.DIMENSIONS.exceeded(path)
    if dtype not in SAFETENSORS_FORMATS:
        raise UnsupportedModelError(f"{path}: tensor {name} has the unknown type {dtype:.80}")
    tensor = Tensor(name, SAFETENSORS_FORMATS[dtype], tuple(shape), path, data_offset + begin)
    if tensor.size_bytes != end - begin:
        raise ModelFileError(
            f"{path}: tensor {name} has {end - begin} bytes, but its shape needs "
            f"{tensor.size_bytes}"
        )
    return tensor


@dataclass(frozen=True, kw_only=True, slots=True)
class Header:
    metadata: object
    data_offset: int
    tensors: list[Tensor]


def read_header(
    path: Path, file: BinaryIO, file_bytes: int, totals: limits.Totals | None = None
) -> Header:
    """`totals` has what the model's earlier shards have used of each limit."""
    totals = totals or limits.Totals()
    header_bytes = int.from_bytes(file.read(8), "little")
    if header_bytes > _LARGEST_HEADER_BYTES:
        raise ModelFileError(
            f"{path}: is not a safetensors file, whose header has a limit of "
            f"{_LARGEST_HEADER_BYTES:,} bytes"
        )
    if 8 + header_bytes > file_bytes:
        raise ModelFileError(f"{path}: is truncated inside its header; download it again")
    totals.add(limits.HEADERS.size, path, header_bytes)
    header = parse_object(path, file.read(header_bytes), limits.HEADERS.values)
    metadata = header.pop("__metadata__", None)
    totals.add(limits.TENSORS, path, len(header))
    limits.NAME_LENGTH.check(path, max(map(len, header), default=0))
    tensors = [_tensor(path, 8 + header_bytes, name, entry) for name, entry in header.items()]
    check_ranges(path, file_bytes, tensors)
    return Header(metadata=metadata, data_offset=8 + header_bytes, tensors=tensors)


def shard_names(index: Path) -> list[str]:
    """The files that an index names. Others in the folder may be another copy of the model."""
    shards = files.read_object(index, limits.HEADERS).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise ModelFileError(f"{index}: 'weight_map' must map tensors to file names")
    names = set(shards.values())
    limits.SHARDS.check(index, len(names))
    return [check_name(index, name) for name in sorted(names)]


def _weight_files(folder: ModelFolder, named: str | None) -> list[str]:
    if named in (None, SINGLE_FILE) and (folder.path / SINGLE_FILE).exists():
        return [SINGLE_FILE]
    if folder.has(INDEX_FILE):
        shards = shard_names(folder.file(INDEX_FILE))
        if named is None or named in shards:
            return shards
    elif any(path.name == named or named is None for path in folder.path.glob(_SHARD_NAMES)):
        raise ModelFileError(f"{folder.path / INDEX_FILE}: is missing; it lists the shards")
    if named is None and any(folder.path.glob("pytorch_model*.bin")):
        raise UnsupportedModelError(
            f"{folder.path}: holds pickled PyTorch weights; save the model as safetensors"
        )
    return [named or SINGLE_FILE]


def read_folder(
    folder: ModelFolder,
    named: str | None,
    opened: files.Opener,
    check_settings: Callable[[Checkpoint], object] = lambda _: None,
) -> Checkpoint:
    """`named` is the file that the user gave: one of the shards, or the whole model."""
    config_file = folder.file("config.json")
    settings = files.read_object(config_file)
    architecture = settings.get("model_type", settings.get("speculators_model_type"))
    if not isinstance(architecture, str):
        raise ModelFileError(f"{config_file}: the setting 'model_type' is missing")
    checkpoint = Checkpoint(
        format="safetensors",
        folder=folder,
        config_file=config_file,
        architecture=architecture,
        settings=settings,
        tensors={},
    )
    check_settings(checkpoint)
    tensors, totals = [], limits.Totals()
    for path in map(folder.file, _weight_files(folder, named)):
        with opened(path) as (file, file_bytes):
            tensors += read_header(path, file, file_bytes, totals).tensors
    return replace(checkpoint, tensors=by_name(tensors))

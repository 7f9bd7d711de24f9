"""Reads a Hugging Face folder: config.json and the headers of its safetensors files."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from moe_sdk._checkpoints import files
from moe_sdk._checkpoints.checkpoint import Checkpoint, Tensor, by_name, check_ranges
from moe_sdk._checkpoints.formats import SAFETENSORS_FORMATS
from moe_sdk._errors import ModelFileError, UnsupportedModelError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_LARGEST_HEADER_BYTES = 100_000_000  # the format's own limit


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
    if dtype not in SAFETENSORS_FORMATS:
        raise UnsupportedModelError(f"{path}: tensor {name} has the unknown type {dtype}")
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


def read_header(path: Path, opened: files.Opener = files.opened) -> Header:
    with opened(path) as (file, file_bytes):
        return header_of(path, file, file_bytes)


def header_of(path: Path, file: BinaryIO, file_bytes: int) -> Header:
    header_bytes = int.from_bytes(file.read(8), "little")
    if header_bytes > _LARGEST_HEADER_BYTES:
        raise ModelFileError(f"{path}: is not a safetensors file")
    if 8 + header_bytes > file_bytes:
        raise ModelFileError(f"{path}: is truncated inside its header; download it again")
    header = files.parse_object(path, file.read(header_bytes))
    metadata = header.pop("__metadata__", None)
    tensors = [_tensor(path, 8 + header_bytes, name, entry) for name, entry in header.items()]
    check_ranges(path, file_bytes, tensors)
    return Header(metadata=metadata, data_offset=8 + header_bytes, tensors=tensors)


def shard_names(index: Path) -> list[str]:
    """The files that an index names. Others in the folder may be another copy of the model."""
    shards = files.read_object(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise ModelFileError(f"{index}: 'weight_map' must map tensors to file names")
    names = sorted(set(shards.values()))
    for name in names:
        if name.startswith("/") or ".." in PurePosixPath(name).parts or set(name) & set("\\:\0"):
            raise ModelFileError(f"{index}: the shard {name!r} is outside the model's folder")
    return names


def _weight_files(folder: Path, named: str | None) -> list[str]:
    if named in (None, SINGLE_FILE) and (folder / SINGLE_FILE).exists():
        return [SINGLE_FILE]
    if (folder / INDEX_FILE).exists():
        shards = shard_names(folder / INDEX_FILE)
        if named is None or named in shards:
            return shards
    if named is None and any(folder.glob("pytorch_model*.bin")):
        raise UnsupportedModelError(
            f"{folder}: holds pickled PyTorch weights; save the model as safetensors"
        )
    return [named or SINGLE_FILE]


def read_folder(folder: Path, named: str | None, opened: files.Opener) -> Checkpoint:
    """`named` is the file that the user gave: one of the shards, or the whole model."""
    config_file = folder / "config.json"
    settings = files.read_object(config_file)
    architecture = settings.get("model_type")
    if not isinstance(architecture, str):
        raise ModelFileError(f"{config_file}: the setting 'model_type' is missing")
    headers = [read_header(folder / name, opened) for name in _weight_files(folder, named)]
    return Checkpoint(
        format="safetensors",
        config_file=config_file,
        architecture=architecture,
        settings=settings,
        tensors=by_name(tensor for header in headers for tensor in header.tensors),
    )

"""Reads the metadata and tensor tables of a GGUF file, or of a split set of them."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from moe_sdk._base import limits
from moe_sdk._base.errors import ModelFileError, UnsupportedModelError
from moe_sdk._checkpoints import files
from moe_sdk._checkpoints.checkpoint import Checkpoint, Tensor, by_name, check_ranges
from moe_sdk._checkpoints.files import ModelFolder
from moe_sdk._checkpoints.formats import GGUF_FORMATS

_SPLIT_NAME = re.compile(r"(.*)-[0-9]{5}-of-((?!00000)[0-9]{5})\.gguf", re.DOTALL)
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MOST_DIMENSIONS = 4  # the format's own limit


class _Reader:
    """Every count is checked against the bytes that remain, and against its limit, before anything
    is built from it."""

    def __init__(self, path: Path, file: BinaryIO, file_bytes: int, totals: limits.Totals) -> None:
        self._path = path
        self._file = file
        self._file_bytes = file_bytes
        self._totals = totals
        self._end = min(file_bytes, totals.left(limits.HEADERS.size))
        self.position = 0

    def _overrun(self, size: int) -> Exception:
        if self.position + size <= self._file_bytes:
            return limits.HEADERS.size.exceeded(self._path)
        return ModelFileError(f"{self._path}: is truncated inside its header; download it again")

    def take(self, size: int) -> bytes:
        if self.position + size > self._end:
            raise self._overrun(size)
        self.position += size
        return self._file.read(size).ljust(size, b"\0")  # the file may shrink meanwhile

    def scalars(self, code: str, count: int) -> list[Any]:
        data = self.take(struct.calcsize(f"<{code}") * count)
        return list(struct.unpack(f"<{count}{code}", data))

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, limit: limits.Limit, least_bytes_each: int) -> int:
        count = self.integer(8)
        if self.position + count * least_bytes_each > self._file_bytes:
            raise self._overrun(count * least_bytes_each)
        self._totals.add(limit, self._path, count)
        return count

    def string(self, limit: limits.Limit = limits.GGUF_STRING) -> str:
        size = self.integer(8)
        if limit.most < size <= self._file_bytes:
            raise limit.exceeded(self._path)
        return self.take(size).decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _SCALARS:
            return self.scalars(_SCALARS[kind], 1)[0]
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            raise ModelFileError(f"{self._path}: is damaged: bad value at byte {self.position}")
        limits.GGUF_NESTING.check(self._path, depth + 1)
        item_kind, count = self.integer(4), self.count(limits.GGUF_ITEMS, 1)
        if item_kind in _SCALARS:
            return self.scalars(_SCALARS[item_kind], count)
        if item_kind == _STRING:
            return [self.string() for _ in range(count)]
        return [self.value(item_kind, depth + 1) for _ in range(count)]


@dataclass(frozen=True, slots=True)
class _Header:
    metadata: dict[str, Any]
    tensors: list[Tensor]


def _read_tensor(path: Path, reader: _Reader) -> Tensor:
    """Its offset counts from the start of the data, which is known only after the header."""
    name = reader.string(limits.NAME_LENGTH)
    dimensions = reader.integer(4)
    if not 1 <= dimensions <= _MOST_DIMENSIONS:
        raise ModelFileError(f"{path}: is damaged: tensor {name} has {dimensions} dimensions")
    shape = tuple(reversed(reader.scalars("Q", dimensions)))
    kind = reader.integer(4)
    if kind not in GGUF_FORMATS:
        raise UnsupportedModelError(f"{path}: tensor {name} has the unknown GGUF type {kind}")
    if shape[-1] % GGUF_FORMATS[kind].block_weights:
        raise ModelFileError(f"{path}: is damaged: the rows of {name} are not whole blocks")
    return Tensor(name, GGUF_FORMATS[kind], shape, path, reader.integer(8))


def _read_header(path: Path, opened: files.Opener, totals: limits.Totals) -> _Header:
    with opened(path) as (file, file_bytes):
        reader = _Reader(path, file, file_bytes, totals)
        if reader.take(4) != b"GGUF":
            raise ModelFileError(f"{path}: is not a GGUF file")
        if (version := reader.integer(4)) not in (2, 3):
            kind = "big-endian GGUF" if version > 0xFFFF else f"GGUF version {version}"
            raise UnsupportedModelError(f"{path}: {kind} is not supported; convert the model again")
        tensor_count = reader.count(limits.TENSORS, 32)
        metadata = {
            reader.string(limits.NAME_LENGTH): reader.value(reader.integer(4))
            for _ in range(reader.count(limits.GGUF_KEYS, 13))
        }
        tensors = [_read_tensor(path, reader) for _ in range(tensor_count)]
    totals.add(limits.HEADERS.size, path, reader.position)
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise ModelFileError(f"{path}: is damaged: its alignment is {alignment!r:.80}")
    for tensor in tensors:
        tensor.offset += reader.position + -reader.position % alignment
    check_ranges(path, file_bytes, tensors)
    return _Header(metadata, tensors)


def first_name(name: str) -> str:
    """The first file of the split model that the named file belongs to."""
    match = _SPLIT_NAME.fullmatch(name)
    return name if match is None else f"{match[1]}-00001-of-{match[2]}.gguf"


def split_names(name: str) -> list[str]:
    """All the files of the split model that the named file belongs to, in order."""
    match = _SPLIT_NAME.fullmatch(name)
    if match is None:
        return [name]
    limits.SHARDS.check(Path(name), int(match[2]))
    return [f"{match[1]}-{number + 1:05}-of-{match[2]}.gguf" for number in range(int(match[2]))]


def read_gguf(path: Path, opened: files.Opener = files.opened) -> Checkpoint:
    folder, totals = ModelFolder.of(path.parent, path.name), limits.Totals()
    paths = [folder.file(name) for name in split_names(path.name)]
    headers = [_read_header(shard, opened, totals) for shard in paths]
    for number, (shard, header) in enumerate(zip(paths, headers, strict=True)):
        stated = (header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1)
        if stated != (number, len(paths)):
            raise ModelFileError(
                f"{shard}: does not hold the part of a split model that its name says; keep all "
                "the parts together, named like NAME-00001-of-00003.gguf"
            )
    metadata = headers[0].metadata
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str):
        raise ModelFileError(f"{paths[0]}: the setting 'general.architecture' is missing")
    prefix = f"{architecture}."
    return Checkpoint(
        format="gguf",
        folder=folder,
        config_file=paths[0],
        architecture=architecture,
        settings={key.removeprefix(prefix): value for key, value in metadata.items()},
        tensors=by_name(tensor for header in headers for tensor in header.tensors),
    )

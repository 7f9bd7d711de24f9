"""The safetensors file of a saved session. Everything here blocks: call it off the loop."""

import hashlib
import logging
import os
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from moe_sdk._base import limits
from moe_sdk._base.errors import MoeError, SnapshotError
from moe_sdk._base.validate import TokenArray
from moe_sdk._checkpoints import files, safetensors, writing
from moe_sdk._checkpoints.checkpoint import Tensor
from moe_sdk._checkpoints.files import check_structure
from moe_sdk._loader.fingerprint import Identity
from moe_sdk._native.image import PART_BYTES, Image, parts

_log = logging.getLogger(__name__)

FORMAT = "moe-sdk-session"
VERSION = "1"

# The tensors, in the order of the file. The I32 ones come first, so that all are aligned.
_TYPES = {"tokens": "I32", "outline": "I32", "record": "U8", "state": "U8"}
_SIGNED_KEYS = ("format", "version", "weights", "state_key", "state_sha256")


def _signature(metadata: Mapping[str, Any], small_tensors: list[bytes]) -> str:
    digest = hashlib.sha256("\n".join(metadata[key] for key in _SIGNED_KEYS).encode())
    for content in small_tensors:
        digest.update(hashlib.sha256(content).digest())
    return digest.hexdigest()


@dataclass(frozen=True, kw_only=True, slots=True)
class Contents:
    tokens: TokenArray
    record: bytes
    image: Image | None


def _check_record(path: Path, record: bytes) -> None:
    try:
        check_structure(path, record, limits.SAVED_SESSION.values)
    except MoeError as error:
        raise SnapshotError(str(error)) from None


def write(path: Path, identity: Identity, contents: Contents, check: Callable[[], None]) -> None:
    """`check` raises once the file is no longer wanted."""
    image, state = contents.image, hashlib.sha256()
    small = [contents.tokens.tobytes(), image.outline.tobytes() if image else b"", contents.record]
    sizes = [*map(len, small), image.size_bytes if image else 0]
    # What could not be restored must not replace a file that can.
    limits.SAVED_SESSION.size.check(path, sum(sizes[:-1]))
    _check_record(path, contents.record)

    def header() -> bytes:
        values = (FORMAT, VERSION, identity.weights, identity.state, state.hexdigest())
        metadata = dict(zip(_SIGNED_KEYS, values, strict=True))
        metadata["sha256"] = _signature(metadata, small)
        return writing.header(metadata, zip(_TYPES, _TYPES.values(), sizes, strict=True), 8)

    try:
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():
            raise SnapshotError(f"{path}: cannot be written: it is not a regular file")
        with writing.replacing(target, len(header()) + sum(sizes), check) as file:
            file.writelines([header(), *small])
            if image is not None:
                for offset, piece in parts(image.size_bytes):
                    image.read(offset, piece)
                    state.update(piece)
                    file.write(piece)
            file.seek(0)
            file.write(header())
    except OSError as error:
        raise SnapshotError(f"{path}: cannot be written: {error.strerror}") from error


def damaged(path: Path) -> SnapshotError:
    return SnapshotError(f"{path}: is damaged, or is not a saved session; restore another copy")


def _stamp(file: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True, kw_only=True, slots=True)
class Saved:
    """A saved session, of which everything but the state has been read and checked."""

    path: Path
    has_same_weights: bool
    tokens: TokenArray
    record: bytes
    outline: TokenArray
    """Empty if the file has no state that this model can use."""
    state: Tensor
    state_sha256: str
    stamp: tuple[int, ...]

    def read_state(self, image: Image | None, check: Callable[[], None]) -> bool:
        """Checks the state, and fills the image. False if the file has been replaced."""
        digest = hashlib.sha256()
        with files.opened(self.path, SnapshotError) as (file, _):
            if _stamp(file) != self.stamp:
                _log.info("%s: was replaced while it was read, so its state is rebuilt", self.path)
                return False
            file.seek(self.state.offset)
            for offset in range(0, self.state.size_bytes, PART_BYTES):
                check()
                content = file.read(min(PART_BYTES, self.state.size_bytes - offset))
                digest.update(content)
                if image is not None:
                    image.write(offset, memoryview(content))
        if digest.hexdigest() != self.state_sha256:
            raise damaged(self.path)
        return True


def _read_header(path: Path, file: BinaryIO, size: int) -> tuple[dict[str, Any], list[Tensor]]:
    try:
        header = safetensors.read_header(path, file, size)
    except MoeError as error:
        raise damaged(path) from error
    metadata, tensors = header.metadata, {tensor.name: tensor for tensor in header.tensors}
    if not isinstance(metadata, dict) or metadata.get("format") != FORMAT:
        raise damaged(path)
    if metadata.get("version") != VERSION:
        raise SnapshotError(f"{path}: is damaged, or was saved by a later moe-sdk; upgrade")
    if (
        not all(isinstance(metadata.get(key), str) for key in _SIGNED_KEYS)
        or {name: tensor.format.name for name, tensor in tensors.items()} != _TYPES
        or header.data_offset + sum(tensor.size_bytes for tensor in header.tensors) != size
    ):
        raise damaged(path)
    return metadata, [tensors[name] for name in _TYPES]


def read(path: Path, identity: Identity, *, strict: bool = True) -> Saved:
    with files.opened(path, SnapshotError) as (file, size):
        stamp = _stamp(file)
        metadata, tensors = _read_header(path, file, size)
        limits.SAVED_SESSION.size.check(path, sum(tensor.size_bytes for tensor in tensors[:-1]))
        small = []
        for tensor in tensors[:-1]:
            file.seek(tensor.offset)
            small.append(file.read(tensor.size_bytes))
    if metadata.get("sha256") != _signature(metadata, small):
        raise damaged(path)
    has_same_weights = metadata["weights"] == identity.weights
    if strict and not has_same_weights:
        raise SnapshotError(
            f"{path}: was saved with another model, or another quantization of this one; load "
            "that, or restore its history alone with strict=False"
        )
    _check_record(path, small[2])
    if small[1] and not (has_same_weights and metadata["state_key"] == identity.state):
        _log.info("%s: its state is of another build or other settings, and is rebuilt", path)
        small[1] = b""
    return Saved(
        path=path,
        has_same_weights=has_same_weights,
        tokens=array("i", small[0]),
        outline=array("i", small[1]),
        record=small[2],
        state=tensors[-1],
        state_sha256=metadata["state_sha256"],
        stamp=stamp,
    )

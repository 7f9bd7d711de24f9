"""Writes safetensors headers, and replaces files atomically."""

import errno
import logging
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from moe_sdk._checkpoints.formats import SAFETENSORS_FORMATS

_log = logging.getLogger(__name__)


def header(
    metadata: Mapping[str, str], tensors: Iterable[tuple[str, str, int]], alignment: int
) -> bytes:
    """All that precedes a file's data. Each tensor is a vector: a name, a type and its bytes."""
    entries, offset = dict[str, Any](__metadata__=metadata), 0
    for name, dtype, size in tensors:
        shape = [size // SAFETENSORS_FORMATS[dtype].block_bytes]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = orjson.dumps(entries)
    text += b" " * (-(8 + len(text)) % alignment)
    return len(text).to_bytes(8, "little") + text


@contextmanager
def replacing(
    path: Path, size_bytes: int, check: Callable[[], None] = lambda: None
) -> Iterator[BinaryIO]:
    """Gives a file that replaces `path` unless the body or `check` raises. Raises OSError."""
    partial = path.with_name(f"{path.name[:48]}.{secrets.token_hex(4)}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(path.parent).free) < size_bytes:
        raise OSError(errno.ENOSPC, f"it needs {size_bytes} bytes, and its disk has {free} free")
    try:
        with partial.open("xb") as file:
            try:
                with suppress(FileNotFoundError):
                    shutil.copymode(path, partial)
            except OSError as error:  # some file systems have no modes
                _log.warning("%s: its permissions are not kept: %s", path, error.strerror)
            yield file
            file.flush()
            os.fsync(file.fileno())
        check()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

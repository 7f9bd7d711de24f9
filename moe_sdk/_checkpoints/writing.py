"""Writes safetensors headers, and replaces files atomically."""

import errno
import logging
import os
import re
import secrets
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from moe_sdk._checkpoints.formats import SAFETENSORS_FORMATS

if sys.platform != "win32":
    import fcntl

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


def _try_lock(file: BinaryIO) -> bool:
    """The lock lasts while the file is open. Windows needs none: it deletes no open file."""
    if sys.platform != "win32":
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def remove_leftovers(path: Path) -> None:
    """Removes the partial files in the folder whose writers were killed."""
    earlier_name = re.escape(path.name[:48]) + r"\.[0-9a-f]{8}\.partial"
    for partial in path.parent.glob("*.partial"):
        if re.fullmatch(rf".*\.moe-[0-9a-f]{{8}}\.partial|{earlier_name}", partial.name, re.DOTALL):
            with suppress(OSError), ExitStack() as stack:
                if sys.platform == "win32" or _try_lock(stack.enter_context(partial.open("rb"))):
                    partial.unlink()


@contextmanager
def _partial_file(path: Path) -> Iterator[tuple[Path, BinaryIO]]:
    while True:
        partial = path.with_name(f"{path.name[:48]}.moe-{secrets.token_hex(4)}.partial")
        try:
            with partial.open("xb") as file:
                is_ours = True
                with suppress(OSError):  # some file systems have no locks, and keep leftovers
                    is_ours = _try_lock(file)
                # Before it was locked, another writer may have taken it for a leftover.
                if is_ours and partial.exists():
                    yield partial, file
                    return
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def replacing(
    path: Path, size_bytes: int, check: Callable[[], None] = lambda: None
) -> Iterator[BinaryIO]:
    """Gives a file that replaces `path` unless the body or `check` raises. Raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_leftovers(path)
    if (free := shutil.disk_usage(path.parent).free) < size_bytes:
        raise OSError(errno.ENOSPC, f"it needs {size_bytes} bytes, and its disk has {free} free")
    with _partial_file(path) as (partial, file):
        try:
            with suppress(FileNotFoundError):
                shutil.copymode(path, partial)
        except OSError as error:  # some file systems have no modes
            _log.warning("%s: its permissions are not kept: %s", path, error.strerror)
        yield file
        file.flush()
        os.fsync(file.fileno())
        check()
        if sys.platform == "win32":  # which renames no open file
            file.close()
        partial.replace(path)

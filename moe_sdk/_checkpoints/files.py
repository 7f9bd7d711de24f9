"""Opens files to read, turning every failure into an error that names the file."""

import codecs
import json
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from moe_sdk._base import limits
from moe_sdk._base.errors import ModelFileError, MoeError
from moe_sdk._checkpoints.json_text import parse_object

Opener: TypeAlias = Callable[[Path], AbstractContextManager[tuple[BinaryIO, int]]]

# What a failed download leaves in a file's place.
_IMPOSTORS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself; run `git lfs pull`",
    b"<!doctype html": "is a web page, not the file itself; download it again",
    b"<html": "is a web page, not the file itself; download it again",
}


@contextmanager
def opened(path: Path, error: type[MoeError] = ModelFileError) -> Iterator[tuple[BinaryIO, int]]:
    """The file and its size in bytes."""
    try:
        if path.exists() and not path.is_file():
            raise error(f"{path}: is not a regular file")
        with path.open("rb") as file:
            start = file.read(64).removeprefix(codecs.BOM_UTF8).lstrip().lower()
            for prefix, cause in _IMPOSTORS.items():
                if start.startswith(prefix):
                    raise error(f"{path}: {cause}")
            file.seek(0)
            yield file, os.fstat(file.fileno()).st_size
    except FileNotFoundError:
        raise error(f"{path}: is missing") from None
    except OSError as failure:
        raise error(f"{path}: cannot be read: {failure.strerror}") from failure


def read_range(path: Path, offset: int, size: int) -> bytes:
    with opened(path) as (file, _):
        file.seek(offset)
        content = file.read(size)
    if len(content) < size:
        raise ModelFileError(f"{path}: is truncated before byte {offset + size}; download it again")
    return content


def stamp(path: Path) -> tuple[int, int]:
    """The size, and the time of the last write in nanoseconds."""
    with opened(path) as (file, size):
        return size, os.fstat(file.fileno()).st_mtime_ns


def read_utf8(path: Path, limit: limits.Limit) -> bytes:
    """A text file with no BOM, even if it was saved as UTF-16. It may still not be valid UTF-8."""
    with opened(path) as (file, size):
        limit.check(path, size)
        content = file.read(size)
    if (encoding := json.detect_encoding(content)) == "utf-8":
        return content
    try:
        return content.decode(encoding).encode()
    except UnicodeError:
        raise ModelFileError(f"{path}: is truncated or is not UTF-8 text") from None


def read_object(path: Path, most: limits.JsonLimits = limits.SETTINGS) -> dict[str, Any]:
    return parse_object(path, read_utf8(path, most.size), most.values)

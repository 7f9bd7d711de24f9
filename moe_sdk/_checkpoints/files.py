"""Opens the files of a checkpoint, turning every failure into an error that names the file."""

import codecs
import json
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import orjson

from moe_sdk._errors import ModelFileError

Opener: TypeAlias = Callable[[Path], AbstractContextManager[tuple[BinaryIO, int]]]

# What a failed download leaves in a file's place.
_IMPOSTORS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself; run `git lfs pull`",
    b"<!doctype html": "is a web page, not a model file; download it again",
    b"<html": "is a web page, not a model file; download it again",
}


def expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path's own raises for unknown users


@contextmanager
def opened(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """The file and its size in bytes."""
    try:
        if path.exists() and not path.is_file():
            raise ModelFileError(f"{path}: is not a regular file")
        with path.open("rb") as file:
            start = file.read(64).lstrip().lower()
            for prefix, cause in _IMPOSTORS.items():
                if start.startswith(prefix):
                    raise ModelFileError(f"{path}: {cause}")
            file.seek(0)
            yield file, os.fstat(file.fileno()).st_size
    except FileNotFoundError:
        raise ModelFileError(f"{path}: is missing") from None
    except OSError as error:
        raise ModelFileError(f"{path}: cannot be read: {error.strerror}") from error


def read_bytes(path: Path) -> bytes:
    with opened(path) as (file, _):
        return file.read().removeprefix(codecs.BOM_UTF8)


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


def parse_object(path: Path, content: bytes) -> dict[str, Any]:
    try:
        try:
            value = orjson.loads(content)
        except orjson.JSONDecodeError:
            value = json.loads(content)  # Python writes NaN and Infinity, which are not JSON
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"{path}: is truncated or is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelFileError(f"{path}: must hold a JSON object")
    return value


def read_object(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    return parse_object(path, read_bytes(path))

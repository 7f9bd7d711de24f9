"""Reads the files of a download, which are not trusted.

A name or a link may not lead out of the model's folder, JSON is measured before it is parsed, and
every failure becomes an error that names the file.
"""

import codecs
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Self, TypeAlias

import numpy as np
import orjson

from moe_sdk._base import limits
from moe_sdk._base.errors import ModelFileError, MoeError

# The Hub's cache links each name to a blob, which may link on to a store that repositories share.
_BLOB = re.compile(r"/(models--[^/]+/blobs/[^/]+|([0-9a-f]{2})/\2[0-9a-f]{62})\Z")

# Those of sentence-transformers.
MODULES_FILE, POOLING_FILE = "modules.json", "1_Pooling/config.json"
TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


def check_name(listed_in: Path | str, name: str) -> str:
    """A name from an index or from the Hub must stay within its folder on every system."""
    parts = PurePosixPath(name).parts
    if not parts or name.startswith("/") or ".." in parts or set(name) & set("\\:\0"):
        raise ModelFileError(f"{listed_in}: the file {name!r:.200} is outside the model's folder")
    return name


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises for a loop of links


@dataclass(frozen=True, slots=True)
class ModelFolder:
    path: Path
    real_folders: tuple[Path, ...]
    """The real paths of the folders into which the model's files may link."""

    @classmethod
    def of(cls, path: Path, named: str | None = None) -> Self:
        """The user chose the folder and the `named` file, so either may link to any place."""
        beside_named = [] if named is None else [_real(path / named).parent]
        # A repository of the cache may itself be a link, to another disk.
        blobs = [
            _real(parent.with_name("blobs"))
            for parent in path.absolute().parents
            if parent.match("models--*/snapshots")
        ]
        return cls(path, (_real(path), *beside_named, *blobs))

    def has(self, name: str) -> bool:
        """A broken link counts, so that it is reported and not taken for an absent file."""
        return os.path.lexists(self.path / name)

    def file(self, name: str) -> Path:
        path = self.path / name
        real = _real(path)
        if not any(map(real.is_relative_to, self.real_folders)) and not _BLOB.search(
            real.as_posix()
        ):
            raise ModelFileError(
                f"{path}: links to {real}, outside the model's folder; if the link is your own, "
                "give it as the model, or copy the file in"
            )
        return path


_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_AS_ARRAYS = bytes.maketrans(b"{}", b"[]")
_MARKS_AT_A_TIME = 1 << 16


def check_structure(path: Path, content: bytes, values: limits.Limit) -> None:
    """Limits UTF-8 JSON's depth and values unparsed, by the brackets and commas outside strings."""
    if b"\\" in content:
        content = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = np.frombuffer(content.translate(_AS_ARRAYS, _NOT_STRUCTURE), np.uint8)
    in_string, depth, count = False, 0, 0
    for start in range(0, len(structure), _MARKS_AT_A_TIME):
        marks = structure[start : start + _MARKS_AT_A_TIME]
        quoted = np.logical_xor.accumulate(marks == ord('"')) ^ in_string
        opens, closes, commas = ((marks == mark) & ~quoted for mark in b"[],")
        depths = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32)
        limits.JSON_NESTING.check(path, depth + int(depths.max()))
        count += int(np.count_nonzero(opens | commas))
        values.check(path, count)
        in_string, depth = bool(quoted[-1]), depth + int(depths[-1])


def _parse(content: bytes) -> Any:
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError:
        if b"NaN" not in content and b"Infinity" not in content:
            raise
    value = json.loads(content.decode())  # Python writes NaN and Infinity, and reads them
    json.dumps(value, ensure_ascii=False).encode()  # refuses lone surrogates, as orjson does
    return value


def _parse_json(path: Path, content: bytes, values: limits.Limit) -> Any:
    check_structure(path, content, values)
    try:
        return _parse(content)
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"{path}: is truncated or is not valid JSON: {error}") from None


def parse_object(path: Path, content: bytes, values: limits.Limit) -> dict[str, Any]:
    if not isinstance(value := _parse_json(path, content, values), dict):
        raise ModelFileError(f"{path}: must hold a JSON object")
    return value


Opener: TypeAlias = Callable[[Path], AbstractContextManager[tuple[BinaryIO, int]]]

# What a failed download leaves in a file's place.
_FAILED_DOWNLOADS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself; run `git lfs pull`",
    b"<!doctype html": "is a web page, not the file itself; download it again",
    b"<html": "is a web page, not the file itself; download it again",
}


@contextmanager
def opened(path: Path, error: type[MoeError] = ModelFileError) -> Iterator[tuple[BinaryIO, int]]:
    """Gives the open file and its size in bytes."""
    try:
        if path.exists() and not path.is_file():
            raise error(f"{path}: is not a regular file")
        with path.open("rb") as file:
            start = file.read(64).removeprefix(codecs.BOM_UTF8).lstrip().lower()
            for prefix, cause in _FAILED_DOWNLOADS.items():
                if start.startswith(prefix):
                    raise error(f"{path}: {cause}")
            file.seek(0)
            yield file, os.fstat(file.fileno()).st_size
    except FileNotFoundError:
        raise error(f"{path}: is missing") from None
    except OSError as failure:
        raise error(f"{path}: cannot be read: {failure.strerror}") from failure


@dataclass(frozen=True, slots=True)
class Span:
    """A range of a file's bytes."""

    file: Path
    offset: int
    size: int

    def pieces(self, piece_bytes: int) -> Iterator[bytes]:
        """The file is not held open between pieces, so a reader may stop at any point."""
        for start in range(self.offset, self.offset + self.size, piece_bytes):
            end = min(start + piece_bytes, self.offset + self.size)
            with opened(self.file) as (file, _):
                file.seek(start)
                piece = file.read(end - start)
            if start + len(piece) < end:
                cause = f"is truncated before byte {end}; download it again"
                raise ModelFileError(f"{self.file}: {cause}")
            yield piece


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


def read_json(path: Path, most: limits.JsonLimits) -> Any:
    return _parse_json(path, read_utf8(path, most.size), most.values)


def read_object(path: Path, most: limits.JsonLimits = limits.SETTINGS) -> dict[str, Any]:
    return parse_object(path, read_utf8(path, most.size), most.values)

"""Keeps the names that come with a download from leading to the user's other files."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

from moe_sdk._base.errors import ModelFileError

# The Hub's cache links each name to a blob, which may link on to a store that repositories share.
_BLOB = re.compile(r"/(models--[^/]+/blobs/[^/]+|([0-9a-f]{2})/\2[0-9a-f]{62})\Z")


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
    homes: tuple[Path, ...]
    """The folders, with no link in their paths, in which its files may really be."""

    @classmethod
    def of(cls, path: Path, named: str | None = None) -> Self:
        """The user chose the folder and the `named` file in it, so those links lead anywhere."""
        beside_named = [] if named is None else [_real(path / named).parent]
        # A repository of the cache may itself be a link, to another disk.
        blobs = [
            _real(parent.with_name("blobs"))
            for parent in path.absolute().parents
            if parent.match("models--*/snapshots")
        ]
        return cls(path, (_real(path), *beside_named, *blobs))

    def has(self, name: str) -> bool:
        """A broken link counts, so that it is reported and not taken for an absent option."""
        return os.path.lexists(self.path / name)

    def file(self, name: str) -> Path:
        path = self.path / name
        real = _real(path)
        if not any(map(real.is_relative_to, self.homes)) and not _BLOB.search(real.as_posix()):
            raise ModelFileError(
                f"{path}: links to {real}, outside the model's folder; if the link is your own, "
                "give it as the model, or copy the file in"
            )
        return path

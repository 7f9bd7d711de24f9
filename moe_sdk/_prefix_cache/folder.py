"""The files of a prefix cache. Everything here blocks: call it off the loop.

A file is one piece of state, a CRC-32 of its name and those bytes, and zeros to the end of a block.
A name always means the same state, so there is no index to keep in step, and readers need no lock.
Writers take one, which lets them count the folder's size. Nothing is flushed: what a power cut
spoils fails its checksum.
"""

import errno
import mmap
import os
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

import filelock

from moe_sdk._base.errors import SnapshotError
from moe_sdk._native.image import PART_BYTES, parts

# Copies the bytes of a named piece, from an offset, into a buffer.
Fill: TypeAlias = Callable[[str, int, memoryview], None]

_CHECKSUM_BYTES = 4
_DISK_BLOCK_BYTES = 4096
# Making room looks at every file, so it frees enough for the next several writes.
_SHARE_KEPT = 0.9
_SECONDS_FOR_THE_LOCK = 30


def _disk_bytes(file_bytes: int) -> int:
    return -(-file_bytes // _DISK_BLOCK_BYTES) * _DISK_BLOCK_BYTES


def _file_bytes(piece_bytes: int) -> int:
    return _disk_bytes(piece_bytes + _CHECKSUM_BYTES)


def _trailer(checksum: int, piece_bytes: int) -> bytes:
    return checksum.to_bytes(_CHECKSUM_BYTES).ljust(_file_bytes(piece_bytes) - piece_bytes, b"\0")


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _age(entry: os.DirEntry[str]) -> tuple[int, int]:
    """The least goes first. A piece is of no use without those before it, so the last ones go."""
    end = entry.name.partition("-")[0]
    return entry.stat(follow_symlinks=False).st_mtime_ns, -int(end) if end.isdecimal() else 0


class Folder:
    def __init__(self, parent: Path, limit_bytes: int) -> None:
        # A folder of its own, since everything in it may be deleted.
        self.path = parent / "moe-sdk-prefixes"
        self._limit_bytes = limit_bytes
        self._lock_file, self._size_file = self.path / "lock", self.path / "size"
        self._partial_file = self.path / "partial"
        # Filling the page cache can take longer than the disk does, and pushes Experts out of it.
        self._direct_flag: int = getattr(os, "O_DIRECT", 0)
        self._seconds_for_the_lock: float = _SECONDS_FOR_THE_LOCK

    def open(self) -> None:
        """Also brings the folder within its size, unless another process is writing."""
        try:
            with suppress(filelock.Timeout), self._locked(0):
                self._record_size(self._trim(self._limit_bytes, keeping=()))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # a full disk can still be read
                raise SnapshotError(
                    f"{self.path.parent}: cannot hold a prefix cache: {error.strerror}"
                ) from error

    @contextmanager
    def _locked(self, seconds: float) -> Iterator[None]:
        """Makes the folder too, since a user may delete it at any time."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if sys.platform != "win32":
            if self.path.lstat().st_uid != os.geteuid() or self.path.is_symlink():
                raise PermissionError(None, f"{self.path.name} in it is a link, or another user's")
            self.path.chmod(0o700)
        with filelock.FileLock(self._lock_file, timeout=seconds, mode=0o600):
            self._seconds_for_the_lock = _SECONDS_FOR_THE_LOCK
            yield

    def holds(self, name: str, size_bytes: int) -> bool:
        try:
            status = (self.path / name).lstat()
        except OSError:
            return False
        return stat.S_ISREG(status.st_mode) and status.st_size == _file_bytes(size_bytes)

    def read(self, name: str, size_bytes: int, take: Callable[[int, memoryview], None]) -> bool:
        """False if the piece has gone, or is damaged, and what was taken is then of no use."""
        checksum = zlib.crc32(name.encode())
        try:
            with open(self.path / name, "rb", opener=_private) as file:
                for offset, part in parts(size_bytes):
                    file.readinto(part)
                    checksum = zlib.crc32(part, checksum)
                    take(offset, part)
                if file.read(2 * _DISK_BLOCK_BYTES) == _trailer(checksum, size_bytes):
                    return True
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # no fault of the file
                return False
        with suppress(OSError):
            (self.path / name).unlink()
        return False

    def touch(self, names: Iterable[str]) -> None:
        now = time.time_ns()
        for name in names:
            with suppress(OSError):
                os.utime(self.path / name, ns=(now, now))

    def write(self, sizes: Mapping[str, int], fill: Fill) -> None:
        """Stores as many of the first pieces as the limit allows. Raises OSError."""
        kept: dict[str, int] = {}
        room_bytes = self._limit_bytes
        for name, size_bytes in sizes.items():
            if (room_bytes := room_bytes - _file_bytes(size_bytes)) < 0:
                break
            kept[name] = size_bytes
        # After one wait in vain there is no other, since the lock's holder may be suspended.
        seconds, self._seconds_for_the_lock = self._seconds_for_the_lock, 0
        with self._locked(seconds):
            new = {name: size for name, size in kept.items() if not self.holds(name, size)}
            new_bytes = sum(_file_bytes(size) for size in new.values())
            if (used_bytes := self._recorded_size()) + new_bytes > self._limit_bytes:
                most_bytes = int(self._limit_bytes * _SHARE_KEPT) - new_bytes
                used_bytes = self._trim(most_bytes, keeping=kept.keys() - new.keys())
            # Beforehand, so that a kill leaves the figure too high and never too low.
            self._record_size(used_bytes + new_bytes)
            try:
                self._write_pieces(new, fill)
            finally:
                self._partial_file.unlink(missing_ok=True)
                self.touch(kept)

    def _write_pieces(self, sizes: Mapping[str, int], fill: Fill) -> None:
        buffer = memoryview(mmap.mmap(-1, PART_BYTES + _DISK_BLOCK_BYTES))  # which is aligned
        for name, size_bytes in sizes.items():
            try:
                self._write_piece(name, size_bytes, fill, buffer)
            except OSError as error:
                if error.errno != errno.EINVAL or not self._direct_flag:
                    raise
                self._direct_flag = 0  # some file systems refuse it
                self._write_piece(name, size_bytes, fill, buffer)

    def _write_piece(self, name: str, size_bytes: int, fill: Fill, buffer: memoryview) -> None:
        def opener(path: str, flags: int) -> int:
            return _private(path, flags | self._direct_flag)

        checksum = zlib.crc32(name.encode())
        self._partial_file.unlink(missing_ok=True)
        with open(self._partial_file, "xb", buffering=0, opener=opener) as file:
            for offset in range(0, size_bytes, PART_BYTES):
                count = min(PART_BYTES, size_bytes - offset)
                fill(name, offset, buffer[:count])
                checksum = zlib.crc32(buffer[:count], checksum)
                trailer = _trailer(checksum, size_bytes) if offset + count == size_bytes else b""
                end = count + len(trailer)
                buffer[count:end] = trailer
                if file.write(buffer[:end]) != end:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._partial_file.replace(self.path / name)

    def _recorded_size(self) -> int:
        """More than the limit if it is unknown, so that the files are counted again."""
        with suppress(OSError), self._size_file.open("rb") as file:
            if (digits := file.read(20)).isdigit():
                return int(digits)
        return self._limit_bytes + 1

    def _record_size(self, size_bytes: int) -> None:
        with open(self._size_file, "wb", opener=_private) as file:
            file.write(b"%d" % size_bytes)

    def _trim(self, most_bytes: int, keeping: Iterable[str]) -> int:
        """Deletes the pieces that were used longest ago. Returns the size of the rest."""
        self._partial_file.unlink(missing_ok=True)
        found = []
        with os.scandir(self.path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # a reader has found it damaged
                    if entry.name not in (self._lock_file.name, self._size_file.name):
                        size_bytes = _disk_bytes(entry.stat(follow_symlinks=False).st_size)
                        found.append((_age(entry), entry.name, size_bytes))
        used_bytes, spared = sum(size for _, _, size in found), set(keeping)
        for _, name, size_bytes in sorted(found):
            if used_bytes > most_bytes and name not in spared:
                with suppress(OSError):
                    (self.path / name).unlink(missing_ok=True)
                    used_bytes -= size_bytes
        return used_bytes

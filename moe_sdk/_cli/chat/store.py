"""Named conversations on disk: a folder for each, which one chat at a time may hold."""

import re
import shutil
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import filelock

from moe_sdk._checkpoints import writing
from moe_sdk._cli import folders
from moe_sdk._cli.chat.transcript import ChatError, Transcript

_TRANSCRIPT = "transcript.json"
_NAME = re.compile(r"\w([\w .-]*[\w-])?")
_LONGEST_NAME_BYTES = 200


def _root() -> Path:
    return folders.data_folder() / "conversations"


@contextmanager
def _explained(path: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ChatError(f"{path}: cannot be {verb}: {error.strerror or error}") from None


def _checked(name: str) -> str:
    name = unicodedata.normalize("NFC", name)
    if not _NAME.fullmatch(name) or len(name.encode()) > _LONGEST_NAME_BYTES:
        raise ChatError(
            f"{name[:60]!r} cannot name a conversation; use a few words of letters and digits, "
            "with spaces, '.', '-' or '_' between them"
        )
    return name


def _read(name: str) -> Transcript:
    path = _root() / name / _TRANSCRIPT
    with _explained(path, "read"):
        content = path.read_bytes()
    try:
        return Transcript.decode(content)
    except ValueError as error:
        raise ChatError(f"{path}: {error}") from None


def _saved() -> list[tuple[float, str]]:
    """The time and name of each, the latest first."""
    with _explained(_root(), "read"):
        paths = _root().glob(f"*/{_TRANSCRIPT}")
        return sorted(((path.stat().st_mtime, path.parent.name) for path in paths), reverse=True)


def names() -> list[str]:
    return [name for _, name in _saved()]


def listing() -> list[str]:
    """A line for each."""
    saved, lines = _saved(), []
    width = max((len(name) for _, name in saved), default=0)
    for seconds, name in saved:
        try:
            messages = _read(name).messages
        except ChatError:
            about = "cannot be read"
        else:
            opening = " ".join(messages[0]["content"][:200].split()) if messages else ""
            opening = opening if len(opening) <= 36 else f"{opening[:35]}…"
            about = f"{len(messages):>3} messages  {opening}"
        lines.append(f"{name:<{width}}  {datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}  {about}")
    return lines


class Slot:
    """The right to one name, until `release` or the end of the process."""

    def __init__(self, name: str) -> None:
        self.name = _checked(name)
        self._folder = _root() / self.name
        self.state_path = self._folder / "state.safetensors"
        with _explained(_root(), "written"):
            _root().mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = filelock.FileLock(_root() / f".{self.name}.lock")
            try:
                self._lock.acquire(blocking=False)
            except filelock.Timeout:
                raise ChatError(f"{name!r} is open in another chat; leave that first") from None
            for leftover in self._folder.glob("*.partial"):  # of a chat that was killed
                leftover.unlink()

    def release(self) -> None:
        self._lock.release()

    def exists(self) -> bool:
        with _explained(self._folder, "read"):
            return (self._folder / _TRANSCRIPT).exists()

    def read(self) -> Transcript | None:
        return _read(self.name) if self.exists() else None

    def write(self, transcript: Transcript) -> None:
        path, content = self._folder / _TRANSCRIPT, transcript.encode()
        with _explained(path, "written"), writing.replacing(path, len(content)) as file:
            file.write(content)

    def delete(self) -> None:
        if not self.exists():
            raise ChatError(f"there is no conversation named {self.name!r}")
        with _explained(self._folder, "deleted"):
            shutil.rmtree(self._folder)


@contextmanager
def claimed(name: str) -> Iterator[Slot]:
    """Releases the name only if the body fails."""
    slot = Slot(name)
    try:
        yield slot
    except BaseException:
        slot.release()
        raise


def delete(name: str) -> None:
    with claimed(name) as slot:
        slot.delete()
    slot.release()

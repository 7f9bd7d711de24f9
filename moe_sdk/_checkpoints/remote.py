"""Reads the headers of files on the Hugging Face Hub without downloading the files."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from moe_sdk._base.errors import ModelFileError, MoeError
from moe_sdk._checkpoints import files

_REQUEST_BYTES = 1 << 20


def cause_of(error: Exception) -> str:
    """One line for an error of the Hub's client."""
    return " ".join(str(error).split()) or type(error).__name__


def _ranged_get(url: str, first: int, count: int) -> bytes:
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = build_hf_headers() | {
        "Range": f"bytes={first}-{first + count - 1}",
        "Accept-Encoding": "identity",
    }
    with get_session().stream("GET", url, headers=headers, timeout=60) as response:
        response.raise_for_status()
        # A server that ignores the range sends the whole file, of which only the start is taken.
        skipped = 0 if response.status_code == 206 else first
        content = bytearray()
        for chunk in response.iter_bytes():
            content += chunk
            if len(content) >= skipped + count:
                break
    return bytes(content[skipped : skipped + count])


class _RemoteFile(io.RawIOBase):
    def __init__(self, url: str, size: int) -> None:
        self._url = url
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._position)
        content = _ranged_get(self._url, self._position, count) if count else b""
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


@dataclass(frozen=True, slots=True)
class RemoteFolder:
    """A repository, as if it were the folder `root`, which may hold some of its files."""

    repository: str
    root: Path

    @contextmanager
    def opened(self, path: Path) -> Iterator[tuple[BinaryIO, int]]:
        import huggingface_hub as client

        if path.exists():
            with files.opened(path) as local:
                yield local
            return
        name = path.relative_to(self.root).as_posix()
        try:
            url = client.hf_hub_url(self.repository, name)
            size = client.get_hf_file_metadata(url).size or 0
            with io.BufferedReader(_RemoteFile(url, size), _REQUEST_BYTES) as file:
                yield file, size
        except MoeError:
            raise
        except Exception as error:  # the client lets its HTTP library's errors through
            raise ModelFileError(
                f"{self.repository}: the Hugging Face Hub did not supply {name}: {cause_of(error)}"
            ) from error

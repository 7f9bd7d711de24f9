"""Requests to the Hugging Face Hub, each with a time limit. Everything here blocks.

The Hub's client is slow to import, so it is imported only where it is called. It never gets to
print, and each of its failures becomes a ModelFileError. Its own listing and its file system would
wait for ever on a silent server, so those two requests are made here.
"""

import io
import logging
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

from moe_sdk._base.errors import ModelFileError, MoeError
from moe_sdk._checkpoints.source import HubSource

SECONDS_TO_ANSWER = 20.0
_FIRST_RANGE_BYTES = 16 << 10
_LARGEST_RANGE_BYTES = 4 << 20


def one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


@contextmanager
def calling_client(failure: str) -> Iterator[None]:
    """Mutes, for this thread, the handler through which the client prints its warnings."""
    import huggingface_hub.utils.logging  # noqa: F401 - installs that handler

    thread = threading.get_ident()

    def from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    handlers = list(logging.getLogger("huggingface_hub").handlers)
    for handler in handlers:
        handler.addFilter(from_another_thread)
    try:
        yield
    except MoeError:
        raise
    except Exception as error:  # the client lets its HTTP library's errors through
        raise ModelFileError(f"{failure}: {one_line(error)}") from error
    finally:
        for handler in handlers:
            handler.removeFilter(from_another_thread)


@contextmanager
def _get(url: str, seconds: float, **headers: str) -> Iterator[Any]:
    from huggingface_hub import get_session, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers |= build_hf_headers()
    with get_session().stream("GET", url, headers=headers, timeout=seconds) as response:
        hf_raise_for_status(response)
        yield response


@dataclass(frozen=True, slots=True)
class Listed:
    size_bytes: int
    blob: str
    """What the cache names the file's content."""


def list_files(source: HubSource, seconds: float) -> dict[str, Listed]:
    from huggingface_hub import constants

    revision, files = quote(source.revision or "main", safe=""), {}
    url = f"{constants.ENDPOINT}/api/models/{source.repository}/tree/{revision}?recursive=true"
    while url:
        with _get(url, seconds) as response:
            response.read()
            for entry in (each for each in response.json() if each["type"] == "file"):
                blob = (entry.get("lfs") or entry).get("oid")
                files[entry["path"]] = Listed(entry.get("size") or 0, str(blob))
            url = response.links.get("next", {}).get("url")
    return files


class _RemoteFile(io.RawIOBase):
    """Reads a file from its start, in ranges that grow. A mirror may send it whole instead."""

    def __init__(self, url: str) -> None:
        self.size_bytes = 0
        self._pieces = self._read(url)
        self._held = next(self._pieces, b"")

    def _read(self, url: str) -> Generator[bytes]:
        position, length = 0, _FIRST_RANGE_BYTES
        while position < self.size_bytes or not position:
            wanted = {"Range": f"bytes={position}-{position + length - 1}"}
            with _get(url, SECONDS_TO_ANSWER, **wanted, **{"Accept-Encoding": "identity"}) as reply:
                stated = reply.headers.get("content-range") or reply.headers["content-length"]
                self.size_bytes, first = int(stated.rpartition("/")[2]), position
                if position and "content-range" not in reply.headers:
                    return
                for piece in reply.iter_bytes():
                    position += len(piece)
                    yield piece
            if position == first:
                return
            length = min(4 * length, _LARGEST_RANGE_BYTES)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._held = self._held or next(self._pieces, b"")
        count = min(len(buffer), len(self._held))
        buffer[:count], self._held = self._held[:count], self._held[count:]
        return count

    def close(self) -> None:
        self._pieces.close()
        super().close()


@contextmanager
def opened(source: HubSource, name: str) -> Iterator[tuple[BinaryIO, int]]:
    from huggingface_hub import hf_hub_url

    with calling_client(f"{source.repository}: the Hugging Face Hub did not supply {name}"):
        url = hf_hub_url(source.repository, name, revision=source.revision)
        with closing(remote := _RemoteFile(url)):
            yield io.BufferedReader(remote), remote.size_bytes


def cached_folder(source: HubSource) -> Path | None:
    """The cache's snapshot of the revision. Only some of its files are ever fetched."""
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                source.repository,
                revision=source.revision,
                local_files_only=True,
                ignore_patterns="*",
            )
        )
    except FileNotFoundError:
        return None


def cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def blob_folder(source: HubSource) -> Path:
    return cache_folder() / f"models--{source.repository.replace('/', '--')}" / "blobs"


def download(source: HubSource, name: str, advance: Callable[[int, int], None]) -> Path:
    """`advance` gets the bytes that are done and all of them, and may raise to stop."""
    from huggingface_hub import hf_hub_download
    from tqdm.std import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        """The client reports progress only to a tqdm bar. This bar draws nothing."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**{**options, "disable": True, "file": io.StringIO()})

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            advance(int(self.n), int(self.total or 0))

        # Having these stops Xet transfers from opening a second bar for the same file.
        def update_transfer(self, *_: Any, **__: Any) -> None:
            advance(int(self.n), int(self.total or 0))

        set_transfer_postfix_str = update_transfer

    advance(0, 0)
    with calling_client(f"{source.repository}: the Hugging Face Hub did not supply {name}"):
        path = hf_hub_download(source.repository, name, revision=source.revision, tqdm_class=Bar)
    return Path(path)

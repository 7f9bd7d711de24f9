"""Brings a model from the Hugging Face Hub into its cache, with progress and cancellation."""

import contextlib
import io
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import anyio

from moe_sdk._base.concurrency import task_group
from moe_sdk._base.errors import ModelFileError, MoeError
from moe_sdk._base.progress import Progress, ProgressCallback, report
from moe_sdk._base.threads import in_daemon_thread
from moe_sdk._checkpoints import files, gguf, safetensors
from moe_sdk._checkpoints.files import check_name
from moe_sdk._checkpoints.source import HubSource, Place, choose_gguf, parse_source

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


_TEXT_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_POLL_SECONDS = 0.05


class _AbandonedError(Exception):
    """Unwinds the download's thread once nobody waits for it."""


@contextlib.contextmanager
def _quiet_client() -> Iterator[None]:
    """The client prints warnings through a handler of its own; this mutes it for this thread."""
    thread = threading.get_ident()

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    handlers = list(logging.getLogger("huggingface_hub").handlers)
    for handler in handlers:
        handler.addFilter(from_elsewhere)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(from_elsewhere)


class _Download:
    """Runs on a thread of its own. The event loop only reads `progress` and sets `abandoned`."""

    def __init__(self, source: HubSource, *, headers_only: bool) -> None:
        self._source = source
        self._headers_only = headers_only
        self._offline = False
        self.progress: Progress | None = None
        self.abandoned = False

    def run(self) -> Place:
        try:
            import huggingface_hub.utils.logging  # noqa: F401 - installs the handler to be muted

            with _quiet_client():
                return self._fetch_model()
        except MoeError:
            raise
        except Exception as error:  # the client lets its HTTP library's errors through
            raise ModelFileError(
                f"{self._source.repository}: is not a local path, and the Hugging Face Hub did "
                f"not supply it: {cause_of(error)}"
            ) from error

    def _list_files(self) -> list[str]:
        """The repository's files or, when the Hub cannot be reached, those in the cache."""
        import huggingface_hub as client

        try:
            return client.list_repo_files(self._source.repository)
        except Exception:
            cache = Path(client.constants.HF_HUB_CACHE)
            folder = cache / f"models--{self._source.repository.replace('/', '--')}"
            if not (folder / "refs/main").is_file():
                raise
            self._offline = True
            snapshot = folder / "snapshots" / (folder / "refs/main").read_text().strip()
            return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]

    def _fetch_model(self) -> Place:
        repository, names = self._source.repository, self._list_files()
        remote = self._headers_only and not self._offline
        has_index = safetensors.INDEX_FILE in names
        if self._source.quantization or not (has_index or safetensors.SINGLE_FILE in names):
            first = choose_gguf(repository, names, self._source.quantization)
            parts = gguf.split_names(check_name(repository, first))
            if remote and not all(map(self._is_cached, parts)):
                root = Path(repository)
                return Place(root / parts[0], RemoteFolder(repository, root).opened)
            paths = [self._fetch(name) for name in parts]
            return Place(paths[0])
        for name in _TEXT_FILES:
            if name in names:
                self._fetch(name)
        shards = [safetensors.SINGLE_FILE]
        if safetensors.SINGLE_FILE not in names:
            shards = safetensors.shard_names(self._fetch(safetensors.INDEX_FILE))
        root = self._fetch("config.json").parent
        if remote:
            return Place(root, RemoteFolder(repository, root).opened)
        for name in shards:
            self._fetch(name)
        return Place(root)

    def _is_cached(self, name: str) -> bool:
        import huggingface_hub as client

        return isinstance(client.try_to_load_from_cache(self._source.repository, name), str)

    def _advance(self, name: str, done: int, total: int) -> None:
        if self.abandoned:
            raise _AbandonedError
        if done > 0:
            self.progress = Progress(stage="download", done=done, total=max(done, total), file=name)

    def _fetch(self, name: str) -> Path:
        import huggingface_hub as client
        from tqdm.std import tqdm

        advance = self._advance
        advance(name, 0, 0)

        class Bar(tqdm):  # type: ignore[type-arg]
            """The client's one way to report progress; this one draws nothing."""

            def __init__(self, **options: Any) -> None:
                super().__init__(**{**options, "disable": True, "file": io.StringIO()})

            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                advance(name, int(self.n), int(self.total or 0))

            # Having these stops Xet transfers from opening a second bar for the same file.
            def update_transfer(self, *_: Any, **__: Any) -> None:
                advance(name, int(self.n), int(self.total or 0))

            set_transfer_postfix_str = update_transfer

        path = client.hf_hub_download(
            self._source.repository, name, tqdm_class=Bar, local_files_only=self._offline
        )
        return Path(path)


async def locate(
    source: str | os.PathLike[str],
    on_progress: ProgressCallback | None,
    *,
    headers_only: bool = False,
) -> Place:
    """Where a model is, once it has been downloaded if it had to be.

    With `headers_only`, its weights stay on the Hub. Cancelled, it returns at once and the
    transfer stops.
    """
    parsed = await in_daemon_thread(lambda: parse_source(source))
    if isinstance(parsed, Path):
        return Place(parsed)
    work, places = _Download(parsed, headers_only=headers_only), list[Place]()

    async def download() -> None:
        places.append(await in_daemon_thread(work.run))

    reported = None
    try:
        async with task_group() as tasks:
            tasks.start_soon(download)
            while not places or work.progress != reported:
                if (progress := work.progress) is not None and progress != reported:
                    await report(on_progress, reported := progress)
                await anyio.sleep(_POLL_SECONDS)
    finally:
        work.abandoned = True
    return places[0]

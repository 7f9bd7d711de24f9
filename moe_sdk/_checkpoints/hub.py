"""Brings a model from the Hugging Face Hub into its cache, with progress and cancellation.

The Hub's client is slow to import, so it is imported only where it is called. It never gets to
print, and each of its failures becomes a ModelFileError.
"""

import io
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import anyio

from moe_sdk._base.concurrency import in_daemon_thread, task_group
from moe_sdk._base.errors import ModelFileError, MoeError
from moe_sdk._base.progress import Progress, ProgressCallback, report
from moe_sdk._checkpoints import files, gguf, safetensors
from moe_sdk._checkpoints.source import HubSource, Place, choose_gguf, parse_source

_log = logging.getLogger(__name__)

_TEXT_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_POLL_SECONDS = 0.05
_BUFFER_BYTES = 256 << 10


class _AbandonedError(Exception):
    """Unwinds the download's thread once nobody waits for it."""


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


@contextmanager
def _calling_client(failure: str) -> Iterator[None]:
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
        raise ModelFileError(f"{failure}: {_one_line(error)}") from error
    finally:
        for handler in handlers:
            handler.removeFilter(from_another_thread)


def _remote_opener(repository: str, root: Path) -> files.Opener:
    """Opens a repository's files as if they were in `root`, which may hold some of them."""
    from huggingface_hub import HfFileSystem

    hub = HfFileSystem(skip_instance_cache=True)  # a shared one would keep stale listings

    @contextmanager
    def opened(path: Path) -> Iterator[tuple[BinaryIO, int]]:
        if path.exists():
            with files.opened(path) as local:
                yield local
            return
        name = path.relative_to(root).as_posix()
        with _calling_client(f"{repository}: the Hugging Face Hub did not supply {name}"):
            # A stream, since a mirror that ignores ranges would answer each with the whole file.
            stream: Any = hub.open(f"{repository}/{name}", "rb", block_size=0)
            with io.BufferedReader(stream, _BUFFER_BYTES) as file:
                yield file, hub.size(f"{repository}/{name}")

    return opened


class _Download:
    """Runs on a thread of its own. The event loop only reads `progress` and sets `abandoned`."""

    def __init__(self, source: HubSource, *, headers_only: bool) -> None:
        self._source = source
        self._headers_only = headers_only
        self._offline = False
        self.progress: Progress | None = None
        self.abandoned = False

    def run(self) -> Place:
        failure = "is not a local path, and the Hugging Face Hub did not supply it"
        with _calling_client(f"{self._source.repository}: {failure}"):
            return self._fetch_model()

    def _list_files(self) -> list[str]:
        """The repository's files or, when the Hub does not list them, those in the cache."""
        import huggingface_hub as client

        repository = self._source.repository
        try:
            return client.list_repo_files(repository)
        except Exception as error:
            try:
                # Only some of a repository's files are ever fetched, so none is demanded here.
                found = client.snapshot_download(
                    repository, local_files_only=True, ignore_patterns="*"
                )
            except FileNotFoundError:
                raise error from error.__cause__
            _log.warning(
                "%s: using the cached copy, since the Hugging Face Hub did not list its files: %s",
                repository,
                _one_line(error),
            )
        self._offline = True
        return [path.relative_to(found).as_posix() for path in Path(found).rglob("*")]

    def _fetch_model(self) -> Place:
        repository, names = self._source.repository, self._list_files()
        remote = self._headers_only and not self._offline
        has_index = safetensors.INDEX_FILE in names
        if self._source.quantization or not (has_index or safetensors.SINGLE_FILE in names):
            first = choose_gguf(repository, names, self._source.quantization)
            parts = gguf.split_names(files.check_name(repository, first))
            if remote and not all(map(self._is_cached, parts)):
                root = Path(repository)
                return Place(root / parts[0], _remote_opener(repository, root))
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
            return Place(root, _remote_opener(repository, root))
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
            """The client reports progress only to a tqdm bar. This bar draws nothing."""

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
    """Finds a model, and downloads it if it is on the Hub.

    With `headers_only`, the weights stay on the Hub. When cancelled, the call returns at once and
    the transfer stops.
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

"""Brings a model from the Hugging Face Hub into its cache, with progress and cancellation."""

import contextlib
import io
import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import anyio

from moe_sdk._checkpoints import gguf, safetensors
from moe_sdk._checkpoints.source import HubSource, choose_gguf
from moe_sdk._errors import ModelFileError, MoeError
from moe_sdk._progress import Progress, ProgressCallback, report

_TEXT_FILES = (
    "config.json",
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

    def __init__(self, source: HubSource) -> None:
        self._source = source
        self._offline = False
        self.progress: Progress | None = None
        self.abandoned = False
        self.result: Future[Path] = Future()

    def run(self) -> None:
        try:
            import huggingface_hub.utils.logging  # noqa: F401 - installs the handler to be muted

            with _quiet_client():
                self.result.set_result(self._fetch_model())
        except MoeError as error:
            self.result.set_exception(error)
        except Exception as error:  # the client lets its HTTP library's errors through
            cause = " ".join(str(error).split()) or type(error).__name__
            failure = ModelFileError(
                f"{self._source.repository}: is not a local path, and the Hugging Face Hub did "
                f"not supply it: {cause}"
            )
            failure.__cause__ = error
            self.result.set_exception(failure)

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

    def _fetch_model(self) -> Path:
        names = self._list_files()
        has_index = safetensors.INDEX_FILE in names
        if self._source.quantization or not (has_index or safetensors.SINGLE_FILE in names):
            first = choose_gguf(self._source.repository, names, self._source.quantization)
            paths = [self._fetch(name) for name in gguf.split_names(first)]
            return paths[0]
        for name in _TEXT_FILES:
            if name in names:
                self._fetch(name)
        if safetensors.SINGLE_FILE in names:
            return self._fetch(safetensors.SINGLE_FILE).parent
        index = self._fetch(safetensors.INDEX_FILE)
        for name in safetensors.shard_names(index):
            self._fetch(name)
        return index.parent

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


async def download(source: HubSource, on_progress: ProgressCallback | None) -> Path:
    """The local path of the model. Cancelled, it returns at once and the transfer stops."""
    work = _Download(source)
    threading.Thread(target=work.run, name="moe-download", daemon=True).start()
    reported = None
    try:
        while True:
            finished = work.result.done()
            if (progress := work.progress) is not None and progress != reported:
                await report(on_progress, reported := progress)
            if finished:
                return work.result.result()
            await anyio.sleep(_POLL_SECONDS)
    finally:
        work.abandoned = True

"""Brings a model from the Hugging Face Hub into its cache, with progress and cancellation.

That takes two steps, so that a model can be refused by its headers before any weight is fetched:
`locate` gets the small files, and `fetch_weights` the rest.
"""

import logging
import os
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import anyio

from moe_sdk._base.concurrency import in_daemon_thread, task_group
from moe_sdk._base.errors import ModelFileError
from moe_sdk._base.progress import Progress, ProgressCallback, report
from moe_sdk._checkpoints import files, gguf, hub_client, safetensors
from moe_sdk._checkpoints.hub_client import Listed
from moe_sdk._checkpoints.source import HubSource, choose_gguf, head_files, parse_source

_log = logging.getLogger(__name__)

_TEXT_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    *files.TEMPLATE_FILES.values(),
    files.MODULES_FILE,
    files.POOLING_FILE,
)
_POLL_SECONDS = 0.05
# A model that is in the cache is not worth a long wait for a newer one.
_SECONDS_IF_CACHED = 4.0
# The client retries by itself, and some of its requests have no limit.
_SECONDS_WITHOUT_PROGRESS = 120.0


@dataclass(frozen=True, slots=True)
class Place:
    """Where a checkpoint is."""

    path: Path
    remote: "_Remote | None" = None
    """Set while some of its weights are only on the Hub."""
    heads: Mapping[str, Path | HubSource] = field(default_factory=dict)
    """The GGUF draft heads in its folder or its repository, by name, the likeliest first."""

    def opened(self, path: Path) -> AbstractContextManager[tuple[BinaryIO, int]]:
        if self.remote is None or path.exists():
            return files.opened(path)
        return hub_client.opened(self.remote.source, path.relative_to(self.remote.root).as_posix())


@dataclass(frozen=True, slots=True)
class _Remote:
    source: HubSource
    root: Path
    """The folder that stands for the repository."""
    weights: Mapping[str, Listed]


class _AbandonedError(Exception):
    """Unwinds the download's thread once nobody waits for it."""


def _model_files(
    source: HubSource, names: Sequence[str], fetch: Callable[[str], Path]
) -> tuple[Path | None, list[str]]:
    """Fetches the model's small files. Returns their folder, if it has any, and its weights."""
    folder = PurePosixPath(source.folder)
    names = [name for name in names if PurePosixPath(name).is_relative_to(folder)]
    single, index = (
        str(folder / each) for each in (safetensors.SINGLE_FILE, safetensors.INDEX_FILE)
    )
    if source.quantization or not {single, index} & set(names):
        first = choose_gguf(source.repository, names, source.quantization)
        return None, gguf.split_names(files.check_name(source.repository, first))
    config = fetch(str(folder / "config.json"))
    for name in {str(folder / each) for each in _TEXT_FILES}.intersection(names):
        fetch(name)
    shards = [safetensors.SINGLE_FILE] if single in names else safetensors.shard_names(fetch(index))
    return config.parent, [str(folder / name) for name in shards]


def _from_cache(source: HubSource, snapshot: Path, listed: Mapping[str, Listed] | None) -> Place:
    """Raises ModelFileError unless the cache has every file, as the Hub lists it if it does."""

    def cached(name: str) -> Path:
        path = snapshot / name
        blob = listed[name].blob if listed and name in listed else None
        if not path.exists() or blob not in (
            None,
            path.readlink().name if path.is_symlink() else "",
        ):
            raise ModelFileError(f"{name} is not in the cache")
        return path

    held = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
    folder, weights = _model_files(source, list(listed or held), cached)
    paths = list(map(cached, weights))
    heads = {name: snapshot / name for name in head_files(held, paths[0].name)}
    return Place(folder or paths[0], heads=heads)


class _Download:
    """Runs on a thread of its own. The event loop only reads `progress` and sets `abandoned`."""

    def __init__(self, source: HubSource) -> None:
        self.source = source
        self.progress: Progress | None = None
        self.active_at = time.monotonic()
        self.abandoned = False

    def _fetch(self, name: str) -> Path:
        def advance(done: int, total: int) -> None:
            if self.abandoned:
                raise _AbandonedError
            self.active_at = time.monotonic()
            if done > 0:
                total = max(done, total)
                self.progress = Progress(stage="download", done=done, total=total, file=name)

        return hub_client.download(self.source, name, advance)

    def _cached(self, snapshot: Path | None, listed: Mapping[str, Listed] | None) -> Place | None:
        try:
            return None if snapshot is None else _from_cache(self.source, snapshot, listed)
        except ModelFileError:
            return None

    def locate(self) -> Place:
        source, failure = (
            self.source,
            "is not a local path, and the Hugging Face Hub did not supply it",
        )
        with hub_client.calling_client(f"{source.repository}: {failure}"):
            snapshot = hub_client.cached_folder(source)
            place = self._cached(snapshot, None)
            seconds = _SECONDS_IF_CACHED if place else hub_client.SECONDS_TO_ANSWER
            try:
                listed = hub_client.list_files(source, seconds)
            except Exception as error:
                if place is None:
                    raise
                _log.warning(
                    "%s: using the cached copy, since the Hugging Face Hub did not list its "
                    "files: %s",
                    source.repository,
                    hub_client.one_line(error),
                )
                return place
            place = self._cached(snapshot, listed) or self._remote(snapshot, listed)
        names = head_files(listed, place.path.name)
        heads = {name: replace(source, quantization=name, folder="") for name in names}
        return replace(place, heads=heads)

    def _remote(self, snapshot: Path | None, listed: Mapping[str, Listed]) -> Place:
        source = self.source
        folder, names = _model_files(source, list(listed), self._fetch)
        weights = {name: listed.get(name, Listed(0, "")) for name in names}
        if snapshot is not None and all(
            (snapshot / name).exists() and (snapshot / name).stat().st_size == each.size_bytes
            for name, each in weights.items()
        ):  # the listing cannot tell whether they have changed, but the client can
            paths = list(map(self._fetch, names))
            return Place(folder or paths[0])
        root = Path(source.repository)
        if folder is not None:
            root = folder.joinpath("x").parents[len(PurePosixPath(source.folder).parts)]
        return Place(folder or root / names[0], _Remote(source, root, weights))

    def fetch_weights(self, place: Place, remote: _Remote) -> Place:
        _check_room(remote)
        paths = [self._fetch(name) for name in remote.weights]
        return Place(place.path if place.path.is_dir() else paths[0], heads=place.heads)

    async def run(self, work: Callable[[], Place], on_progress: ProgressCallback | None) -> Place:
        """When cancelled, it returns at once and the transfer stops."""
        places: list[Place] = []

        async def download() -> None:
            places.append(await in_daemon_thread(work))

        reported = None
        try:
            async with task_group() as tasks:
                tasks.start_soon(download)
                while not places or self.progress != reported:
                    if (progress := self.progress) is not None and progress != reported:
                        await report(on_progress, reported := progress)
                    elif time.monotonic() > self.active_at + _SECONDS_WITHOUT_PROGRESS:
                        raise ModelFileError(
                            f"{self.source.repository}: the Hugging Face Hub has sent nothing for "
                            f"{_SECONDS_WITHOUT_PROGRESS:g} s; try again"
                        )
                    await anyio.sleep(_POLL_SECONDS)
        finally:
            self.abandoned = True
        return places[0]


def _check_room(remote: _Remote) -> None:
    """What an earlier download left, whole or in part, needs no new room."""
    blobs, needed = hub_client.blob_folder(remote.source), 0
    try:
        for name, each in remote.weights.items():
            held = [remote.root / name, *(blobs.glob(f"{each.blob}*") if each.blob else ())]
            sizes = (path.stat().st_size for path in held if path.exists())
            needed += max(each.size_bytes - max(sizes, default=0), 0)
        folder = next(path for path in (blobs, *blobs.absolute().parents) if path.exists())
        free = shutil.disk_usage(folder).free
    except OSError as error:
        raise ModelFileError(f"{blobs}: cannot be read: {error.strerror}") from error
    if needed > free:
        raise ModelFileError(
            f"{remote.source.repository}: needs {needed:,} more bytes, and the disk of {folder} "
            f"has {free:,} free; make room, or set HF_HOME to a folder on another disk"
        )


def _local(path: Path) -> Place:
    beside: dict[str, Path] = {}
    with suppress(OSError):  # a file may be readable in a folder that cannot be listed
        beside = {each.name: each for each in (path if path.is_dir() else path.parent).iterdir()}
    names = head_files(beside, path.name)
    return Place(path, heads={name: beside[name] for name in names if name in beside})


async def locate(
    source: str | os.PathLike[str] | HubSource, on_progress: ProgressCallback | None
) -> Place:
    """Finds a model. If it is on the Hub, all but its weights are downloaded."""
    parsed = (
        source
        if isinstance(source, HubSource)
        else await in_daemon_thread(lambda: parse_source(source))
    )
    if isinstance(parsed, Path):
        return await in_daemon_thread(lambda: _local(parsed))
    download = _Download(parsed)
    return await download.run(download.locate, on_progress)


async def fetch_weights(place: Place, on_progress: ProgressCallback | None) -> Place:
    if (remote := place.remote) is None:
        return place
    download = _Download(remote.source)
    return await download.run(lambda: download.fetch_weights(place, remote), on_progress)

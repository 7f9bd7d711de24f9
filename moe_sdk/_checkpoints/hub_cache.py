"""The models in the Hugging Face cache, as its own client sees them. Everything here blocks."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from moe_sdk._base.errors import ModelFileError
from moe_sdk._checkpoints import gguf, hub_client, safetensors
from moe_sdk._checkpoints.source import HubSource, choose_gguf, first_ggufs

if TYPE_CHECKING:
    from huggingface_hub import CachedFileInfo, CachedRevisionInfo, DeleteCacheStrategy, HFCacheInfo

_SIDECAR = re.compile(
    r"(?P<folder>(?:.*/)?)moe-sdk/(?P<model>[^/]+)\.(?P<encoding>\w+)\.safetensors"
)
_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.(?:gguf|safetensors)\Z")


@dataclass(frozen=True, kw_only=True, slots=True)
class CachedModel:
    name: str
    """As `--model` takes it."""
    revision: "CachedRevisionInfo"
    path: str
    """Of its first GGUF file, or its folder."""
    weights: "list[CachedFileInfo]"
    sidecars: "dict[str, CachedFileInfo]"
    """By their encoding."""

    @property
    def size_bytes(self) -> int:
        return sum(file.size_on_disk for file in self.weights)

    @property
    def is_whole(self) -> bool:
        shard = _SHARD.search(self.weights[0].file_name)
        return shard is None or len(self.weights) >= int(shard[1])


@dataclass(frozen=True, kw_only=True, slots=True)
class Removal:
    models: list[CachedModel]
    whole_revisions: bool
    """Whether all other files of their revisions go too."""
    strategy: "DeleteCacheStrategy"


def _scan() -> "HFCacheInfo | None":
    from huggingface_hub import scan_cache_dir

    folder = hub_client.cache_folder()
    with hub_client.calling_client(f"{folder}: cannot be read"):
        return scan_cache_dir(folder) if folder.exists() else None


def _revisions(cache: "HFCacheInfo") -> Iterator[tuple[str, "CachedRevisionInfo"]]:
    for repository in cache.repos:
        if repository.repo_type == "model":
            yield from ((repository.repo_id, each) for each in repository.revisions)


def _files(revision: "CachedRevisionInfo") -> "dict[str, CachedFileInfo]":
    root = revision.snapshot_path
    return {file.file_path.relative_to(root).as_posix(): file for file in revision.files}


def _tag(first: str, names: list[str]) -> str:
    """The quantization if that picks this file, and otherwise the file's name."""
    stem = _SHARD.sub("", first).removesuffix(".gguf")
    if found := re.search(r"(?:UD-)?(?:IQ|Q|BF|F|MXFP)\d\w*\Z", stem, re.IGNORECASE):
        with suppress(ModelFileError):
            if choose_gguf("", names, found[0]) == first:
                return found[0]
    return first


def _models_of(repository: str, revision: "CachedRevisionInfo") -> Iterator[CachedModel]:
    files = _files(revision)
    ref = min(revision.refs, default=revision.commit_hash)
    at = "" if "main" in revision.refs else f"@{ref}"
    sidecars = [found for name in files if (found := _SIDECAR.fullmatch(name))]

    def model(name: str, path: str, weights: list[str]) -> CachedModel:
        stems = {each.removesuffix(".safetensors") for each in weights}
        own = [found for found in sidecars if found["folder"] + found["model"] in stems]
        return CachedModel(
            name=name,
            revision=revision,
            path=path,
            weights=[files[each] for each in sorted(weights)],
            sidecars={found["encoding"]: files[found[0]] for found in own},
        )

    for first in first_ggufs(files):
        if weights := [name for name in files if gguf.first_name(name) == first]:
            yield model(f"{repository}{at}:{_tag(first, list(files))}", first, weights)
    signs = (safetensors.SINGLE_FILE, safetensors.INDEX_FILE)
    for folder in {path.parent for path in map(PurePosixPath, files) if path.name in signs}:
        weights = [
            n for n in files if n.endswith(".safetensors") and PurePosixPath(n).parent == folder
        ]
        if weights:
            name = f"hf://{repository}{at}/{folder}" if folder.parts else repository + at
            yield model(name, str(folder), weights)


def cached_models() -> list[CachedModel]:
    revisions = _revisions(cache) if (cache := _scan()) else ()
    models = (model for each in revisions for model in _models_of(*each))
    return sorted(models, key=lambda model: model.name.casefold())


def _is_named(model: CachedModel, source: HubSource) -> bool:
    if source.quantization is None:
        return PurePosixPath(model.path).is_relative_to(source.folder)
    try:
        return choose_gguf("", _files(model.revision), source.quantization) == model.path
    except ModelFileError:
        return False


def plan_removal(source: HubSource) -> Removal | None:
    """Returns None if the cache has nothing of that name. Nothing is deleted yet."""
    cache = _scan()
    if cache is None:
        return None
    revisions = [
        revision
        for repository, revision in _revisions(cache)
        if repository == source.repository
        and source.revision in (None, revision.commit_hash, *revision.refs)
    ]
    held = [model for each in revisions for model in _models_of(source.repository, each)]
    models = [model for model in held if _is_named(model, source)]
    is_part = source.quantization is not None or bool(PurePosixPath(source.folder).parts)
    if not revisions or (is_part and not models):
        return None
    if len(models) < len(held):
        files = (file for model in models for file in (*model.weights, *model.sidecars.values()))
        return Removal(models=models, whole_revisions=False, strategy=cache.delete_files(*files))
    # A fork has the commits of its origin, and the client would take the first that it finds.
    own = frozenset(each for each in cache.repos if revisions[0] in each.revisions)
    strategy = replace(cache, repos=own).delete_revisions(*(each.commit_hash for each in revisions))
    return Removal(models=models, whole_revisions=True, strategy=strategy)

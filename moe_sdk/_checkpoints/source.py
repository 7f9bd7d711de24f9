"""Works out what the `source` of a model means, and opens a local one."""

import difflib
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote

from moe_sdk._base.errors import ModelFileError
from moe_sdk._base.validate import expanded
from moe_sdk._checkpoints import files, gguf, safetensors
from moe_sdk._checkpoints.checkpoint import Checkpoint
from moe_sdk._checkpoints.files import ModelFolder

_REPOSITORY = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
_REVISION = r"refs/(?:pr|convert)/\w+|[^/:@]+"
# As a browser, Ollama and the Hub's own tools write it.
_ADDRESS = re.compile(
    rf"(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://(?:models/)?){_REPOSITORY}"
    rf"(?:(?:@|/(?:tree|blob|resolve|raw)/)(?P<revision>{_REVISION}))?"
    r"(?:/(?P<path>[^:?#]*))?(?::(?P<tag>[\w./-]+))?(?:\?(?P<query>[^#]*))?(?:#.*)?",
    re.ASCII,
)
_HUB_ID = re.compile(
    rf"{_REPOSITORY}(?:@(?P<revision>[\w./-]+))?(?::(?P<tag>[\w./+-]+))?(?:@(?P<last>[\w./-]+))?",
    re.ASCII,
)
_HEAD = re.compile(r"(?:mtp|eagle3|dflash2?|dspark)[-_]", re.IGNORECASE)
# Vision towers, statistics for quantizing, and draft heads, which publishers put beside a model.
_COMPANION = re.compile(
    rf"\A(?:\.|{_HEAD.pattern})|mmproj|(?:\A|[-_.])imatrix(?:[-_]\w+)?\.gguf\Z", re.IGNORECASE
)
_LAST_TAG = re.compile(r"(?:IQ|Q|BF|F|MXFP)\d\w*(?:-\d{5}-of-\d{5})?\.gguf\Z", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class HubSource:
    repository: str
    quantization: str | None = None
    """Or the name of a GGUF file."""
    revision: str | None = None
    folder: str = ""


def _from_address(match: re.Match[str]) -> HubSource:
    shown = parse_qs(match["query"] or "").get("show_file_info", [""])[0]
    path = PurePosixPath(unquote(match["path"] or "") or shown)
    revision = match["revision"] and unquote(match["revision"])
    if path.suffix.lower() == ".gguf":
        return HubSource(match["repository"], str(path), revision)
    folder = path.parent if path.suffix in (".safetensors", ".json", ".jinja", ".md") else path
    return HubSource(match["repository"], match["tag"], revision, str(folder))


def parse_source(source: str | os.PathLike[str]) -> Path | HubSource:
    """A path that exists wins over a Hub id of the same spelling."""
    path = expanded(source)
    if os.path.lexists(path):
        return path
    name = source.strip() if isinstance(source, str) else ""
    folder, _, tag = name.rpartition(":")
    if folder and (local := expanded(folder)).is_dir() and not tag.startswith(("/", "\\")):
        names = (each.relative_to(local).as_posix() for each in local.rglob("*"))
        return local / choose_gguf(folder, names, tag)
    if match := _ADDRESS.fullmatch(name):
        return _from_address(match)
    match = _HUB_ID.fullmatch(name)
    if match is None or match["repository"].endswith((".gguf", ".safetensors")):
        raise ModelFileError(
            f"{name or path}: is missing; give a model's folder, a .gguf file, a Hub id such as "
            "'owner/repo', or its address on huggingface.co"
        )
    return HubSource(match["repository"], match["tag"], match["revision"] or match["last"])


def _is_companion(name: str) -> bool:
    """A model's own name may have the word imatrix too, and then its quantization follows."""
    name = PurePosixPath(name).name
    hit = _COMPANION.search(name)
    return hit is not None and not ("imatrix" in hit[0].lower() and _LAST_TAG.search(name))


def first_ggufs(names: Iterable[str]) -> list[str]:
    return sorted({gguf.first_name(name) for name in names if name.lower().endswith(".gguf")})


def head_files(names: Iterable[str], model: str) -> list[str]:
    """The first file of each GGUF among `names` that is named as a draft head.

    A folder may hold several models, and a repository several quantizations. So those come first
    whose names are most like that of the model's file, or of the one model among `names`.
    """
    every = first_ggufs(names)
    models = [name for name in every if not _is_companion(name)]
    own = PurePosixPath(models[0] if len(models) == 1 else model).name
    heads = {name: file for name in every if _HEAD.match(file := PurePosixPath(name).name)}
    return sorted(heads, key=lambda name: -difflib.SequenceMatcher(None, heads[name], own).ratio())


def choose_gguf(place: str, names: Iterable[str], quantization: str | None) -> str:
    """The first file of the one GGUF model among `names`, or of the one that is asked for.

    That is a file's name, or its quantization. Ollama's "latest" stands for Q4_K_M, or for any.
    """
    every = first_ggufs(names)
    models = [name for name in every if not _is_companion(name)]
    choices = [models]
    if quantization is not None:
        is_latest = quantization == "latest"
        stem = gguf.first_name(quantization).removesuffix(".gguf")
        tag = ("Q4_K_M" if is_latest else re.escape(stem)) + r"(-\d{5}-of-\d{5})?\.gguf$"
        # The tag must end the name, so that Q4_K does not pick Q4_K_M, nor F16 pick BF16.
        starts = ((every, "^"), (every, "/"), (models, r"(?<!UD)[-.]|(?<![A-Z\d])_"), (models, "-"))
        choices = [
            [name for name in listed if re.search(f"(?:{start}){tag}", name, re.IGNORECASE)]
            for listed, start in starts
        ] + [models] * is_latest
    matches = next(filter(None, choices), [])
    if len(matches) == 1:
        return matches[0]
    if not models:
        held = f"holds no model, only {every[0]}, which goes with one" if every else ""
        neither = "holds neither a config.json with safetensors nor a GGUF"
        raise ModelFileError(f"{place}: {held or neither}")
    cause = "several GGUF models match" if matches else f"no GGUF matches {quantization!r}"
    raise ModelFileError(f"{place}: {cause}; name one of {', '.join(matches or models)}")


def open_checkpoint(
    path: Path,
    opened: files.Opener = files.opened,
    check_settings: Callable[[Checkpoint], object] = lambda _: None,
) -> Checkpoint:
    """`check_settings` gets a folder's checkpoint before any file of its weights is opened."""
    try:
        if not path.is_dir():
            folder = ModelFolder.of(path.parent, path.name)
            if path.suffix == ".safetensors":
                return safetensors.read_folder(folder, path.name, opened)
            if path.name in ("config.json", safetensors.INDEX_FILE):
                return safetensors.read_folder(folder, None, opened)
            return gguf.read_gguf(path, opened)
        names = [child.name for child in path.iterdir()]
        suffixes = {Path(name).suffix.lower() for name in names}
        # A GGUF may have a config or a sidecar beside it.
        signs_of_folder = (".safetensors" in suffixes, "config.json" in names)
        if all(signs_of_folder) if ".gguf" in suffixes else any(signs_of_folder):
            return safetensors.read_folder(ModelFolder.of(path), None, opened, check_settings)
        return gguf.read_gguf(path / choose_gguf(str(path), names, None), opened)
    except OSError as error:
        raise ModelFileError(f"{path}: cannot be read: {error.strerror}") from error

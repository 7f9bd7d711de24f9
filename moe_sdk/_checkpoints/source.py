"""Works out what the `source` of a model means, and opens a local one."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from moe_sdk._base.errors import ModelFileError
from moe_sdk._base.validate import expanded
from moe_sdk._checkpoints import files, gguf, safetensors
from moe_sdk._checkpoints.checkpoint import Checkpoint
from moe_sdk._checkpoints.files import ModelFolder

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w./-]+))?", re.ASCII)


@dataclass(frozen=True, slots=True)
class HubSource:
    repository: str
    quantization: str | None


@dataclass(frozen=True, slots=True)
class Place:
    """Where a checkpoint is."""

    path: Path
    opened: files.Opener = files.opened
    """Opens the files of weights, which need not be on this machine."""


def parse_source(source: str | os.PathLike[str]) -> Path | HubSource:
    """A path that exists wins over a Hub id of the same spelling."""
    path = expanded(source)
    if os.path.lexists(path):
        return path
    match = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if match is None or match[1].endswith((".gguf", ".safetensors")):
        raise ModelFileError(
            f"{path}: is missing; give a model's folder, a .gguf file, or a Hub id such as "
            "'owner/repo'"
        )
    return HubSource(match[1], match[2])


def choose_gguf(place: str, names: Iterable[str], quantization: str | None) -> str:
    """The first file of the one GGUF model among `names`, or of the one with this quantization."""
    models = sorted(
        {
            gguf.first_name(name)
            for name in names
            if name.lower().endswith(".gguf")
            and not PurePosixPath(name).name.startswith(("mmproj", "."))
        }
    )
    matches = models
    if quantization is not None:
        # The tag must end the name, so that Q4_K does not pick Q4_K_M, nor F16 pick BF16.
        tag = re.escape(quantization.removesuffix(".gguf"))
        pattern = re.compile(rf"(^|[-./]|(?<![A-Z\d])_){tag}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.I)
        matches = [name for name in models if pattern.search(name)]
    if len(matches) == 1:
        return matches[0]
    if not models:
        raise ModelFileError(f"{place}: holds neither a config.json with safetensors nor a GGUF")
    cause = "several GGUF models match" if matches else f"no GGUF matches {quantization!r}"
    raise ModelFileError(f"{place}: {cause}; name one of {', '.join(matches or models)}")


def open_checkpoint(path: Path, opened: files.Opener = files.opened) -> Checkpoint:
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
            return safetensors.read_folder(ModelFolder.of(path), None, opened)
        return gguf.read_gguf(path / choose_gguf(str(path), names, None), opened)
    except OSError as error:
        raise ModelFileError(f"{path}: cannot be read: {error.strerror}") from error

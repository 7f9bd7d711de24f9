"""How a checkpoint says that a text's hidden states become its embedding."""

import enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_sdk._base import limits
from moe_sdk._base.errors import ModelFileError, UnsupportedModelError
from moe_sdk._base.validate import TokenArray
from moe_sdk._checkpoints import files
from moe_sdk._checkpoints.checkpoint import Checkpoint
from moe_sdk._checkpoints.files import MODULES_FILE, POOLING_FILE


class Pooling(enum.Enum):
    """The values are sentence-transformers' names."""

    LAST = "lasttoken"
    FIRST = "cls"
    MEAN = "mean"
    WEIGHTED_MEAN = "weightedmean"
    MAX = "max"

    def inputs(self, tokens: TokenArray) -> TokenArray:
        """A decoder's first state depends on no later token."""
        return tokens[:1] if self is Pooling.FIRST else tokens

    def rows(self, inputs: TokenArray) -> int:
        """How many of the last states it reads."""
        return 1 if self is Pooling.LAST else len(inputs)

    def pooled(self, states: NDArray[np.float32]) -> NDArray[np.float32]:
        """It has length 1."""
        if self is Pooling.WEIGHTED_MEAN:
            states *= np.arange(1, len(states) + 1, dtype=np.float32)[:, None]
        row = states.max(0) if self is Pooling.MAX else states.sum(0, dtype=np.float64)
        unit: NDArray[np.float32] = (row / max(np.linalg.norm(row), 1e-12)).astype(np.float32)
        return unit


_IN_GGUF = {0: Pooling.LAST, 1: Pooling.MEAN, 2: Pooling.FIRST, 3: Pooling.LAST}
# A mean that is scaled in another way has the same direction.
_NAMES = {each.value: each for each in Pooling} | {"mean_sqrt_len": Pooling.MEAN}
_PLAIN_MODULES = ("Transformer", "Pooling", "Normalize")


def _modes(settings: dict[str, Any]) -> list[str]:
    """Newer files name the mode, and older ones have a flag for each."""
    named = settings.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, is_on in settings.items()
        if key.startswith("pooling_mode_") and is_on
    ]
    modes = map(str, named if isinstance(named, list) else [named])
    return [mode.removesuffix("_tokens").removesuffix("_token") for mode in modes]


def _from_folder(folder: files.ModelFolder) -> Pooling:
    name = POOLING_FILE
    if folder.has(MODULES_FILE):
        modules = files.read_json(file := folder.file(MODULES_FILE), limits.SETTINGS)
        if not (isinstance(modules, list) and all(isinstance(each, dict) for each in modules)):
            raise ModelFileError(f"{file}: must hold a list of modules")
        for module in modules:
            kind = str(module.get("type")).rpartition(".")[2]
            if kind not in _PLAIN_MODULES:
                raise UnsupportedModelError(f"{file}: a {kind:.80} module is not supported")
            if kind == "Pooling":
                name = files.check_name(file, f"{module.get('path')}/config.json")
    elif not folder.has(name):
        return Pooling.LAST
    modes = _modes(files.read_object(file := folder.file(name)))
    if len(modes) != 1 or modes[0] not in _NAMES:
        raise UnsupportedModelError(f"{file}: the pooling {modes!r:.200} is not supported")
    return _NAMES[modes[0]]


def read_pooling(checkpoint: Checkpoint) -> Pooling:
    if checkpoint.format != "gguf":
        return _from_folder(checkpoint.folder)
    kind = checkpoint.settings.get("pooling_type", 0)
    if not isinstance(kind, int) or kind not in _IN_GGUF:
        raise UnsupportedModelError(
            f"{checkpoint.config_file}: pooling_type = {kind!r:.80} is not supported; 4 is a "
            "reranker's, which gives no embeddings"
        )
    return _IN_GGUF[kind]

"""Finds the adapter for a checkpoint and has it describe the model, or the draft head."""

import logging
import re
from collections.abc import Callable
from importlib import metadata
from typing import Any, TypeVar, cast

from moe_sdk._base.errors import MoeError, UnsupportedModelError
from moe_sdk._checkpoints.checkpoint import Checkpoint
from moe_sdk.ir import Adapter, Config, DraftHead, HeadAdapter, ModelIR

_log = logging.getLogger(__name__)

_Described = TypeVar("_Described")
_ENCODER = re.compile(r"bert|mpnet|electra|t5encoder|\A(?:new|gte|gemma-embedding)\Z")


def _installed(group: str, architecture: str) -> tuple[Any, str]:
    """The adapter for an architecture, or None and a list of those that there are."""
    known: list[str] = []
    broken = ""
    for entry in metadata.entry_points(group=group):
        try:
            adapter = entry.load()()
            if architecture in adapter.architectures:
                return adapter, ""
            known += adapter.architectures
        except Exception as error:  # someone else's plugin must not stop the other families
            _log.warning("the adapter %r failed to load", entry.name, exc_info=True)
            broken += f"; the adapter {entry.name!r} failed to load: {error!r}"
    return None, ", ".join(sorted(known)) + broken


def _model_adapter(checkpoint: Checkpoint) -> Adapter:
    architecture = checkpoint.architecture
    adapter, known = _installed("moe_sdk.adapters", architecture)
    if adapter is not None:
        return cast("Adapter", adapter)
    if _ENCODER.search(architecture):
        raise UnsupportedModelError(
            f"{checkpoint.config_file}: {architecture!r:.80} is an encoder, and moe-sdk runs only "
            "decoder models; for embeddings, choose one of those, or use sentence-transformers"
        )
    raise UnsupportedModelError(
        f"{checkpoint.config_file}: no adapter handles the architecture "
        f"{architecture!r:.80}; those installed handle {known}"
    )


def _config(checkpoint: Checkpoint, kind: type[Config] = Config) -> Config:
    return kind(
        checkpoint.settings,
        format=checkpoint.format,
        file=str(checkpoint.config_file),
        shapes={name: tensor.shape for name, tensor in checkpoint.tensors.items()},
    )


def _call_adapter(
    checkpoint: Checkpoint, adapter: object, method: Callable[[Config], _Described], kind: Any
) -> _Described:
    failed = f"{checkpoint.config_file}: the adapter {type(adapter).__name__}"
    try:
        described = method(_config(checkpoint))
    except MoeError:
        raise
    except Exception as error:
        raise UnsupportedModelError(f"{failed} cannot describe it: {error!r}") from error
    if not isinstance(described, kind):
        wanted = getattr(kind, "__name__", "DraftHead")
        raise TypeError(f"{failed} returned {type(described).__name__}, not a {wanted}")
    return described


def describe(checkpoint: Checkpoint, adapter: Adapter | None) -> ModelIR:
    found = adapter or _model_adapter(checkpoint)
    return _call_adapter(checkpoint, found, found.describe, ModelIR)


class _RuledOutError(Exception):
    pass


class _SettingsAlone(Config):
    """Tells what `require` refuses from the errors that may be for want of tensors."""

    def require(self, key: str, *supported: object) -> None:
        try:
            super().require(key, *supported)
        except UnsupportedModelError as error:
            raise _RuledOutError(*error.args) from None


def check_settings(checkpoint: Checkpoint, adapter: Adapter | None) -> None:
    """Refuses what the settings rule out, for a checkpoint whose tensors are not yet known."""
    found = adapter or _model_adapter(checkpoint)
    try:
        found.describe(_config(checkpoint, _SettingsAlone))
    except _RuledOutError as error:
        raise UnsupportedModelError(*error.args) from None
    except Exception as error:
        _log.debug("%s: cannot be judged without its tensors: %r", checkpoint.config_file, error)


def describe_head(checkpoint: Checkpoint) -> DraftHead | ModelIR:
    """An MTP head comes as its model's checkpoint, with or without the model's own layers."""
    architecture = [*_config(checkpoint).items("architectures", str), checkpoint.architecture][0]
    found, known = _installed("moe_sdk.draft_heads", architecture)
    if found is not None:
        describe_it = cast("HeadAdapter", found).describe_head
        return _call_adapter(checkpoint, found, describe_it, DraftHead)
    adapter = _installed("moe_sdk.adapters", checkpoint.architecture)[0]
    if adapter is not None and (model := describe(checkpoint, adapter)).draft_head is not None:
        return model
    raise UnsupportedModelError(
        f"{checkpoint.config_file}: {architecture!r:.80} is no known draft head, nor a model that "
        f"has one; the installed adapters for heads handle {known}"
    )

"""Finds the adapter for a checkpoint and has it describe the model."""

from importlib import metadata

from moe_sdk._checkpoints.checkpoint import Checkpoint
from moe_sdk._errors import MoeError, UnsupportedModelError
from moe_sdk.ir import Adapter, Config, ModelIR


def _find_adapter(checkpoint: Checkpoint) -> Adapter:
    known: list[str] = []
    broken = ""
    for entry in metadata.entry_points(group="moe_sdk.adapters"):
        try:
            adapter: Adapter = entry.load()()
            if checkpoint.architecture in adapter.architectures:
                return adapter
            known += adapter.architectures
        except Exception as error:  # someone else's plugin must not stop the other families
            broken += f"; the adapter {entry.name!r} failed to load: {error!r}"
    raise UnsupportedModelError(
        f"{checkpoint.config_file}: no adapter handles the architecture "
        f"{checkpoint.architecture!r}; those installed handle {', '.join(sorted(known))}{broken}"
    )


def describe(checkpoint: Checkpoint, adapter: Adapter | None) -> ModelIR:
    adapter = adapter or _find_adapter(checkpoint)
    config = Config(
        checkpoint.settings,
        format=checkpoint.format,
        file=str(checkpoint.config_file),
        shapes={name: tensor.shape for name, tensor in checkpoint.tensors.items()},
    )
    failed = f"{checkpoint.config_file}: the adapter {type(adapter).__name__}"
    try:
        model = adapter.describe(config)
    except MoeError:
        raise
    except Exception as error:
        raise UnsupportedModelError(f"{failed} cannot describe it: {error!r}") from error
    if not isinstance(model, ModelIR):
        raise TypeError(f"{failed} returned {type(model).__name__}, not a ModelIR")
    return model

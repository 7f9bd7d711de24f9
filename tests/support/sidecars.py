"""Makes sidecars without a new process, and reads them by docs/sidecars.md alone."""

import json

import safetensors

from moe_sdk._checkpoints.source import open_checkpoint
from moe_sdk._compiler.adapters import describe
from moe_sdk._compiler.binding import bind
from moe_sdk._sidecar.layout import default_path
from moe_sdk._sidecar.writer import write_sidecar
from tests.support import blocks, tiny


def pack(source, encoding="lossless", path=None, on_progress=lambda _: None):
    checkpoint = open_checkpoint(source)
    program = bind(describe(checkpoint, None), checkpoint)
    path = path or default_path(program, encoding)
    write_sidecar(program, encoding, path, threads=2, on_progress=on_progress)
    return path


def weights_in(path):
    """By layer, Expert and role."""
    weights = {}
    with safetensors.safe_open(path, "numpy") as file:
        layouts, chosen = (
            json.loads(file.metadata()[key]) for key in ("layouts", "expert_layouts")
        )
        for name, number in zip(file.offset_keys(), chosen, strict=True):
            _, layer, _, expert = name.split(".")
            for role, part in layouts[number].items():
                kind, (rows, columns) = blocks.FORMATS[part["format"]], part["shape"]
                size = rows * columns // kind.block_weights * kind.block_bytes
                data = file.get_tensor(name)[part["offset"] :][:size].reshape(rows, -1)
                weights[int(layer), int(expert), role] = blocks.dequantize(kind, data)
    return weights


def weights_of(model):
    """The same keys, with views of a tiny Granite's tensors."""
    stacks = tiny.gguf_tensors(model)
    return {
        (layer, expert, role): matrix
        for layer in range(model.config["num_hidden_layers"])
        for role in ("gate", "up", "down")
        for expert, matrix in enumerate(stacks[f"blk.{layer}.ffn_{role}_exps.weight"])
    }

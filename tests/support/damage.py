"""Writes values that are not finite into model files."""

import json
import math
from contextlib import contextmanager

import numpy as np

from moe_sdk._checkpoints.source import open_checkpoint
from tests.support import blocks, tiny

EXPERTS = 7
FLOATS = {name: np.dtype(kind) for name, kind in tiny.DTYPES.items() if "F" in name}


@contextmanager
def overwritten(file, offset, data):
    with file.open("r+b", buffering=0) as stream:
        stream.seek(offset)
        before = stream.read(len(data))
        stream.seek(offset)
        stream.write(data)
        try:
            yield
        finally:
            stream.seek(offset)
            stream.write(before)


def entries(folder):
    """The header of its safetensors file, with offsets from the start."""
    with (folder / "model.safetensors").open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    return {
        name: entry | {"start": 8 + size + entry["data_offsets"][0]}
        for name, entry in header.items()
    }


def is_float(name, entry):
    return entry["dtype"] in FLOATS or (entry["dtype"] == "U8" and "scale" in name)


def spoiled(folder, name, value=math.nan, index=-1):
    """For the length of a `with`. A type that has no infinity gets its NaN."""
    entry = entries(folder)[name]
    kind = FLOATS.get(entry["dtype"], FLOATS["F8_E8M0"])
    data = np.array([value if kind.itemsize > 1 else math.nan], kind)
    offset = entry["start"] + index % math.prod(entry["shape"]) * kind.itemsize
    return overwritten(folder / "model.safetensors", offset, data.tobytes())


def save_quantized(kind, path):
    """A Granite whose feed-forwards and queries have that format."""
    model = tiny.granite(hidden_size=256, intermediate_size=256, num_local_experts=EXPERTS)
    return tiny.save_gguf(model, path, {"_exps": kind.name, "attn_q": kind.name})


def spoiled_blocks(kind, value):
    """Blocks that each have one factor set to `value`."""
    codes = np.full((1, kind.block_bytes), 0x55, np.uint8)
    if kind.block_weights == 1:
        return [np.array([value], FLOATS[kind.name]).view(np.uint8)]
    sound = blocks.with_scales(kind, codes, np.array([0.01]))[0]
    if kind.name in ("MXFP4", "NVFP4"):
        return [np.concatenate([[0xFF], sound[1:]]).astype(np.uint8)]
    if len(kind.factors) < 2:
        return [blocks.with_scales(kind, codes, np.array([value]))[0]]
    bits = np.array([value], np.float16).view(np.uint8)
    return [np.concatenate([sound[:at], bits, sound[at + 2 :]]) for at in kind.factors]


def last_block_of(file, name, kind, item=None):
    """Its offset, in the tensor or in one item of its stack."""
    tensor = open_checkpoint(file).tensors[name]  # the gguf package cannot read Q2_0
    share = tensor.size_bytes if item is None else tensor.size_bytes // EXPERTS * (item + 1)
    return tensor.offset + share - kind.block_bytes

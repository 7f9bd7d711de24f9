"""Writes Granite with random weights of one format, to time formats that are slow to quantize to.

No kernel's speed depends on its codes. The routers stay, and so does the Q6_K embedding, as in
llama.cpp's own files; every other matrix changes.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import gguf
import numpy as np

from tests.support import blocks

_DIFFERENT_ROWS = 4096
_GAINS = re.compile("norm|scale")


@functools.cache
def _pool(kind: blocks.Format, columns: int) -> blocks.Array:
    return blocks.typical(kind, (_DIFFERENT_ROWS, columns), np.random.default_rng(columns))


def random_rows(
    kind: blocks.Format, shape: Sequence[int], rng: np.random.Generator
) -> blocks.Array:
    return _pool(kind, shape[-1])[rng.integers(0, _DIFFERENT_ROWS, shape[:-1])]


def write(template: Path, format_name: str, target: Path) -> None:
    matrices = {
        tensor.name: format_name
        for tensor in gguf.GGUFReader(template).tensors
        if tensor.name.startswith("blk.") and tensor.tensor_type != gguf.GGMLQuantizationType.F32
    }
    replace(template, matrices, target)


def replace(template: Path, formats: Mapping[str, str], target: Path) -> None:
    """Copies a GGUF, with random weights of a format in place of each tensor that has one."""
    rng = np.random.default_rng(0)
    reader = gguf.GGUFReader(template)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            item_type = field.types[-1] if len(field.types) > 1 else None
            writer.add_key_value(name, field.contents(), field.types[0], item_type)
    for tensor in reader.tensors:
        if tensor.name in formats:
            kind = blocks.FORMATS[formats[tensor.name]]
            rows = random_rows(kind, tensor.shape.tolist()[::-1], rng)
            blocks.add_tensor(writer, tensor.name, kind, rows)
        elif _GAINS.search(tensor.name) and not tensor.data.any():
            # With zeros, as a hollow checkpoint has, every token would go to the same Experts.
            writer.add_tensor(tensor.name, np.ones_like(tensor.data))
        else:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    blocks.finish(writer)

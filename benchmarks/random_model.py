"""Writes Granite with random weights of one format, to time formats that are slow to quantize to.

No kernel's speed depends on its codes. The routers stay, and so does the Q6_K embedding, as in
llama.cpp's own files; every other matrix changes.
"""

from pathlib import Path

import gguf
import numpy as np

from tests.support import blocks

_DIFFERENT_ROWS = 4096


def write(template: Path, format_name: str, target: Path) -> None:
    kind, rng = blocks.FORMATS[format_name], np.random.default_rng(0)
    reader = gguf.GGUFReader(template)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            item_type = field.types[-1] if len(field.types) > 1 else None
            writer.add_key_value(name, field.contents(), field.types[0], item_type)
    pools: dict[int, blocks.Array] = {}
    for tensor in reader.tensors:
        if tensor.name.startswith("blk.") and tensor.tensor_type != gguf.GGMLQuantizationType.F32:
            *outer, columns = reversed(tensor.shape.tolist())
            if columns not in pools:
                pools[columns] = blocks.typical(kind, (_DIFFERENT_ROWS, columns), rng)
            rows = pools[columns][rng.integers(0, _DIFFERENT_ROWS, outer)]
            blocks.add_tensor(writer, tensor.name, kind, rows)
        else:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    blocks.finish(writer)

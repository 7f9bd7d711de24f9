"""A tensor that overlaps another or lacks bytes is refused by name, which tells its Expert."""

import json
import os
import re

import gguf
import numpy as np
import pytest

from tests.support import damage, families
from tests.support.refusals import assert_refused

pytestmark = pytest.mark.anyio
EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"
STACK = "blk.1.ffn_up_exps.weight"


def move(file, name, begin_by, end_by):
    data = file.read_bytes()
    header_end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:header_end])
    begin, end = header[name]["data_offsets"]
    header[name]["data_offsets"] = [begin + begin_by, end + end_by]
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data[header_end:])


@pytest.mark.parametrize("fault", ["overlap", "its shape needs", "truncated"])
async def test_in_safetensors(fault, tmp_path):
    families.save_official("qwen3_moe", tmp_path)
    file = tmp_path / "model.safetensors"
    if fault == "truncated":
        os.truncate(file, damage.entries(tmp_path)[EXPERT]["start"] + 4)
    else:
        move(file, EXPERT, -4 if fault == "overlap" else 0, -4)
    await assert_refused(tmp_path, file, f"(?=.*{fault})(?=.*{re.escape(EXPERT)})")


@pytest.mark.parametrize("fault", ["overlap", "truncated"])
async def test_in_a_gguf(fault, gguf_file):
    reader = gguf.GGUFReader(gguf_file, "r+")
    (tensor,) = [each for each in reader.tensors if each.name == STACK]
    if fault == "truncated":
        os.truncate(gguf_file, tensor.data_offset + 4)
    else:
        tensor.field.parts[-1][0] -= np.uint64(32)  # its offset
        reader.data.flush()
    await assert_refused(gguf_file, gguf_file, f"(?=.*{fault})(?=.*{re.escape(STACK)})")

"""Writes a checkpoint in a model's official layout, with every weight zero.

The tensors are holes in their files, so 160 GB takes a few megabytes of disk. That exercises a
loader, a memory plan and 64-bit offsets at the real size. The official configs and lists of tensors
are other people's files: MOE_SDK_TEST_DATA names the folder that has them, as
models/configs/NAME.json and models/manifests/NAME.json.gz.
"""

import gzip
import json
import math
import os
from pathlib import Path
from typing import Any

from moe_sdk._checkpoints.formats import SAFETENSORS_FORMATS

NAMES = (
    "OLMoE-1B-7B-0924",
    "Qwen3-30B-A3B",
    "DeepSeek-V2-Lite",
    "gpt-oss-20b",
    "gpt-oss-120b",
    "Qwen3.6-35B-A3B",
    "Qwen3.8-Flash-Next",
    "DeepSeek-V4-Flash",
    "DeepSeek-V4-Flash-DSpark",
)
SHARD_BYTES = 5 * 10**9

Manifest = dict[str, tuple[str, list[int]]]


def official(name: str) -> tuple[dict[str, Any], Manifest]:
    """The config, and each tensor's type and shape."""
    models = Path(os.environ["MOE_SDK_TEST_DATA"], "models")
    manifest = json.loads(gzip.decompress((models / f"manifests/{name}.json.gz").read_bytes()))
    return json.loads((models / f"configs/{name}.json").read_text()), manifest


def write(config: dict[str, Any], manifest: Manifest, folder: Path) -> Path:
    headers: list[dict[str, object]] = [{}]
    sizes = [0]
    for name, (dtype, shape) in manifest.items():
        if sizes[-1] >= SHARD_BYTES:
            headers.append({})
            sizes.append(0)
        end = sizes[-1] + math.prod(shape) * SAFETENSORS_FORMATS[dtype].block_bytes
        headers[-1][name] = {"dtype": dtype, "shape": shape, "data_offsets": [sizes[-1], end]}
        sizes[-1] = end

    folder.mkdir(parents=True, exist_ok=True)
    weight_map: dict[str, str] = {}
    for number, (header, size) in enumerate(zip(headers, sizes, strict=True), start=1):
        shard = f"model-{number:05}-of-{len(headers):05}.safetensors"
        weight_map |= dict.fromkeys(header, shard)
        encoded = json.dumps(header).encode()
        encoded += b" " * (-len(encoded) % 8)
        with (folder / shard).open("wb") as file:
            file.write(len(encoded).to_bytes(8, "little") + encoded)
            file.truncate(8 + len(encoded) + size)
    index = {"metadata": {"total_size": sum(sizes)}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
    return folder

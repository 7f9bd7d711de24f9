"""Inspects each official layout at full size, and generates from it within a budget.

    MOE_SDK_TEST_DATA=FOLDER python -m benchmarks.full_size [NAME...]

The weights are holes, which are read faster than a disk could. Only what decides the routes is
random, so that Experts are really evicted. Each model runs in a process of its own.
"""

import argparse
import math
import re
import sys
import tempfile
import time
from pathlib import Path

import anyio
import numpy as np
from numpy.typing import NDArray

import moe_sdk
from benchmarks import hollow_checkpoint
from benchmarks.larger_than_ram import proc_number
from benchmarks.versus_llama_cpp import run
from moe_sdk._checkpoints.checkpoint import Tensor
from moe_sdk._checkpoints.source import open_checkpoint

TOKENS_IN_USE = 1000
NGRAM_HEAD_ROWS = 20_000_000


def start_of(tensor: Tensor, experts: int, rng: np.random.Generator) -> NDArray[np.generic] | None:
    """The first values of a tensor that cannot stay zero."""
    name, shape = tensor.name, tensor.shape
    if re.search(r"(embed|embed_tokens)\.weight", name) and len(shape) == 2:
        return rng.standard_normal((min(TOKENS_IN_USE, shape[0]), shape[1]))
    if re.search(r"\.(gate|router)\.weight", name):
        return rng.standard_normal(shape) / math.sqrt(shape[1])
    if re.search(r"(post_attention_layernorm|ffn_norm)\.weight", name):
        return np.ones(shape)
    if name.endswith("tid2eid"):
        return (rng.integers(0, experts, (shape[0], 1)) + 7 * np.arange(shape[1])) % experts
    if name.endswith("layer_multipliers"):
        return rng.integers(1, 2**44, shape) | 1
    if name.endswith("ngram_heads_vocab_sizes"):
        return np.full(shape, NGRAM_HEAD_ROWS)
    return np.arange(shape[0]) * NGRAM_HEAD_ROWS if name.endswith("heads_offsets") else None


def fill(folder: Path, experts: int) -> None:
    rng = np.random.default_rng(0)
    for tensor in open_checkpoint(folder).tensors.values():
        if (values := start_of(tensor, experts, rng)) is None:
            continue
        if tensor.format.name == "BF16":
            values = (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        with tensor.file.open("r+b") as file:
            file.seek(tensor.offset)
            file.write(values.tobytes())


async def generate(folder: Path, memory: str, tokens: int) -> str:
    async with moe_sdk.load(folder, memory=memory) as model:
        # Every logit is 0, and ties go to the lower ids.
        session = model.session(sampling=moe_sdk.Sampling(top_k=TOKENS_IN_USE, seed=1))
        session.append(list(range(100, 116)))
        await session.generate(max_tokens=1, ignore_eos=True)
        started = time.perf_counter()
        await session.generate(max_tokens=tokens)
        rate = tokens / (time.perf_counter() - started)
        plan, stats = model.plan, model.stats()
        read_bytes = stats.bytes_read - plan.dense_bytes
        evicted = max(read_bytes - stats.cached_expert_bytes, 0) * (plan.experts == "on_demand")
        peak = 1024 * proc_number("self", "status", "VmHWM")
        return f"{plan.experts:<11}{peak / 2**30:8.2f}{evicted / 1e9:11.0f}{rate:10.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=hollow_checkpoint.NAMES)
    parser.add_argument("--memory", default="16GiB")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--generate", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.generate:
        print(anyio.run(generate, options.generate, options.memory, options.tokens))
        return
    print(f"{'':<26}    GB  inspect s  Experts    peak GiB  evicted GB  tokens/s")
    for name in options.names:
        with tempfile.TemporaryDirectory() as place:
            folder = hollow_checkpoint.write(*hollow_checkpoint.official(name), Path(place))
            started = time.perf_counter()
            plan = anyio.run(moe_sdk.inspect, folder)
            seconds = time.perf_counter() - started
            fill(folder, plan.experts_per_layer)
            size = sum(file.stat().st_size for file in folder.iterdir())
            figures = run(
                *(sys.executable, "-m", __spec__.name, "--generate", folder),
                *("--memory", options.memory, "--tokens", options.tokens),
            )
            print(f"{name:<26}{size / 1e9:6.0f}{seconds:11.2f}  {figures}", end="", flush=True)


if __name__ == "__main__":
    main()

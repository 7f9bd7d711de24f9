"""What a head's draft and the step that verifies it cost, on real-sized layers of Qwen3.6.

    MOE_SDK_TEST_DATA=FOLDER python -m benchmarks.draft_heads WORK_FOLDER

Steps are timed on a tenth of the layers with a tenth of the vocabulary, and count ten times. Drafts
are timed with the whole vocabulary, since the output head is most of what they read. Verified
tokens are random, so they share few Experts, and each is rejected: that is the costliest case.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import anyio
import gguf
import numpy as np

import moe_sdk
from benchmarks import random_model, real_shapes
from benchmarks.versus_llama_cpp import BUILD, build_bandwidth_probe, output_of
from moe_sdk.drafting import HeadDrafter
from tests.support import blocks

NAME, SHARE, HIDDEN, VOCABULARY = "Qwen3.6-35B-A3B", 10, 2048, 248320
LENGTHS, ROUNDS_OF_A_RUN, DEPTH = range(1, 9), 12, 512
WIDTH, HEADS, KV_HEADS, HEAD_SIZE = 6144, 32, 4, 128


def write_head(file: Path, architecture: str) -> None:
    """In Q8_0: EAGLE-3 with 32,000 tokens, or DFlash 2 with five layers and blocks of 16."""
    is_eagle, rng = architecture == "eagle3", np.random.default_rng(0)
    layers, taps, inputs = (1, 3, 2 * HIDDEN) if is_eagle else (5, 5, HIDDEN)
    settings = {"block_count": layers, "embedding_length": HIDDEN, "feed_forward_length": WIDTH}
    settings |= {"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS}
    settings |= {"attention.key_length": HEAD_SIZE}
    layer = {"attn_q": (HEADS * HEAD_SIZE, inputs), "attn_output": (HIDDEN, HEADS * HEAD_SIZE)}
    layer |= dict.fromkeys(("attn_k", "attn_v"), (KV_HEADS * HEAD_SIZE, inputs))
    layer |= dict.fromkeys(("ffn_gate", "ffn_up"), (WIDTH, HIDDEN)) | {"ffn_down": (HIDDEN, WIDTH)}
    layer_gains, gains = dict.fromkeys(("attn_norm", "ffn_norm"), HIDDEN), {"output_norm": HIDDEN}
    matrices = {"fc": (HIDDEN, taps * HIDDEN)}
    writer = gguf.GGUFWriter(file, architecture)
    if is_eagle:
        layer_gains["attn_norm_2"], matrices["output"] = HIDDEN, (32000, HIDDEN)
        writer.add_tensor("d2t", np.arange(32000), raw_dtype=gguf.GGMLQuantizationType.I64)
    else:
        settings |= {"block_size": 16, "conv_kernel_size": 2, "conv_group_size": 16}
        settings |= {"selector_rank": 256, "selector_top_k": 16}
        layer |= dict.fromkeys(("attn_conv_proj", "ffn_conv_proj"), (HIDDEN // 4, HIDDEN))
        layer_gains |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), HEAD_SIZE)
        layer_gains |= dict.fromkeys(("attn_conv_base", "ffn_conv_base"), 4 * HIDDEN)
        matrices |= dict.fromkeys(("selector_predecessor", "selector_successor"), (VOCABULARY, 256))
        matrices["selector_hidden"], gains["enc.output_norm"] = (256, HIDDEN), HIDDEN
        writer.add_mask_token_id(0)
    for key, value in settings.items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_array(f"{architecture}.target_layers", [1 + each % 3 for each in range(taps)])
    for number in range(layers):
        matrices |= {f"blk.{number}.{name}": shape for name, shape in layer.items()}
        gains |= {f"blk.{number}.{name}": size for name, size in layer_gains.items()}
    kind = blocks.FORMATS["Q8_0"]
    for name, shape in matrices.items():
        rows = random_model.random_rows(kind, list(shape), rng)
        blocks.add_tensor(writer, f"{name}.weight", kind, rows)
    for name, size in gains.items():
        writer.add_tensor(f"{name}.weight", np.ones(size, np.float32))
    blocks.finish(writer)


def bytes_of_an_mtp_draft(file: Path, plan: moe_sdk.Plan) -> float:
    share = plan.experts_per_token / plan.experts_per_layer
    return sum(
        int(tensor.n_bytes) * (share if "_exps." in tensor.name else 1)
        for tensor in gguf.GGUFReader(file).tensors
        if tensor.name.startswith((f"blk.{plan.layers}.", "output."))
    )


class Stopwatch:
    """Times a head's drafts and the steps between them, and proposes random tokens."""

    def __init__(self, model: moe_sdk.Model) -> None:
        self._head = HeadDrafter(model, min_confidence=0) if model.plan.draft_head else None
        self._ended: float | None = None
        self.drafts: list[float] = []
        self.steps: list[float] = []

    async def propose(self, tokens: Sequence[int], limit: int) -> Sequence[int]:
        started = time.perf_counter()
        if self._ended is not None:
            self.steps.append(started - self._ended)
        if self._head is not None and len(await self._head.propose(tokens, limit)) == limit:
            self.drafts.append(time.perf_counter() - started)
        self._ended = time.perf_counter()
        return random.sample(range(20000), limit)


async def timed(model: moe_sdk.Model, length: int) -> Stopwatch:
    """With a length of 0, the steps are plain ones."""
    watch, prompt = Stopwatch(model), list(range(300, 300 + DEPTH))
    with closing(model.session()) as session:
        session.append(prompt)
        stream = session.stream(
            sampling=moe_sdk.Sampling(temperature=0),
            max_tokens=ROUNDS_OF_A_RUN + length + 2,
            drafter=watch if length else None,
            draft_length=length,
        )
        times = [time.perf_counter() async for _ in stream]
    watch.steps = watch.steps[:ROUNDS_OF_A_RUN] if length else np.diff(times).tolist()
    del watch.drafts[ROUNDS_OF_A_RUN:]
    return watch


async def draft_over_read(model: moe_sdk.Model, size: float) -> float:
    """The memory's speed drifts, so it is measured before and after."""
    probe = (BUILD / "benchmarks/native/bench_bandwidth", model.plan.threads)
    before, watch, after = output_of(*probe), await timed(model, 1), output_of(*probe)
    return float(statistics.median(watch.drafts) * (before + after) / 2 / size)


def break_even(length: int, cost: float) -> str:
    """The chance of each token at which a round gives as many tokens as it costs plain steps."""
    chances = (each / 100 for each in range(101))
    enough = (p for p in chances if sum(p**count for count in range(length + 1)) >= cost)
    return next((f"{chance:.0%}" for chance in enough), "never")


async def measure(short: Path, whole: Path, heads: dict[str, Path | str], rounds: int) -> None:
    seconds: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
    reads = []
    async with moe_sdk.Runtime() as runtime:
        stepping = await runtime.load(short, context_length=1024)
        drafting = {
            name: await runtime.load(whole, draft_head=head, context_length=1024)
            for name, head in heads.items()
        }
        size = bytes_of_an_mtp_draft(whole, drafting["MTP"].plan)
        for _ in range(rounds):
            reads += [await draft_over_read(drafting["MTP"], size) for _ in range(3)]
            for length in (0, *LENGTHS):
                seconds["step", length] += (await timed(stepping, length)).steps
                for name, model in drafting.items() if length else ():
                    seconds[name, length] += (await timed(model, length)).drafts
    ms = {key: 1000 * statistics.median(values) for key, values in seconds.items()}
    plain = SHARE * ms["step", 0]
    print(
        f"A plain step takes {plain:.1f} ms. An MTP draft of one token reads {size / 1e6:.0f} MB,"
    )
    print(f"in {statistics.median(reads):.2f} times what that takes at the memory's speed", end=" ")
    print(f"({min(reads):.2f} to {max(reads):.2f}).\n")
    print("| Drafts | Step |", *(f"{name} | pays from |" for name in heads))
    for length in LENGTHS:
        step = SHARE * ms["step", length]
        costs = [ms[name, length] for name in heads]
        cells = (f"{each:.1f} | {break_even(length, (step + each) / plain)} |" for each in costs)
        print(f"| {length} | {step:.0f} |", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="keeps the models, 7 GB, for the next run")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    short, whole, eagle, dflash = (
        options.folder / f"{name}.gguf" for name in (f"{NAME}-Q4_K_M", "whole", "eagle3", "dflash")
    )
    for file in (short, whole):
        if not file.exists():
            real_shapes.write(NAME, {"Q4_K_M": file}, for_drafts=file == whole)
    for file in (eagle, dflash):
        write_head(file, file.stem)
    build_bandwidth_probe()
    heads: dict[str, Path | str] = {"MTP": "auto", "EAGLE-3": eagle, "DFlash 2": dflash}
    anyio.run(measure, short, whole, heads, options.rounds)


if __name__ == "__main__":
    main()

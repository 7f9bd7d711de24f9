"""Times moe-sdk and llama.cpp in turn on a model larger than the memory that they are left.

    benchmarks/setup_peer.sh
    python -m benchmarks.larger_than_ram 6 3

The model is Granite Q4_K_M with its Experts widened 15 times (11 GB), made on first use. Each run
starts with none of it in memory, evaluates the same English prompt, and continues it greedily.
It needs Linux without swap.
"""

import argparse
import dataclasses
import json
import mmap
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import anyio

import moe_sdk
from benchmarks import widen_experts
from benchmarks.versus_llama_cpp import CHECKOUT, PEER, output_of

PASSAGE = CHECKOUT / "tests/trained/passage.txt"
PROMPT_TOKENS = 512


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    prefill_rate: float
    decode_rate: float
    decode_bytes_per_token: float
    """From the disk, as the kernel counts them."""
    details: dict[str, Any] = dataclasses.field(default_factory=dict)


def proc_number(process: int | str, file: str, field: str) -> int:
    text = Path(f"/proc/{process}/{file}").read_text()
    return int(re.findall(rf"^{field}:\s+(\d+)", text, re.MULTILINE)[0])


def forget(model: Path) -> None:
    with model.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_bandwidth(model: Path, threads: int = 8, reads: int = 500, size: int = 1 << 20) -> float:
    """Bytes a second, in direct reads from all over the file."""
    handle = os.open(model, os.O_RDONLY | os.O_DIRECT)

    def read(_: int) -> int:
        with mmap.mmap(-1, 4 * size, flags=mmap.MAP_PRIVATE) as memory:
            memory.madvise(mmap.MADV_HUGEPAGE)
            places = random.sample(range(model.stat().st_size // size), reads)
            with memoryview(memory)[2 * size : 3 * size] as buffer:
                return sum(os.preadv(handle, [buffer], place * size) for place in places)

    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        total = sum(pool.map(read, range(threads)))
    os.close(handle)
    return total / (time.perf_counter() - started)


async def prompt_text() -> str:
    async with moe_sdk.load(PEER / "models/granite-Q4_K_M.gguf", experts="on_demand") as model:
        assert model.tokenizer is not None
        ids = await model.tokenizer.encode(PASSAGE.read_text())
        return model.tokenizer.decode(ids[:PROMPT_TOKENS])


async def reply(model_file: str, prompt: str, tokens: int, keywords: dict[str, Any]) -> Run:
    """Runs in the squeezed process, with the budget that it chooses for itself."""
    async with moe_sdk.load(model_file, **keywords) as model:
        session = model.session(sampling=moe_sdk.Sampling(temperature=0))
        session.append(prompt)
        started = time.perf_counter()
        marks = [
            (time.perf_counter(), proc_number("self", "io", "read_bytes"), model.stats())
            async for _ in session.stream(max_tokens=tokens + 1, ignore_eos=True)
        ]
        (first, first_bytes, before), (last, last_bytes, after) = marks[0], marks[-1]
        decode = {
            name: value - getattr(before, name)
            for name, value in dataclasses.asdict(after).items()
            if isinstance(value, int | float)
        }
        return Run(
            prefill_rate=session.stats().evaluated_tokens / (first - started),
            decode_rate=tokens / (last - first),
            decode_bytes_per_token=(last_bytes - first_bytes) / tokens,
            details={
                "io": model.plan.io,
                "cached_share": model.plan.expert_cache_bytes / model.plan.expert_bytes,
                "bytes_over_budget": 1024 * proc_number("self", "status", "VmHWM")
                - model.plan.budget_bytes,
                "prefill": dataclasses.asdict(before),
                "decode": decode,
            },
        )


def squeezed(gib: float) -> list[object]:
    return [sys.executable, CHECKOUT / "benchmarks/with_ram.py", gib]


def time_ours(options: argparse.Namespace, gib: float, prompt: str) -> Run:
    keywords = {"threads": options.threads} | json.loads(options.keywords)
    job = json.dumps([str(options.model), prompt, options.decode, keywords])
    return Run(**output_of(*squeezed(gib), sys.executable, "-m", __spec__.name, "--reply", job))


def time_peer(options: argparse.Namespace, gib: float, prompt: str) -> Run:
    command = [
        *(*squeezed(gib), PEER / "bin/llama-completion", "-m", options.model, "-p", prompt),
        *("-n", options.decode + 1, "-t", options.threads, "-c", 1024, "--temp", 0),
        *("--no-repack", "--ignore-eos", "-no-cnv", "--no-display-prompt", "--no-escape"),
    ]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=log) as wrapper,
    ):
        assert wrapper.stdout is not None
        wrapper.stdout.read(1)  # the first token
        peer = Path(f"/proc/{wrapper.pid}/task/{wrapper.pid}/children").read_text().strip()
        first_bytes = proc_number(peer or wrapper.pid, "io", "read_bytes")
        wrapper.stdout.read()
        # Until it is reaped, the wrapper's counts can be read, and they include its child's.
        os.waitid(os.P_PID, wrapper.pid, os.WEXITED | os.WNOWAIT)
        last_bytes = proc_number(wrapper.pid, "io", "read_bytes")
        log.seek(0)
        report = log.read()
    times = re.findall(r"eval time =\s*([\d.]+) ms /\s*(\d+) (?:tokens|runs)", report)
    if [int(count) for _, count in times] != [PROMPT_TOKENS, options.decode]:
        sys.exit(f"llama-completion did not do the same work:\n{report[-3000:]}")
    prefill_rate, decode_rate = (1000 * int(count) / float(ms) for ms, count in times)
    return Run(
        prefill_rate=prefill_rate,
        decode_rate=decode_rate,
        decode_bytes_per_token=(last_bytes - first_bytes) / options.decode,
    )


def summary(name: str, runs: list[Run], bandwidth: float) -> tuple[float, float]:
    prefill, decode, per_token = (
        statistics.median(getattr(run, field) for run in runs)
        for field in ("prefill_rate", "decode_rate", "decode_bytes_per_token")
    )
    print(
        f"  {name:<10} prefill {prefill:5.1f}/s, decode {decode:5.2f}/s, {per_token / 1e6:5.0f} MB "
        f"a token, {per_token * decode / bandwidth:4.0%} of {bandwidth / 1e9:.2f} GB/s"
    )
    return prefill, decode


def compare(options: argparse.Namespace, gib: float, prompt: str) -> None:
    engines = {"moe-sdk": time_ours} | ({} if options.alone else {"llama.cpp": time_peer})
    runs: dict[str, list[Run]] = {name: [] for name in engines}
    bandwidths = []
    for _ in range(options.rounds):
        for name, engine in engines.items():
            forget(options.model)
            bandwidths.append(disk_bandwidth(options.model))
            runs[name].append(engine(options, gib, prompt))
            print(name, gib, bandwidths[-1], runs[name][-1], file=sys.stderr, flush=True)
    print(f"{gib:g} GiB of RAM")
    ours, *peer = (summary(name, runs[name], statistics.median(bandwidths)) for name in engines)
    for theirs in peer:
        print(f"  ratio      prefill {ours[0] / theirs[0]:.2f}, decode {ours[1] / theirs[1]:.2f}")
    over = max(run.details["bytes_over_budget"] for run in runs["moe-sdk"])
    print(f"  moe-sdk's peak resident memory, less its budget: {over / 2**20:.0f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("gib", type=float, nargs="*", default=[6, 3], help="memory to leave")
    parser.add_argument("--model", type=Path, default=PEER / "models/granite-wide.gguf")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--decode", type=int, default=64)
    parser.add_argument("--keywords", default="{}", help="for moe_sdk.load, as JSON")
    parser.add_argument("--alone", action="store_true", help="leave llama.cpp out")
    parser.add_argument("--reply", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.reply:
        print(json.dumps(dataclasses.asdict(anyio.run(reply, *json.loads(options.reply)))))
        return
    if options.model == parser.get_default("model") and not options.model.exists():
        partial = options.model.with_name("partial.gguf")
        widen_experts.main(str(PEER / "models/granite-Q4_K_M.gguf"), str(partial), 15)
        partial.rename(options.model)
    prompt = anyio.run(prompt_text)
    for gib in options.gib:
        compare(options, gib, prompt)


if __name__ == "__main__":
    main()

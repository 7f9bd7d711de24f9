"""Times sessions that decode together, and llama-batched-bench, in turn.

    python -m benchmarks.many_sessions Q4_K_M --sessions 1 4 8 16

Both engines get a different prompt of random tokens for each sequence. Then it times a reply
beside a long prompt.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import time
from collections import defaultdict
from pathlib import Path

import anyio

import moe_sdk
from benchmarks.versus_llama_cpp import PEER, model_file, run

PROMPT_TOKENS = REPLY_TOKENS = 128
PEER_SETTINGS = list(itertools.product(("--repack", "--no-repack"), ("on", "off")))


def random_session(model: moe_sdk.Model, tokens: int) -> moe_sdk.Session:
    session = model.session()
    session.append(random.choices(range(model.plan.vocabulary_size), k=tokens))
    return session


async def time_ours(file: Path, count: int, threads: int) -> float:
    async with moe_sdk.load(file, threads=threads) as model:
        sessions = [random_session(model, PROMPT_TOKENS) for _ in range(count)]
        for session in sessions:
            await session.prefill()
        started = time.perf_counter()
        async with anyio.create_task_group() as tasks:
            for session in sessions:
                tasks.start_soon(
                    lambda s: s.generate(max_tokens=REPLY_TOKENS, ignore_eos=True), session
                )
        return count * REPLY_TOKENS / (time.perf_counter() - started)


def time_peer(file: Path, count: int, threads: int, repack: str, flash_attention: str) -> float:
    output = run(
        *(PEER / "bin/llama-batched-bench", "-m", file, "-t", threads, "--output-format", "jsonl"),
        *("-npp", PROMPT_TOKENS, "-ntg", REPLY_TOKENS, "-npl", count, repack),
        *("-c", count * (PROMPT_TOKENS + REPLY_TOKENS), "-fa", flash_attention),
    )
    return float(json.loads(output)["speed_tg"])


async def beside_a_prompt(file: Path, tokens: int, threads: int, memory: str | None) -> str:
    async with moe_sdk.load(file, threads=threads, memory=memory) as model:

        async def prefill() -> float:
            started = time.perf_counter()
            await random_session(model, tokens).prefill()
            return tokens / (time.perf_counter() - started)

        async def talk() -> None:
            async for _ in talker.stream(ignore_eos=True):
                times.append(time.perf_counter())

        alone = await prefill()
        talker, times = random_session(model, 1), [time.perf_counter()]
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(talk)
            shared = await prefill()
            talker.stop()
    waits = [later - earlier for earlier, later in itertools.pairwise(times)]
    return (
        f"a prompt of {tokens} tokens: {alone:.1f}/s alone, {shared:.1f}/s beside a reply, which "
        f"gets {1 / statistics.fmean(waits):.1f}/s and waits {max(waits):.2f} s at most"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a format of the default model, or a .gguf")
    parser.add_argument("--sessions", type=int, nargs="*", default=[8])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--long-prompt", type=int, default=4096)
    parser.add_argument("--memory", help="the budget for the long prompt")
    options = parser.parse_args()

    with model_file(options.model) as file:
        print("sessions  moe-sdk  llama.cpp  ratio  its best setting")
        for count in options.sessions:
            ours, theirs = [], defaultdict(list)
            for _ in range(options.rounds):
                ours.append(anyio.run(time_ours, file, count, options.threads))
                for setting in PEER_SETTINGS:
                    theirs[setting].append(time_peer(file, count, options.threads, *setting))
            peer, best = max((statistics.median(runs), name) for name, runs in theirs.items())
            rate = statistics.median(ours)
            print(
                f"{count:<8}{rate:>9.1f}{peer:>11.1f}{rate / peer:>7.2f}  {best[0]} -fa {best[1]}"
            )
        print(
            anyio.run(beside_a_prompt, file, options.long_prompt, options.threads, options.memory)
        )


if __name__ == "__main__":
    main()

"""Measures what a prefix cache saves after a restart, and what its writes cost under pressure.

python -m benchmarks.prefix_cache MODEL [--kv-dtype q8]
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import anyio

import moe_sdk

KNOWN_TOKENS = 8000
TURN_TOKENS, REPLY_TOKENS = 1000, 32


async def seconds_for(model: moe_sdk.Model, seed: int, tokens: int, reply_tokens: int) -> float:
    session = model.session()
    session.append(random.Random(seed).choices(range(model.plan.vocabulary_size), k=tokens))
    started = time.perf_counter()
    await session.generate(max_tokens=reply_tokens, ignore_eos=True)
    session.close()
    return time.perf_counter() - started


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def restart(options: dict[str, Any], folder: Path) -> None:
    seconds = []
    for _ in range(2):
        async with moe_sdk.load(**options, prefix_cache=folder) as model:
            drop_from_page_cache(folder)
            seconds.append(await seconds_for(model, 0, KNOWN_TOKENS, 1))
    cold, known = seconds
    print(f"first token of {KNOWN_TOKENS}: {cold:.1f} s cold, {known:.2f} s from the disk itself")
    print(f"that is {cold / known:.0f} times sooner")


async def pressure(options: dict[str, Any], folder: Path, rounds: int) -> None:
    """Every prompt is new and evicts the one before it, so the cache only costs."""
    options = options | {"context_length": TURN_TOKENS + REPLY_TOKENS + 1, "experts": "eager"}
    options["memory"] = (await moe_sdk.inspect(**options)).least_budget_bytes
    ratios = []
    async with (
        moe_sdk.load(**options) as plain,
        moe_sdk.load(**options, prefix_cache=folder) as storing,
    ):
        for seed in range(1, rounds + 2):
            order = (plain, storing) if seed % 2 else (storing, plain)
            took = {
                each: await seconds_for(each, seed, TURN_TOKENS, REPLY_TOKENS) for each in order
            }
            ratios.append(took[storing] / took[plain])
    low, median, high = statistics.quantiles(ratios[1:])
    print(f"replies that evict take {median:.3f} times as long; quartiles {low:.2f} and {high:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--kv-dtype", default="f16")
    parser.add_argument("--rounds", type=int, default=31)
    given = parser.parse_args()
    options = {"source": given.model, "kv_dtype": given.kv_dtype}
    with tempfile.TemporaryDirectory(dir=".") as folder:
        anyio.run(restart, options, Path(folder))
        anyio.run(pressure, options, Path(folder), given.rounds)


if __name__ == "__main__":
    main()

"""Measures time and memory at the usual size of each thing and at ten times that.

    python -m benchmarks.scaling

It fails if either grows faster than the size. The models are tiny, so that no arithmetic hides
the cost of keeping track. Each figure comes from a new process with one compute thread: its CPU
time, and how far its peak of resident memory rose. It needs Linux.
"""

import argparse
import functools
import multiprocessing
import random
import re
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import anyio

import moe_sdk
from benchmarks import scaling_models

FACTOR = 10
# Larger tables miss the CPU's caches more often. A quadratic cost would be at 100.
MOST_GROWTH = 15
WINDOW_TOKENS = 128
MIB = 1 << 20


@dataclass(frozen=True, slots=True)
class Cost:
    seconds: float
    memory_bytes: int


def _status_bytes(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


async def _cost_of(work: Awaitable[object]) -> Cost:
    resident_bytes, started = _status_bytes("VmRSS"), time.process_time()
    await work
    return Cost(time.process_time() - started, _status_bytes("VmHWM") - resident_bytes)


def _ids(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(scaling_models.VOCABULARY), k=count)


async def load(folder: Path, _: int) -> Cost:
    async with moe_sdk.Runtime(threads=1) as runtime:
        return await _cost_of(runtime.load(folder, context_length=1024))


async def sessions(folder: Path, count: int, *, is_tight: bool = False) -> Cost:
    """All at once, each with a prompt of 100 tokens that starts as the others do, and 32 more."""

    async def reply(session: moe_sdk.Session, seed: int) -> None:
        session.append(_ids(50, -1) + _ids(50, 2 + seed))
        await session.generate(max_tokens=32, ignore_eos=True)

    async def reply_to_all() -> None:
        held = [model.session() for _ in range(count)]
        async with anyio.create_task_group() as tasks:
            for seed, session in enumerate(held):
                tasks.start_soon(reply, session, seed)

    plan = await moe_sdk.inspect(folder, threads=1, context_length=2048)
    memory = plan.least_budget_bytes if is_tight else None
    async with moe_sdk.load(folder, threads=1, context_length=2048, memory=memory) as model:
        return await _cost_of(reply_to_all())


async def prompt(folder: Path, tokens: int) -> Cost:
    """A chat of messages of 50 tokens, from its text to the first token of the reply."""

    async def begin_reply() -> None:
        session = model.session()
        for number in range(tokens // 50):
            session.add("user", f"This is message {number:08}, of fifty tokens.")
        await session.generate(max_tokens=1)

    async with moe_sdk.load(folder, threads=1) as model:
        return await _cost_of(begin_reply())


@dataclass(frozen=True, kw_only=True, slots=True)
class Case:
    name: str
    usual: int
    measure: Callable[[Path, int], Awaitable[Cost]]
    shape: Callable[[int], dict[str, int]] = lambda _: {}
    """Of the model, for a size."""
    is_quadratic: bool = False


# Qwen3-30B-A3B has 48 layers of 128 Experts, in 18,867 tensors.
CASES = [
    Case(
        name="load, layers of 128 Experts",
        usual=48,
        measure=load,
        shape=lambda size: {"layers": size, "experts": 128},
    ),
    Case(
        name="load, Experts in each of 48 layers",
        usual=128,
        measure=load,
        shape=lambda size: {"layers": 48, "experts": size},
    ),
    Case(name="sessions at once", usual=200, measure=sessions),
    Case(
        name="sessions at once, least budget",
        usual=200,
        measure=functools.partial(sessions, is_tight=True),
    ),
    Case(
        name="prompt tokens, sliding window",
        usual=8000,
        measure=prompt,
        shape=lambda _: {"window": WINDOW_TOKENS},
    ),
    Case(name="prompt tokens, full attention", usual=8000, measure=prompt, is_quadratic=True),
]


def _least_cost(case: Case, size: int, rounds: int) -> Cost:
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh,
    ):
        tensors = scaling_models.write(folder := Path(name), **case.shape(size))
        costs = [
            fresh.submit(anyio.run, case.measure, folder, size).result() for _ in range(rounds)
        ]
    cost = Cost(min(each.seconds for each in costs), min(each.memory_bytes for each in costs))
    figures = f"{size:>8,}{tensors:>10,}{cost.seconds:>10.2f}{cost.memory_bytes / MIB:>10.1f}"
    print(f"{case.name:<36}{figures}", end="", flush=True)
    return cost


def _is_in_proportion(case: Case, rounds: int) -> bool:
    usual = _least_cost(case, case.usual, rounds)
    print()
    larger = _least_cost(case, FACTOR * case.usual, rounds)
    seconds, memory = larger.seconds / usual.seconds, larger.memory_bytes / usual.memory_bytes
    print(f"{seconds:>9.1f}x{memory:>9.1f}x")
    return memory <= MOST_GROWTH and seconds <= MOST_GROWTH * (FACTOR if case.is_quadratic else 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("only", nargs="?", default="", help="words from the names of some cases")
    parser.add_argument("--rounds", type=int, default=2, help="the least of these counts")
    options = parser.parse_args()
    if not (cases := [case for case in CASES if options.only in case.name]):
        parser.error(f"no case has {options.only!r} in its name")

    titles = ("tensors", "CPU s", "MiB", "time", "memory")
    print(f"{'size':>44}", *(f"{title:>9}" for title in titles))
    if faults := [case.name for case in cases if not _is_in_proportion(case, options.rounds)]:
        sys.exit(f"FAILED: out of proportion in {'; '.join(faults)}")
    print(
        "\nTime and memory grew in proportion. The one exception is the time of full attention, "
        "which is quadratic in any engine: each token reads all that came before."
    )


if __name__ == "__main__":
    main()

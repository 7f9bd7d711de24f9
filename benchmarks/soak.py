"""Runs mixed sessions on a tight budget, and fails unless the process stays flat.

    python -m benchmarks.soak MODEL --minutes 10 --loop trio

Each reply is interrupted in every way that an application can, and must still equal its solo run on
a second copy of the model. The budget holds little more than one context, so Experts are paged and
state is evicted; a run in which either did not happen fails too.
"""

import argparse
import statistics
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import anyio
import psutil

import moe_sdk
from benchmarks.soak_users import CONTEXT_TOKENS, Crowd, Solo, User

SAMPLES = 200
READERS_AT_ONCE = 8
# The allocators settle slowly, and the event loop's pool of workers follows the busiest moment.
SLACK = {"resident_bytes": 2 << 20, "threads": 2, "descriptors": 0}
LONGEST_SILENCE_SECONDS = 120


@dataclass(frozen=True, kw_only=True, slots=True)
class Sample:
    resident_bytes: int
    threads: int
    descriptors: int


@dataclass(frozen=True, kw_only=True, slots=True)
class Outcome:
    counts: Counter[str]
    samples: list[Sample]
    stats: moe_sdk.ModelStats
    plan: moe_sdk.Plan

    def quarters(self, name: str) -> list[list[int]]:
        values = [getattr(sample, name) for sample in self.samples]
        return [values[len(values) * n // 4 : len(values) * (n + 1) // 4] for n in range(4)]

    def grown(self) -> list[str]:
        """What is higher for most of the last quarter than it ever was in the first half."""

        def growth(name: str) -> float:
            first, second, _, last = self.quarters(name)
            return statistics.median(last) - max(first + second)

        return [name for name, most in SLACK.items() if growth(name) > most]

    def untested(self) -> list[str]:
        happened = {
            "paging": self.stats.bytes_read > self.plan.dense_bytes + 2 * self.plan.expert_bytes,
            "eviction": self.counts["tokens evaluated again after eviction"],
            "sharing": self.counts["tokens reused"],
            "drafting": self.counts["draft tokens accepted"],
        }
        return [name for name, did in happened.items() if not did]


async def _watch(model: moe_sdk.Model, counts: Counter[str], seconds: float) -> list[Sample]:
    process, samples = psutil.Process(), []
    started = heard_at = anyio.current_time()
    tokens = 0
    for number in range(1, SAMPLES + 1):
        await anyio.sleep_until(started + seconds * number / SAMPLES)
        samples.append(
            Sample(
                resident_bytes=process.memory_info().rss,
                threads=process.num_threads(),
                descriptors=process.num_fds(),
            )
        )
        if (held := model.stats().resident_bytes) > model.plan.budget_bytes:
            raise AssertionError(f"{held} bytes are held of a budget of {model.plan.budget_bytes}")
        if counts["tokens streamed"] > tokens:
            tokens, heard_at = counts["tokens streamed"], anyio.current_time()
        elif anyio.current_time() - heard_at > LONGEST_SILENCE_SECONDS:
            raise AssertionError(f"no session got a token for {LONGEST_SILENCE_SECONDS} seconds")
    return samples


async def _tight_budget(source: Path) -> int:
    """The least that works, and room for an eighth of the Experts."""
    plan = await moe_sdk.inspect(
        source, context_length=CONTEXT_TOKENS, experts="on_demand", structured_output=True
    )
    return plan.least_budget_bytes + plan.expert_bytes // 8


def _users(plan: moe_sdk.Plan) -> int:
    """So many that their state, of some 200 tokens each, cannot fit."""
    return 3 * READERS_AT_ONCE + plan.state_bytes_per_session // (200 * plan.state_bytes_per_token)


async def soak(source: Path, *, seconds: float, threads: int, seed: int) -> Outcome:
    """Raises AssertionError at the first reply that differs from its solo run."""
    async with (
        moe_sdk.load(source, threads=threads, context_length=CONTEXT_TOKENS) as reference,
        moe_sdk.load(
            source,
            threads=threads,
            memory=await _tight_budget(source),
            context_length=CONTEXT_TOKENS,
            experts="on_demand",
            structured_output=True,
        ) as model,
    ):
        with tempfile.TemporaryDirectory() as folder:
            floor = anyio.Semaphore(READERS_AT_ONCE)
            crowd = Crowd(model=model, solo=Solo(reference), folder=Path(folder), floor=floor)
            async with anyio.create_task_group() as tasks:
                for number in range(_users(model.plan)):
                    tasks.start_soon(User(crowd, f"{seed}-{number}").run)
                samples = await _watch(model, crowd.counts, seconds)
                crowd.leaving = True
                tasks.cancel_scope.deadline = anyio.current_time() + LONGEST_SILENCE_SECONDS
        if tasks.cancel_scope.cancel_called:
            raise AssertionError("some of the last replies never ended")
        return Outcome(counts=crowd.counts, samples=samples, stats=model.stats(), plan=model.plan)


def _print(outcome: Outcome) -> None:
    plan, stats = outcome.plan, outcome.stats
    print(f"{plan.family}: {plan.budget_bytes:,} bytes of budget, {plan.expert_bytes:,} of Experts")
    of_model = {"Expert hits": stats.expert_hits, "Expert misses": stats.expert_misses}
    of_model |= {"bytes read": stats.bytes_read, "steps": stats.steps}
    for name, count in [*sorted(outcome.counts.items()), *of_model.items()]:
        print(f"{count:>16,}  {name}")
    print("\nmedian (most) in each quarter")
    for name in SLACK:
        cells = (f"{statistics.median_low(q):,} ({max(q):,})" for q in outcome.quarters(name))
        print(f"{name:<15}", *(f"{cell:>26}" for cell in cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="one with Experts and a chat template")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--loop", choices=["asyncio", "trio"], default="asyncio")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    outcome = anyio.run(
        lambda: soak(
            options.model,
            seconds=60 * options.minutes,
            threads=options.threads,
            seed=options.seed,
        ),
        backend=options.loop,
    )
    _print(outcome)
    faults = [f"{name} grew" for name in outcome.grown()]
    faults += [f"there was no {name}" for name in outcome.untested()]
    if faults:
        sys.exit(f"FAILED: {'; '.join(faults)}")
    print("\nThe process stayed flat, and every reply equalled its solo run.")


if __name__ == "__main__":
    main()

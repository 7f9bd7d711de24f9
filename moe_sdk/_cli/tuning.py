"""Searches for the fastest I/O mode and thread count, loading the model anew for each."""

import dataclasses
import gc
import os
from collections.abc import Callable, Collection

import psutil

import moe_sdk
from moe_sdk._base import hardware
from moe_sdk._cli import common, speed
from moe_sdk._cli.settings import Settings

# A gain below this is noise, and no reason to leave the usual setting.
_LEAST_GAIN = 1.03


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Trial:
    threads: int
    io: str | None
    """The mode in effect; None if all Experts are in memory."""
    seconds: float
    """For the prefill and the decode together."""
    tokens_per_second: dict[str, float]

    def __str__(self) -> str:
        setting = f"threads {self.threads:<3}" + (f" io {self.io:<9}" if self.io else "")
        rates = "".join(f"{name} {rate:8.1f}/s   " for name, rate in self.tokens_per_second.items())
        return f"{setting}  {rates}{self.seconds:.2f} s"


def thread_counts() -> list[int]:
    """The default first. Fewer can win when memory is the limit, or some cores are slow."""
    cores = hardware.usable_cores()
    counts = [cores, cores - 1, cores * 3 // 4, cores // 2, cores // 4]
    if cores == psutil.cpu_count(logical=False) and hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    return [count for count in dict.fromkeys(counts) if count]


def fastest(trials: list[Trial]) -> Trial:
    """The first, unless another is clearly faster."""
    best = min(trials, key=lambda trial: trial.seconds)
    return best if best.seconds * _LEAST_GAIN < trials[0].seconds else trials[0]


async def search(
    options: common.ModelOptions,
    work: speed.Workload,
    free: Collection[str],
    show: Callable[[Trial], None],
) -> tuple[list[Trial], Settings]:
    """All the trials, and the best values for those of "threads" and "io" that are `free`."""
    trials: list[Trial] = []

    async def attempt(**changes: object) -> Trial:
        gc.collect()  # or the last model's memory would count against this one's budget
        changed = dataclasses.replace(options, **changes)  # type: ignore[arg-type]
        plan, results = await speed.measure(changed, work, seed=0)
        rates = {name: result["tokens_per_second"] for name, result in results.items()}
        trial = Trial(
            threads=plan.threads,
            io=plan.io if plan.experts == "on_demand" else None,
            seconds=sum(results[name]["tokens"] / rate for name, rate in rates.items()),
            tokens_per_second=rates,
        )
        trials.append(trial)
        show(trial)
        return trial

    counts = thread_counts() if "threads" in free else [options.threads or 1]
    # The tests need only a short context, but the placement must be that of ordinary use.
    plan = await moe_sdk.inspect(options.model, **options.keywords())
    options = dataclasses.replace(options, threads=counts[0])
    if plan.experts == "on_demand":
        options = dataclasses.replace(options, experts="on_demand")

    best: Settings = {}
    if plan.experts == "on_demand" and "io" in free:
        # Never mmap: its pages are outside the budget. Direct reads may fall back to buffered.
        if (await attempt(io="direct")).io == "direct":
            await attempt(io="buffered")
        first = fastest(trials)
        best["io"] = first.io
        options = dataclasses.replace(options, io=best["io"])
    if "threads" in free:
        first = first if trials else await attempt()
        others = [await attempt(threads=count) for count in counts[1:]]
        best = {"threads": fastest([first, *others]).threads} | best
    return trials, best

"""`moe-sdk bench`: reports the speed, or finds the settings that give the most."""

import dataclasses
import gc
import os
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection
from typing import Annotated, Any, TypeAlias

import anyio
import psutil
import typer

import moe_sdk
from moe_sdk._base import hardware
from moe_sdk._cli import common
from moe_sdk._cli.config import Config, Settings, is_given, with_model_options
from moe_sdk._cli.loading import load_with_progress
from moe_sdk._cli.output import json_text
from moe_sdk._native.engine import default_threads

Results: TypeAlias = dict[str, dict[str, Any]]
"""The figures of "prefill" and "decode", as `bench --json` prints them."""

_LOOKUPS = ("device_hits", "expert_hits", "expert_misses")
# A gain below this is noise, and no reason to leave the usual setting.
_LEAST_GAIN = 1.03


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Workload:
    prefill: int
    decode: int
    depth: int
    repeats: int


async def _time_runs(
    model: moe_sdk.Model, test: str, tokens: int, work: Workload, source: random.Random
) -> dict[str, Any]:
    """Prefill is timed up to the reply's first token, and decode includes sampling and delivery.

    Each prompt is new random tokens, so that only the state of those before it is reused.
    """
    prompt_tokens, new_tokens = (tokens, 1) if test == "prefill" else (1, tokens)
    vocabulary, runs, counts = range(model.plan.vocabulary_size), [], Counter[str]()
    for _ in range(work.repeats):
        session = model.session(sampling=moe_sdk.Sampling(seed=source.getrandbits(32)))
        session.append(random.Random("depth").choices(vocabulary, k=work.depth))
        await session.prefill()
        session.append(source.choices(vocabulary, k=prompt_tokens))
        before, started = model.stats(), time.perf_counter()
        await session.generate(max_tokens=new_tokens, ignore_eos=True)
        runs.append(tokens / (time.perf_counter() - started))
        after = model.stats()
        session.close()
        for name in ("device_submissions", *_LOOKUPS):
            counts[name] += getattr(after, name) - getattr(before, name)
    result = {"tokens": tokens, "tokens_per_second": statistics.median(runs), "runs": runs}
    if model.plan.devices:
        result["submissions_per_token"] = counts["device_submissions"] / (tokens * len(runs))
        result["device_hit_rate"] = counts["device_hits"] / max(1, sum(counts[n] for n in _LOOKUPS))
    return result


async def measure(
    options: common.ModelOptions, work: Workload, seed: int | None = None
) -> tuple[moe_sdk.Plan, Results]:
    """Loads the model and times it through the public API. One `seed` gives the same tokens."""
    length = options.context_length or work.depth + max(work.prefill, work.decode) + 2
    options = dataclasses.replace(options, context_length=length, prefix_cache=None)
    warm_up = dataclasses.replace(work, depth=0, repeats=1)
    source, results = random.Random(seed), {}
    async with load_with_progress(options, "none") as (model, _):
        for test, tokens in (("prefill", work.prefill), ("decode", work.decode)):
            if tokens:
                await _time_runs(model, test, min(tokens, 512), warm_up, source)
                results[test] = await _time_runs(model, test, tokens, work, source)
        if (error := model.stats().device_error) and model.plan.devices:
            raise moe_sdk.BackendError(f"a device failed during the runs: {error}")
        return model.plan, results


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Trial:
    threads: int
    io: str | None
    """The mode in effect; None if all Experts are in memory."""
    seconds: float
    """The time of the prefill and the decode together."""
    tokens_per_second: dict[str, float]

    def __str__(self) -> str:
        setting = f"threads {self.threads:<3}" + (f" io {self.io:<9}" if self.io else "")
        rates = "".join(f"{name} {rate:8.1f}/s   " for name, rate in self.tokens_per_second.items())
        return f"{setting}  {rates}{self.seconds:.2f} s"


def thread_counts() -> list[int]:
    """The default comes first. Fewer threads can win if memory is the limit."""
    cores = hardware.usable_cores()
    counts = [default_threads(), cores, cores - 1, cores * 3 // 4, cores // 2, cores // 4]
    if cores == psutil.cpu_count(logical=False) and hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    return [count for count in dict.fromkeys(counts) if count]


def fastest(trials: list[Trial]) -> Trial:
    """The first trial, unless another is clearly faster."""
    best = min(trials, key=lambda trial: trial.seconds)
    return best if best.seconds * _LEAST_GAIN < trials[0].seconds else trials[0]


async def search(
    options: common.ModelOptions,
    work: Workload,
    free: Collection[str],
    show: Callable[[Trial], None],
) -> tuple[list[Trial], Settings]:
    """Returns all trials, and the best value for each of "threads" and "io" that is in `free`."""
    trials: list[Trial] = []

    async def attempt(**changes: object) -> Trial:
        gc.collect()  # the last model's memory must not count against this budget
        changed = dataclasses.replace(options, **changes)  # type: ignore[arg-type]
        plan, results = await measure(changed, work, seed=0)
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


def _tune(model: common.ModelOptions, work: Workload, free: list[str], as_json: bool) -> None:
    if not (work.prefill or work.decode):
        raise typer.BadParameter("--tune needs --prefill or --decode above 0")
    if not free:
        raise typer.BadParameter("--threads and --io leave nothing for --tune to choose")
    config = Config.read(model.config, missing_ok=True)

    def show(trial: Trial) -> None:
        if not as_json:
            sys.stdout.write(f"{trial}\n")
            sys.stdout.flush()

    trials, best = anyio.run(search, model, work, free, show)
    if not best:
        raise ValueError("there is nothing to tune: --threads is given, and all Experts fit")
    config.store(model.model, best)
    if as_json:
        report = {"model": model.model, "config": str(config.path), "best": best, "trials": trials}
        sys.stdout.write(json_text(report) + "\n")
    else:
        chosen = " and ".join(f"{name} = {value}" for name, value in best.items())
        sys.stdout.write(f"\nWrote {chosen} for this model to {config.path}\n")


@with_model_options
def bench(
    context: typer.Context,
    model: common.ModelOptions,
    prefill: Annotated[int, typer.Option(min=0, help="Prompt tokens; 0 skips the test.")] = 512,
    decode: Annotated[int, typer.Option(min=0, help="Generated tokens; 0 skips the test.")] = 128,
    depth: Annotated[int, typer.Option(min=0, help="Tokens already in the context.")] = 0,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each test.")] = 5,
    tune: Annotated[
        bool,
        typer.Option("--tune", help="Write the fastest threads and I/O mode to the config file."),
    ] = False,
    as_json: common.Json = False,
) -> None:
    """Measure tokens per second, as the median of several runs."""
    work = Workload(prefill=prefill, decode=decode, depth=depth, repeats=repeats)
    if tune:
        free = [name for name in ("threads", "io") if not is_given(context, name)]
        _tune(model, work, free, as_json)
        return
    plan, results = anyio.run(measure, model, work)
    if as_json:
        report = {"model": model.model, "plan": plan, "depth": depth} | results
        sys.stdout.write(json_text(report) + "\n")
        return
    sys.stdout.write(f"{plan}\n\n")
    for name, result in results.items():
        label, runs = f"{name} {result['tokens']}", result["runs"]
        sys.stdout.write(
            f"{label:<15}{result['tokens_per_second']:.1f} tokens/s at depth {depth} "
            f"({min(runs):.1f} to {max(runs):.1f} over {repeats} runs)\n"
        )
        if plan.devices:
            sys.stdout.write(
                f"{'':<15}{result['submissions_per_token']:.2f} submissions a token, "
                f"device hit rate {result['device_hit_rate']:.1%}\n"
            )

"""`moe-sdk bench`: reports the speed, or finds the settings that give the most."""

import dataclasses
import sys
from typing import Annotated

import anyio
import typer

from moe_sdk._cli import common, speed, tuning
from moe_sdk._cli.config import Config
from moe_sdk._cli.output import json_text


def _tune(model: common.ModelOptions, work: speed.Workload, free: list[str], as_json: bool) -> None:
    if not (work.prefill or work.decode):
        raise typer.BadParameter("--tune needs --prefill or --decode above 0")
    if not free:
        raise typer.BadParameter("--threads and --io leave nothing for --tune to choose")
    config = Config.read(model.config, missing_ok=True)

    def show(trial: tuning.Trial) -> None:
        if not as_json:
            sys.stdout.write(f"{trial}\n")
            sys.stdout.flush()

    trials, best = anyio.run(tuning.search, model, work, free, show)
    if not best:
        raise ValueError("there is nothing to tune: --threads is given, and all Experts fit")
    config.store(model.model, best)
    if as_json:
        report = {"model": model.model, "config": str(config.path), "best": best, "trials": trials}
        sys.stdout.write(json_text(report) + "\n")
    else:
        chosen = " and ".join(f"{name} = {value}" for name, value in best.items())
        sys.stdout.write(f"\nWrote {chosen} for this model to {config.path}\n")


@common.with_model_options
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
    work = speed.Workload(prefill=prefill, decode=decode, depth=depth, repeats=repeats)
    if tune:
        free = [name for name in ("threads", "io") if not common.is_given(context, name)]
        _tune(model, work, free, as_json)
        return
    plan, results = anyio.run(speed.measure, model, work)
    if as_json:
        report = {"model": model.model, "plan": dataclasses.asdict(plan), "depth": depth} | results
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

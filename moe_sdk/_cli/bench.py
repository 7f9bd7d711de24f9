"""`moe-sdk bench`: prefill and decode speed, measured through the public API."""

import dataclasses
import random
import statistics
import sys
import time
from collections import Counter
from typing import Annotated, Any

import anyio
import orjson
import typer

import moe_sdk
from moe_sdk._cli import common

_LOOKUPS = ("device_hits", "expert_hits", "expert_misses")


class _Bench:
    """Each prompt is new random tokens, so that no state is reused."""

    def __init__(self, model: moe_sdk.Model, depth: int) -> None:
        self._model = model
        self._depth = depth
        self._random = random.Random()
        self._counts: Counter[str] = Counter()

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self._model.plan.vocabulary_size), k=count)

    async def _rate(self, prompt_tokens: int, new_tokens: int, counted: int) -> float:
        session = self._model.session(sampling=moe_sdk.Sampling(seed=self._random.getrandbits(32)))
        session.append(self._tokens(self._depth))
        await session.prefill()
        session.append(self._tokens(prompt_tokens))
        before, started = self._model.stats(), time.perf_counter()
        await session.generate(max_tokens=new_tokens, ignore_eos=True)
        seconds = time.perf_counter() - started
        after = self._model.stats()
        session.close()
        self._counts["tokens"] += counted
        for name in ("device_submissions", *_LOOKUPS):
            self._counts[name] += getattr(after, name) - getattr(before, name)
        return counted / seconds

    def device_figures(self) -> dict[str, float]:
        """Over all runs so far. There are none if the model uses no device."""
        counts = self._counts
        if not self._model.plan.devices:
            return {}
        return {
            "submissions_per_token": counts["device_submissions"] / counts["tokens"],
            "device_hit_rate": counts["device_hits"] / max(1, sum(counts[n] for n in _LOOKUPS)),
        }

    async def prefill(self, tokens: int) -> float:
        """Up to the first token of the reply."""
        return await self._rate(tokens, 1, tokens)

    async def decode(self, tokens: int) -> float:
        """Sampling, detokenizing and delivery included."""
        return await self._rate(1, tokens, tokens)


@common.with_model_options
def bench(
    model: common.ModelOptions,
    prefill: Annotated[int, typer.Option(min=0, help="Prompt tokens; 0 skips the test.")] = 512,
    decode: Annotated[int, typer.Option(min=0, help="Generated tokens; 0 skips the test.")] = 128,
    depth: Annotated[int, typer.Option(min=0, help="Tokens already in the context.")] = 0,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each test.")] = 5,
    as_json: common.Json = False,
) -> None:
    """Measure tokens per second, as the median of several runs."""

    async def measure() -> tuple[moe_sdk.Plan, dict[str, dict[str, Any]]]:
        length = model.context_length or depth + max(prefill, decode) + 2
        options = dataclasses.replace(model, context_length=length)
        async with common.load_with_progress(options) as (loaded,):
            results = {}
            for name, tokens in (("prefill", prefill), ("decode", decode)):
                if tokens:
                    await getattr(_Bench(loaded, 0), name)(min(tokens, 512))  # to warm up
                    test = _Bench(loaded, depth)
                    runs = [await getattr(test, name)(tokens) for _ in range(repeats)]
                    results[name] = {
                        "tokens": tokens,
                        "tokens_per_second": statistics.median(runs),
                        "runs": runs,
                        **test.device_figures(),
                    }
            if (error := loaded.stats().device_error) and loaded.plan.devices:
                raise moe_sdk.BackendError(f"a device failed during the runs: {error}")
            return loaded.plan, results

    plan, results = anyio.run(measure)
    if as_json:
        report = {"model": model.model, "plan": dataclasses.asdict(plan), "depth": depth} | results
        sys.stdout.write(orjson.dumps(report).decode() + "\n")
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

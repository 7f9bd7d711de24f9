"""`moe-sdk bench`: prefill and decode speed, measured through the public API."""

import dataclasses
import random
import statistics
import sys
import time
from typing import Annotated

import anyio
import orjson
import typer

import moe_sdk
from moe_sdk._cli import common


class _Bench:
    """Each prompt is new random tokens, so that no state is reused."""

    def __init__(self, model: moe_sdk.Model, depth: int) -> None:
        self._model = model
        self._depth = depth
        self._random = random.Random()

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self._model.plan.vocabulary_size), k=count)

    async def _rate(self, prompt_tokens: int, new_tokens: int, counted: int) -> float:
        session = self._model.session(sampling=moe_sdk.Sampling(seed=self._random.getrandbits(32)))
        session.append(self._tokens(self._depth))
        await session.prefill()
        session.append(self._tokens(prompt_tokens))
        started = time.perf_counter()
        await session.generate(max_tokens=new_tokens, ignore_eos=True)
        seconds = time.perf_counter() - started
        session.close()
        return counted / seconds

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

    async def measure() -> tuple[moe_sdk.Plan, dict[str, list[float]]]:
        length = model.context_length or depth + max(prefill, decode) + 2
        options = dataclasses.replace(model, context_length=length)
        async with common.load_with_progress(options) as (loaded,):
            rates = {}
            for name, tokens in (("prefill", prefill), ("decode", decode)):
                if tokens:
                    await getattr(_Bench(loaded, 0), name)(min(tokens, 512))  # to warm up
                    test = getattr(_Bench(loaded, depth), name)
                    rates[name] = [await test(tokens) for _ in range(repeats)]
            return loaded.plan, rates

    plan, rates = anyio.run(measure)
    counts = {"prefill": prefill, "decode": decode}
    if as_json:
        results = {
            name: {
                "tokens": counts[name],
                "tokens_per_second": statistics.median(runs),
                "runs": runs,
            }
            for name, runs in rates.items()
        }
        report = {"model": model.model, "plan": dataclasses.asdict(plan), "depth": depth} | results
        sys.stdout.write(orjson.dumps(report).decode() + "\n")
        return
    sys.stdout.write(f"{plan}\n\n")
    for name, runs in rates.items():
        label = f"{name} {counts[name]}"
        sys.stdout.write(
            f"{label:<15}{statistics.median(runs):.1f} tokens/s at depth {depth} "
            f"({min(runs):.1f} to {max(runs):.1f} over {repeats} runs)\n"
        )

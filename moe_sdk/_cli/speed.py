"""Prefill and decode speed, measured through the public API."""

import dataclasses
import random
import statistics
import time
from collections import Counter
from typing import Any, TypeAlias

import moe_sdk
from moe_sdk._cli import common
from moe_sdk._cli.loading import load_with_progress

Results: TypeAlias = dict[str, dict[str, Any]]
"""For "prefill" and "decode", as `bench --json` prints them."""

_LOOKUPS = ("device_hits", "expert_hits", "expert_misses")


class _Bench:
    """Each prompt is new random tokens, so that no state is reused."""

    def __init__(self, model: moe_sdk.Model, depth: int, source: random.Random) -> None:
        self._model = model
        self._depth = depth
        self._random = source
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


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Workload:
    prefill: int
    decode: int
    depth: int
    repeats: int


async def measure(
    options: common.ModelOptions, work: Workload, seed: int | None = None
) -> tuple[moe_sdk.Plan, Results]:
    """Loads the model and times it. With the same `seed`, the tokens are the same."""
    length = options.context_length or work.depth + max(work.prefill, work.decode) + 2
    options = dataclasses.replace(options, context_length=length)
    source = random.Random(seed)
    async with load_with_progress(options) as (loaded,):
        results = {}
        for name, tokens in (("prefill", work.prefill), ("decode", work.decode)):
            if tokens:
                await getattr(_Bench(loaded, 0, source), name)(min(tokens, 512))  # to warm up
                test = _Bench(loaded, work.depth, source)
                runs = [await getattr(test, name)(tokens) for _ in range(work.repeats)]
                results[name] = {
                    "tokens": tokens,
                    "tokens_per_second": statistics.median(runs),
                    "runs": runs,
                    **test.device_figures(),
                }
        if (error := loaded.stats().device_error) and loaded.plan.devices:
            raise moe_sdk.BackendError(f"a device failed during the runs: {error}")
        return loaded.plan, results

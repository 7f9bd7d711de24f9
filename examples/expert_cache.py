"""Draws which Experts a reply uses, and the hit rate of each policy against the cache's size.

python examples/expert_cache.py [MODEL]
"""

import sys
from typing import Literal

import anyio
import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.text import Text

import moe_sdk

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "Explain how a city's water supply works, from the rain to the tap."
SHARES = (0.125, 0.25, 0.375, 0.5, 0.75)
POLICIES: tuple[Literal["frequency", "arc"], ...] = ("frequency", "arc")
SHADES = " ░▒▓█"


async def hit_rate(model: moe_sdk.Model) -> float:
    """Of decoding, once the prompt has filled the cache."""
    session = model.session(sampling=moe_sdk.Sampling(seed=1))
    await session.generate(PROMPT, max_tokens=1, ignore_eos=True)
    before = model.stats()
    await session.generate(max_tokens=200)
    after = model.stats()
    hits = after.expert_hits - before.expert_hits
    return hits / (hits + after.expert_misses - before.expert_misses)


def draw_heat_map(console: Console, usage: NDArray[np.int64]) -> None:
    console.print(f"Tokens for each Expert, by layer: from none to {usage.max()} ({SHADES[-1]})")
    width = 2 if 2 * usage.shape[1] + 4 <= console.width else 1
    for layer, shares in enumerate(usage / usage.max()):
        row = Text(f"{layer:3} ")
        for share in shares:
            shade = SHADES[int(np.ceil(share * (len(SHADES) - 1)))]
            row.append(shade * width, f"rgb(255,{int(220 * (1 - share))},0)")
        console.print(row)


async def main(source: str) -> None:
    console = Console(highlight=False)
    async with moe_sdk.load(source) as model:
        await hit_rate(model)
        draw_heat_map(console, model.experts.usage())
        expert_bytes = model.plan.expert_bytes

    console.print("\nHit rate, by the share of the Experts' bytes that the cache has")
    for share in SHARES:
        size = int(share * expert_bytes)
        for policy in POLICIES:
            async with moe_sdk.load(source, expert_cache=size, cache_policy=policy) as model:
                rate = await hit_rate(model)
            console.print(f"{share:6.1%} {policy:<10}{rate:6.1%} {'█' * round(50 * rate)}")


if __name__ == "__main__":
    anyio.run(main, sys.argv[1] if len(sys.argv) > 1 else MODEL)

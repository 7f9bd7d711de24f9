"""Counts the tokens that each kind of reply gets while a long prompt is evaluated beside it.

    python -m benchmarks.time_shares Q4_K_M

Each figure is the median of alternating rounds, and is compared with the plain reply that has the
same number of neighbours.
"""

import argparse
import os
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import anyio

import moe_sdk
from benchmarks.many_sessions import random_session
from benchmarks.versus_llama_cpp import model_file
from moe_sdk.drafting import NGramDrafter

ENDLESS_LIST = {"type": "array", "minItems": 100_000, "items": {"type": "boolean"}}


class NoDrafts:
    """Has nothing to propose, so the reply pays for drafting and gains nothing by it."""

    async def propose(self, tokens: Sequence[int], limit: int) -> Sequence[int]:
        return []


KINDS: dict[str, dict[str, Any]] = {
    "plain": {"ignore_eos": True},
    "formatted": {"response_format": ENDLESS_LIST},
    "drafting nothing": {"ignore_eos": True, "drafter": NoDrafts(), "draft_length": 4},
    "drafting n-grams": {"ignore_eos": True, "drafter": NGramDrafter()},
}
CASES = [
    *((kind, None) for kind in KINDS),
    *(("plain", kind) for kind in ("plain", "formatted", "drafting nothing")),
    ("drafting nothing", "formatted"),
]


async def beside_a_prompt(
    model: moe_sdk.Model, kinds: list[str], prompt_tokens: int
) -> tuple[int, float]:
    """The first reply's tokens while the prompt is evaluated, and the prompt's seconds."""
    sessions = [random_session(model, 8) for _ in kinds]

    async def talk(session: moe_sdk.Session, kind: str) -> None:
        await session.generate(**KINDS[kind])

    async with anyio.create_task_group() as tasks:
        for session, kind in zip(sessions, kinds, strict=True):
            tasks.start_soon(talk, session, kind)
        while not all(session.stats().generated_tokens for session in sessions):
            await anyio.sleep(0.001)
        before, started = sessions[0].stats().generated_tokens, time.perf_counter()
        await random_session(model, prompt_tokens).prefill()
        tasks.cancel_scope.cancel()
    return sessions[0].stats().generated_tokens - before, time.perf_counter() - started


async def measure(file: Path, options: argparse.Namespace) -> None:
    random.seed(0)
    runs = defaultdict(list)
    async with moe_sdk.load(file, threads=options.threads, structured_output=True) as model:
        for _ in range(options.rounds):
            for case in CASES:
                kinds = [kind for kind in case if kind]
                runs[case].append(await beside_a_prompt(model, kinds, options.long_prompt))
    medians = {case: [*map(statistics.median, zip(*runs[case], strict=True))] for case in CASES}
    print(f"{'reply':<18}{'neighbour':<18}tokens  of plain  prompt/s")
    for (kind, neighbour), (tokens, seconds) in medians.items():
        share = tokens / medians["plain", neighbour and "plain"][0]
        rate = options.long_prompt / seconds
        print(f"{kind:<18}{neighbour or '':<18}{tokens:>6.0f}{share:>10.2f}{rate:>10.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a format of the default model, a .gguf or a folder")
    parser.add_argument("--long-prompt", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    with model_file(options.model) as file:
        anyio.run(measure, file, options)


if __name__ == "__main__":
    main()

"""Times decoding with drafters against plain decoding, and steps of several tokens.

    python -m benchmarks.speculation Q4_K_M
    python -m benchmarks.speculation Q4_K_M --expert-cache 256MiB

The prompt asks for an edit of a source file. Every run continues it greedily, with the default
draft length, and must give the same reply. With a cache, Experts are read straight from disk.
"""

import argparse
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import anyio

import moe_sdk
from benchmarks.versus_llama_cpp import CHECKOUT, model_file
from moe_sdk.drafting import NGramDrafter, PredictionDrafter

FILE = CHECKOUT / "examples/stream.py"
INSTRUCTION = "Rewrite this program so that the variable `session` is called `chat` everywhere."
MOST_TOKENS = 400
STEP_TOKENS = (1, 2, 4, 8, 16)


@dataclass
class Knowing:
    """Proposes the right tokens, with the bits of `error` flipped."""

    text: list[int]
    error: int = 0

    async def propose(self, tokens: Sequence[int], limit: int) -> Sequence[int]:
        return [token ^ self.error for token in self.text[len(tokens) :][:limit]]


async def timed_reply(
    prompt: moe_sdk.Session, drafter: moe_sdk.Drafter | None
) -> tuple[float, moe_sdk.Session]:
    session, started = prompt.fork(), time.perf_counter()
    await session.generate(max_tokens=MOST_TOKENS, drafter=drafter)
    return time.perf_counter() - started, session


async def step_costs(prompt: moe_sdk.Session, text: list[int], rounds: int) -> list[float]:
    """In seconds, for steps along the reply in which every draft is accepted."""
    seconds = defaultdict(list)
    for _ in range(rounds):
        session = prompt.fork()
        while len(session.tokens) + sum(STEP_TOKENS) <= len(text):
            for count in STEP_TOKENS:
                draft, started = text[len(session.tokens) :][: count - 1], time.perf_counter()
                await session.verify(draft)
                seconds[count].append(time.perf_counter() - started)
    return [statistics.median(seconds[count]) for count in STEP_TOKENS]


async def compare(model: moe_sdk.Model, rounds: int) -> None:
    old = f"```python\n{FILE.read_text(encoding='utf-8')}```"
    expected = await model.tokenizer.encode(old) if model.tokenizer else []
    prompt = model.session(sampling=moe_sdk.Sampling(temperature=0))
    prompt.add("user", f"{old}\n\n{INSTRUCTION}")
    await prompt.prefill()
    _, first = await timed_reply(prompt, None)
    text, tokens = first.tokens, first.stats().generated_tokens
    edited = set(first.messages[-1]["content"].splitlines()) - set(old.splitlines())
    print(f"the reply has {tokens} tokens, and {len(edited)} new lines")

    drafters: dict[str, moe_sdk.Drafter] = {
        "perfect": Knowing(text),
        "always wrong": Knowing(text, error=1),
        "NGramDrafter": NGramDrafter(),
        "PredictionDrafter": PredictionDrafter(expected),
    }
    print(f"{'drafter':<19}plain/s  drafted/s  ratio  accepted of drafted")
    for name, drafter in drafters.items():
        plain, drafted = [], []
        for _ in range(rounds):
            plain.append((await timed_reply(prompt, None))[0])
            seconds, session = await timed_reply(prompt, drafter)
            drafted.append(seconds)
            if session.tokens != text:
                raise SystemExit(f"{name} changed the reply")
        ratio = statistics.median(a / b for a, b in zip(plain, drafted, strict=True))
        rates = [tokens / statistics.median(runs) for runs in (plain, drafted)]
        stats = session.stats()
        print(
            f"{name:<19}{rates[0]:>7.1f}{rates[1]:>11.1f}{ratio:>7.2f}"
            f"  {stats.accepted_tokens} of {stats.drafted_tokens}",
            flush=True,
        )
    costs = await step_costs(prompt, text, rounds)
    for count, seconds in zip(STEP_TOKENS, costs, strict=True):
        print(f"a step of {count:>2}: {1e3 * seconds:6.1f} ms, {seconds / costs[0]:.2f} times one")


async def measure(file: Path, options: argparse.Namespace) -> None:
    cache = options.expert_cache
    async with moe_sdk.load(
        file, threads=options.threads, expert_cache=cache, io="direct" if cache else "auto"
    ) as model:
        await compare(model, options.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a format of the default model, or a .gguf")
    parser.add_argument("--expert-cache")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    with model_file(options.model) as file:
        anyio.run(measure, file, options)


if __name__ == "__main__":
    main()

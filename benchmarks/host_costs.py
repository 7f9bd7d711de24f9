"""Measures what the Python side's features cost: sync streams, processors, scores and overflow.

python -m benchmarks.host_costs [MODEL]

The ways of decoding take turns in one process, and each figure is the median of its rounds.
"""

import asyncio
import statistics
import sys
import time
from typing import Any

import moe_sdk

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROUNDS = 61
TURNS = 1000
REPLY: dict[str, Any] = {"max_tokens": 9, "ignore_eos": True, "sampling": moe_sdk.Sampling(seed=1)}
LABELS = ["billing", "shipping", "returns", "technical", "account"]
LABELS += ["sales", "complaint", "privacy", "warranty", "other"]


def decoding(model: moe_sdk.sync.Model) -> None:
    """`generate` reads its stream on the model's own loop, as async code does."""

    def speed(*, by_token: bool = False, **more: Any) -> float:
        session = model.session()
        for _ in session.stream("Tell me a story.", **REPLY) if by_token else ():
            pass
        reply = session.reply or session.generate("Tell me a story.", **REPLY, **more)
        return reply.usage.tokens_per_second

    ratios: dict[str, list[float]] = {"a sync stream": [], "a logits_processor": []}
    for _ in range(ROUNDS):
        streamed, plain = speed(by_token=True), speed()
        ratios["a sync stream"].append(streamed / plain)
        ratios["a logits_processor"].append(speed(logits_processor=lambda _, each: each) / plain)
    print(f"plain decode: {plain:.1f} tokens/s")
    for name, each in ratios.items():
        low, median, high = statistics.quantiles(each)
        print(f"{name}: {median:.3f} of that, with quartiles of {low:.2f} and {high:.2f}")


def scoring(model: moe_sdk.sync.Model) -> None:
    shares = []
    for number in range(3):
        session = model.session()
        session.append([1000 + number, *range(2000, 2999)])
        started = time.perf_counter()
        session.prefill()
        evaluated = time.perf_counter()
        session.score(LABELS)
        shares.append((time.perf_counter() - evaluated) / (evaluated - started))
    print(f"ten labels: {statistics.median(shares):.3f} of their prompt's time")


async def overflowing() -> None:
    replies = [f"Reply {number:4}." for number in range(TURNS)]
    async with moe_sdk.testing.scripted(replies, context_length=2048) as model:
        session, seconds = model.session(system="Be brief.", overflow="drop_oldest"), []
        for number in range(TURNS):
            started = time.perf_counter()
            await session.generate(f"Question {number:4}?")
            seconds.append(time.perf_counter() - started)
        stats, whole = session.stats(), model.session()
        whole.set_messages(session.messages)
        times = (stats.evaluated_tokens + stats.generated_tokens) / await whole.count_tokens()
    early, late = (1000 * statistics.mean(each) for each in (seconds[100:200], seconds[-100:]))
    print(f"a turn takes {early:.1f} ms near the 150th, and {late:.1f} ms near the last")
    print(f"each token was evaluated {times:.2f} times")


def main(source: str) -> None:
    with moe_sdk.sync.load(source, context_length=2048) as model:
        decoding(model)
        scoring(model)
    asyncio.run(overflowing())


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else MODEL)

"""Times a long prompt, and decoding after it, for several caches or installations at once.

    python -m benchmarks.long_prompt MODEL f16 q8 f16@OTHER_VENV/bin/python

Each runs in a process of its own, and they take turns chunk by chunk, so that a drift in the
machine's speed hits all alike. Ratios are to the first.
"""

import argparse
import statistics
import subprocess
import sys
from contextlib import ExitStack

CHUNK_TOKENS, REPLY_TOKENS, REPLIES = 512, 8, 31

# It answers each line, which is a number of prompt tokens or 0 for a reply, with seconds.
WORKER = f"""
import random, sys, time, anyio, moe_sdk

async def main(source, kv_dtype):
    async with moe_sdk.load(source, kv_dtype=kv_dtype, memory="6GiB") as model:
        session, tokens = model.session(), random.Random(0)
        for count in map(int, sys.stdin):
            session.append(tokens.choices(range(model.plan.vocabulary_size), k=count or 1))
            started = time.perf_counter()
            if count:
                await session.prefill()
            else:
                await session.generate(max_tokens={REPLY_TOKENS}, ignore_eos=True)
            print(time.perf_counter() - started, flush=True)

anyio.run(main, *sys.argv[1:])
"""


def seconds_for(worker: subprocess.Popen[str], count: int) -> float:
    assert worker.stdin is not None
    assert worker.stdout is not None
    print(count, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def one_round(model: str, runs: list[str], tokens: int) -> list[tuple[float, float]]:
    """The speeds of prefill and decode, for each run."""
    with ExitStack() as stack:
        workers = []
        for kv_dtype, _, python in (run.partition("@") for run in runs):
            command = [python or sys.executable, "-I", "-c", WORKER, model, kv_dtype]
            pipe = subprocess.PIPE
            worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
            workers.append(stack.enter_context(worker))
            seconds_for(worker, 0)

        def totals(count: int, turns: int) -> list[float]:
            times = [[seconds_for(each, count) for each in workers] for _ in range(turns)]
            return [sum(column) for column in zip(*times, strict=True)]

        prefill, decode = totals(CHUNK_TOKENS, tokens // CHUNK_TOKENS), totals(0, REPLIES)
    return [(tokens / p, REPLIES * REPLY_TOKENS / d) for p, d in zip(prefill, decode, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("runs", nargs="+", help="KV_DTYPE or KV_DTYPE@PYTHON")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    rounds = [one_round(given.model, given.runs, given.tokens) for _ in range(given.rounds)]
    for index, run in enumerate(given.runs):
        for test, name in enumerate(("prefill", "decode")):
            speed = statistics.median(each[index][test] for each in rounds)
            ratios = ", ".join(f"{each[index][test] / each[0][test]:.2f}" for each in rounds)
            print(f"{run} {name}: {speed:.1f} tokens/s; ratios {ratios}")


if __name__ == "__main__":
    main()

"""Forks one prompt into several replies at once, and goes on with the likeliest.

python examples/best_of_n.py [MODEL]
"""

import statistics
import sys

import anyio

import moe_sdk

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
BRANCHES = 6


async def main(source: str) -> None:
    async with moe_sdk.load(source, memory="4GiB") as model:
        session = model.session(sampling=moe_sdk.Sampling(temperature=1))
        session.add("user", "Write one sentence about the sea.")
        await session.prefill()

        scores: dict[moe_sdk.Session, float] = {}

        async def attempt(fork: moe_sdk.Session) -> None:
            reply = await fork.generate(max_tokens=60, logprobs=0)  # with a seed of its own
            scores[fork] = statistics.fmean(token.logprob or 0 for token in reply.tokens)
            print(f"{scores[fork]:6.2f}  {reply.text!r}")

        async with anyio.create_task_group() as tasks:
            for _ in range(BRANCHES):
                tasks.start_soon(attempt, session.fork())

        best = max(scores, key=scores.__getitem__)
        print((await best.generate("Now say it in French.", max_tokens=80)).text)


if __name__ == "__main__":
    anyio.run(main, sys.argv[1] if len(sys.argv) > 1 else MODEL)

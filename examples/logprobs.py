"""Continues plain text, and shows what else the model considered at each token.

python examples/logprobs.py [MODEL]
"""

import math
import sys

import anyio

import moe_sdk

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


async def main(source: str) -> None:
    async with moe_sdk.load(source) as model:
        if model.tokenizer is None:
            sys.exit(f"{source} has no tokenizer")
        session = model.session(sampling=moe_sdk.Sampling(temperature=0))
        session.append("The capital of France is")
        async for token in session.stream(max_tokens=8, stop="\n", logprobs=3):
            rivals = (
                f"{model.tokenizer.decode([rival])!r} {math.exp(logprob):.0%}"
                for rival, logprob in token.top_logprobs
            )
            print(f"{token.text!r:<14}{', '.join(rivals)}")


if __name__ == "__main__":
    anyio.run(main, sys.argv[1] if len(sys.argv) > 1 else MODEL)

"""Streams a reply, cancels it after half a second, and resumes it with nothing lost.

python examples/stream.py [MODEL]
"""

import sys

import anyio

import moe_sdk

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


async def main(source: str) -> None:
    async with moe_sdk.load(source, memory="4GiB") as model:
        session = model.session(system="Be brief.")

        with anyio.move_on_after(0.5):
            async for token in session.stream("Why is the sky blue?", max_tokens=120):
                print(token.text, end="", flush=True)

        print("[cancelled here]", end="")
        async for token in session.stream():
            print(token.text, end="", flush=True)
        print()


if __name__ == "__main__":
    anyio.run(main, sys.argv[1] if len(sys.argv) > 1 else MODEL)

"""Pauses a reply and exits. Run again, it resumes where it was, and evaluates nothing twice.

python examples/pause.py [MODEL]
"""

import sys
from pathlib import Path

import anyio

import moe_sdk

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
FILE = Path("paused.safetensors")
TOKENS_A_RUN = 40


async def main(source: str) -> None:
    async with moe_sdk.load(source, memory="4GiB") as model:
        if FILE.exists():
            session = await model.restore(FILE)
            stream = session.stream()  # with the seed and the options that it had
        else:
            session = model.session()
            stream = session.stream("Tell me a story about a lighthouse.", max_tokens=100)

        async for token in stream:
            print(token.text, end="", flush=True)
            if session.stats().generated_tokens == TOKENS_A_RUN and not token.finish_reason:
                await session.save(FILE)
                print(f"\n[paused in {FILE}; run this again]")
                return
        print("\n[finished]")
        FILE.unlink(missing_ok=True)


if __name__ == "__main__":
    anyio.run(main, sys.argv[1] if len(sys.argv) > 1 else MODEL)

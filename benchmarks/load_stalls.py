"""The longest that the event loop stalls while a model loads, and while a megabyte is tokenized.

python benchmarks/load_stalls.py [MODEL]
"""

import sys
import time
from collections.abc import Awaitable
from importlib import metadata
from typing import TypeVar

import anyio

import moe_sdk

TICK_SECONDS = 0.002
Result = TypeVar("Result")


async def watched(name: str, work: Awaitable[Result]) -> Result:
    stalls = []

    async def tick() -> None:
        while True:
            started = time.perf_counter()
            await anyio.sleep(TICK_SECONDS)
            stalls.append(time.perf_counter() - started - TICK_SECONDS)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(tick)
        result = await work
        await anyio.sleep(2 * TICK_SECONDS)
        tasks.cancel_scope.cancel()
    print(f"{name:<28}{1e3 * max(stalls):.0f} ms")
    return result


async def main(source: str) -> None:
    print("tokenizers", metadata.version("tokenizers"))
    async with moe_sdk.Runtime() as runtime:
        model = await watched("load", runtime.load(source))
        if model.tokenizer is not None:
            await watched("a million tokens of text", model.tokenizer.encode("12345678" * 125_000))
        await watched("a reply", model.session().generate("Why is the sky blue?", max_tokens=64))
        await watched("close", model.aclose())


if __name__ == "__main__":
    default = "ibm-granite/granite-3.1-1b-a400m-instruct"
    anyio.run(main, sys.argv[1] if len(sys.argv) > 1 else default)

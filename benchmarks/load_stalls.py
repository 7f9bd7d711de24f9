"""The longest that the event loop stalls while a model loads, tokenizes, replies and closes.

python -m benchmarks.load_stalls [MODEL]
"""

import sys
from collections.abc import Awaitable, Callable
from importlib import metadata
from typing import Any

import anyio

import moe_sdk
from tests.support.stalls import longest_stall

IN_JSON: dict[str, Any] = {"response_format": {"type": "object"}, "max_tokens": 64}


async def show(name: str, work: Callable[[], Awaitable[object]]) -> None:
    print(f"{name:<28}{1e3 * await longest_stall(work):.0f} ms")


async def main(source: str) -> None:
    print("tokenizers", metadata.version("tokenizers"))
    models = []

    async def load() -> None:
        models.append(await runtime.load(source))

    async with moe_sdk.Runtime() as runtime:
        await show("load", load)
        model, tokenizer = models[0], models[0].tokenizer
        if tokenizer is not None:
            await show("a million tokens of text", lambda: tokenizer.encode("12345678" * 125_000))
        await show("a reply", lambda: model.session().generate("Why is it dark?", max_tokens=64))
        if tokenizer is not None:
            for name in ("grammar tables", "a reply in JSON"):
                await show(name, lambda: model.session().generate("A cat, as JSON", **IN_JSON))
        await show("close", model.aclose)


if __name__ == "__main__":
    default = "ibm-granite/granite-3.1-1b-a400m-instruct"
    anyio.run(main, sys.argv[1] if len(sys.argv) > 1 else default)

"""Loads the models of a command, behind a progress bar."""

import inspect
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import moe_sdk
from moe_sdk._cli.bars import Bars
from moe_sdk._cli.common import ModelOptions


@asynccontextmanager
async def load_with_progress(
    options: ModelOptions, *others: str, structured_output: bool = False
) -> AsyncIterator[list[moe_sdk.Model]]:
    """The model, and then the others. They are loaded first, so that it gets what they leave."""
    keywords = options.keywords()
    keywords["structured_output"] = structured_output
    names = inspect.signature(moe_sdk.Runtime).parameters
    runtime_keywords = {name: keywords.pop(name) for name in names}
    async with moe_sdk.Runtime(**runtime_keywords) as runtime:
        with Bars() as bars:
            loaded = [await runtime.load(other, on_progress=bars.show) for other in others]
            model = await runtime.load(options.model, on_progress=bars.show, **keywords)
        yield [model, *loaded]

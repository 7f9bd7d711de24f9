"""Loads the models of a command behind a progress bar, and makes the drafter of `--draft`."""

import inspect
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import typer

import moe_sdk
from moe_sdk import drafting
from moe_sdk._cli.common import ModelOptions
from moe_sdk._cli.output import Bars
from moe_sdk._cli.text_input import file_text
from moe_sdk.integrations._default_drafter import default_drafter


@asynccontextmanager
async def load_with_progress(
    options: ModelOptions, draft: str | None = None, *, structured_output: bool = False
) -> AsyncIterator[tuple[moe_sdk.Model, moe_sdk.Drafter | None]]:
    names = inspect.signature(moe_sdk.Runtime.load).parameters
    keywords: dict[str, Any] = {
        name: each for name, each in options.keywords().items() if name in names
    }
    keywords["structured_output"] = structured_output
    # The file is read first, since a load can take minutes.
    text = file_text(draft[5:]) if draft and draft.startswith("text:") else None
    drafter: moe_sdk.Drafter | None = None
    async with options.runtime() as runtime:
        with Bars() as bars:
            # A draft model is loaded first, so that the main model gets the memory that it leaves.
            if text is None and draft is not None and draft not in ("none", "ngram", "head"):
                drafter = drafting.ModelDrafter(await runtime.load(draft, on_progress=bars.show))
            model = await runtime.load(options.model, on_progress=bars.show, **keywords)
        if text is not None:
            if model.tokenizer is None:
                raise typer.BadParameter("a draft of text needs a model with a tokenizer")
            drafter = drafting.PredictionDrafter(await model.tokenizer.encode(text))
        elif draft == "head":
            drafter = drafting.HeadDrafter(model)
        elif draft is None:
            drafter = default_drafter(model)
        elif draft == "ngram":
            drafter = drafting.NGramDrafter()
        yield model, drafter

"""Loads the models of a command behind a progress bar, and makes the drafter of `--draft`."""

import inspect
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import typer

import moe_sdk
from moe_sdk import drafting
from moe_sdk._cli.common import ModelOptions
from moe_sdk._cli.output import Bars
from moe_sdk._cli.text_input import file_text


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


class DraftChoice:
    def __init__(self, name: str | None) -> None:
        self._name = name = None if name == "none" else name
        self._text = file_text(name[5:]) if name and name.startswith("text:") else None
        is_model = self._text is None and name not in ("ngram", "head")
        self.models = [name] if is_model and name is not None else []
        """Those that have to be loaded for it."""

    async def drafter(
        self, target: moe_sdk.Model, models: list[moe_sdk.Model]
    ) -> moe_sdk.Drafter | None:
        if models:
            return drafting.ModelDrafter(models[0])
        if self._text is not None:
            if target.tokenizer is None:
                raise typer.BadParameter("a draft of text needs a model with a tokenizer")
            return drafting.PredictionDrafter(await target.tokenizer.encode(self._text))
        if self._name == "head":
            return drafting.HeadDrafter(target)
        return drafting.NGramDrafter() if self._name else None

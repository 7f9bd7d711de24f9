"""The drafter that `--draft` names."""

import typer

import moe_sdk
from moe_sdk import drafting
from moe_sdk._cli.text_input import file_text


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

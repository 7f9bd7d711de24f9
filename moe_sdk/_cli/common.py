"""The options that commands share, and the loading of a model behind a progress bar."""

import dataclasses
import enum
import functools
import inspect
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Any

import typer

import moe_sdk
from moe_sdk._cli.bars import Bars

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

Backend = enum.StrEnum("Backend", "cpu vulkan auto")
KvDtype = enum.StrEnum("KvDtype", "f16 bf16 f32")
ExpertMode = enum.StrEnum("ExpertMode", "auto eager on_demand")
CachePolicy = enum.StrEnum("CachePolicy", "frequency arc")
IoMode = enum.StrEnum("IoMode", "auto direct buffered mmap")

Source = Annotated[
    str, typer.Option("--model", "-m", help="A folder, a .gguf file, or owner/repo[:QUANTIZATION].")
]
Threads = Annotated[int | None, typer.Option(min=1, help="Default: the usable cores.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def _option(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Loading")


def _indices(text: str) -> list[int]:
    if not re.fullmatch(r"\s*[0-9]+(\s*,\s*[0-9]+)*\s*", text):
        raise ValueError(f"--devices must be indices such as 0,1, not {text!r}")
    return [int(index) for index in text.split(",")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The keywords of `moe_sdk.load`, as options."""

    model: Source = DEFAULT_MODEL
    threads: Threads = None
    memory: Annotated[str | None, _option("A budget such as 12GiB. Default: what is free.")] = None
    backend: Annotated[Backend, _option("auto uses a GPU where it is faster.")] = Backend.cpu
    devices: Annotated[str | None, _option("Vulkan devices, such as 0,1. Default: the GPUs.")] = (
        None
    )
    device_memory: Annotated[str | None, _option("For Experts on GPUs. Default: the rest.")] = None
    isa: Annotated[str | None, _option("Force an instruction set. Default: the fastest.")] = None
    context_length: Annotated[int | None, _option("Default: as much as fits.")] = None
    kv_dtype: Annotated[KvDtype, _option("How keys and values are cached.")] = KvDtype.f16
    experts: Annotated[ExpertMode, _option("When Experts are read.")] = ExpertMode.auto
    expert_cache: Annotated[str | None, _option("A size. Default: what the budget leaves.")] = None
    cache_policy: Annotated[CachePolicy, _option("Which Experts stay.")] = CachePolicy.frequency
    io: Annotated[IoMode, _option("How weights are read.")] = IoMode.auto
    sidecar: Annotated[str, _option("auto, none, lossless, mxfp4, q8_0, or a path.")] = "auto"
    draft_head: Annotated[str, _option("auto, none, or a DFlash checkpoint.")] = "auto"

    def keywords(self) -> dict[str, Any]:
        given = {
            name: value.value if isinstance(value, enum.Enum) else value
            for name, value in vars(self).items()
            if name != "model"
        }
        given["devices"] = None if self.devices is None else _indices(self.devices)
        return given | {name: None for name in ("sidecar", "draft_head") if given[name] == "none"}


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of ModelOptions in place of the command's parameter `model`."""
    own = inspect.signature(command).parameters
    shared = inspect.signature(ModelOptions).parameters

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        model = ModelOptions(**{name: values.pop(name) for name in shared})
        command(model=model, **values)

    parameters = [*(each for name, each in own.items() if name != "model"), *shared.values()]
    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {each.name: each.annotation for each in parameters}
    return expanded


@asynccontextmanager
async def load_with_progress(
    options: ModelOptions, *others: str
) -> AsyncIterator[list[moe_sdk.Model]]:
    """The model, and then the others. They are loaded first, so that it gets what they leave."""
    keywords = options.keywords()
    names = inspect.signature(moe_sdk.Runtime).parameters
    runtime_keywords = {name: keywords.pop(name) for name in names}
    async with moe_sdk.Runtime(**runtime_keywords) as runtime:
        with Bars() as bars:
            loaded = [await runtime.load(other, on_progress=bars.show) for other in others]
            model = await runtime.load(options.model, on_progress=bars.show, **keywords)
        yield [model, *loaded]

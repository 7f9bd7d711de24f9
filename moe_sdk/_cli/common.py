"""The options that commands share, and the loading of a model behind a progress bar."""

import enum
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated, Any

import rich.console
import rich.progress
import typer

import moe_sdk

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


class KvDtype(enum.StrEnum):
    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"


Source = Annotated[
    str, typer.Option("--model", "-m", help="A folder, a .gguf file, or owner/repo[:QUANTIZATION].")
]
Threads = Annotated[int | None, typer.Option(help="Default: the usable cores.")]
Memory = Annotated[str | None, typer.Option(help="A budget such as 12GiB. Default: what is free.")]
Isa = Annotated[str | None, typer.Option(help="Force an instruction set. Default: the fastest.")]
Kv = Annotated[KvDtype, typer.Option(help="How keys and values are cached.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

errors = rich.console.Console(stderr=True, highlight=False, markup=False, soft_wrap=True)


class _Bars:
    """One bar for each download and one for the weights; plain lines if stderr is no terminal."""

    def __init__(self) -> None:
        self._tasks: dict[str, rich.progress.TaskID] = {}
        self.display = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.DownloadColumn(),
            rich.progress.TransferSpeedColumn(),
            rich.progress.TimeRemainingColumn(),
            console=errors,
            transient=True,
            redirect_stdout=False,
            disable=not errors.is_terminal,
        )

    def show(self, progress: moe_sdk.Progress) -> None:
        label = f"Downloading {progress.file}" if progress.file else "Reading weights"
        if label not in self._tasks:
            self._tasks[label] = self.display.add_task(label)
            if not errors.is_terminal:
                errors.print(f"{label} ({progress.total / 1e6:.0f} MB)")
        self.display.update(self._tasks[label], completed=progress.done, total=progress.total)


@asynccontextmanager
async def load_with_progress(source: str, **options: Any) -> AsyncIterator[moe_sdk.Model]:
    bars = _Bars()
    async with AsyncExitStack() as stack:
        with bars.display:
            loading = moe_sdk.load(source, on_progress=bars.show, **options)
            model = await stack.enter_async_context(loading)
        yield model

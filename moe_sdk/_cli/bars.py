"""Progress on stderr: a bar for each download and each stage, or plain lines with no terminal."""

from typing import Self

import rich.console
import rich.progress

import moe_sdk

errors = rich.console.Console(stderr=True, highlight=False, markup=False, soft_wrap=True)


class Bars:
    def __init__(self, sidecar_label: str = "Checking the sidecar") -> None:
        self._labels = {"weights": "Reading weights", "sidecar": sidecar_label}
        self._tasks: dict[str, rich.progress.TaskID] = {}
        self._display = rich.progress.Progress(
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

    def __enter__(self) -> Self:
        self._display.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._display.stop()

    def show(self, progress: moe_sdk.Progress) -> None:
        label = f"Downloading {progress.file}" if progress.file else self._labels[progress.stage]
        if label not in self._tasks:
            self._tasks[label] = self._display.add_task(label)
            if not errors.is_terminal:
                errors.print(f"{label} ({progress.total / 1e6:.0f} MB)")
        self._display.update(self._tasks[label], completed=progress.done, total=progress.total)

"""Writes results and progress for a terminal, a pipe or a file."""

import dataclasses
import json
import os
import sys
from pathlib import Path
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


# A terminal obeys these: they could move the cursor, retitle the window or set the clipboard.
_CONTROLS = (
    {code: 0x2400 + code for code in range(0x20) if chr(code) not in "\n\t"}
    | dict.fromkeys(range(0x7F, 0xA0), 0xFFFD)
    | {ord("\r"): None}
)


def harmless(text: str) -> str:
    """With a picture in place of each control character."""
    return text.translate(_CONTROLS)


def tolerate_any_text() -> None:
    """A reply or a path may not fit the terminal's encoding. A pipe or a file gets UTF-8."""
    if hasattr(sys.stdout, "reconfigure"):
        if sys.stdout.isatty():
            sys.stdout.reconfigure(errors="replace")
        else:  # a file's name need not be UTF-8, and a script needs its very bytes
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")


def drop_unwritable_text() -> None:
    """Or the interpreter would fail to flush it to a closed terminal, and exit with 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with Path(os.devnull).open("wb") as nothing:
                os.dup2(nothing.fileno(), stream.fileno())


def json_text(value: object) -> str:
    """For `--json`. Not by orjson, which refuses the name of a file that is not UTF-8."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=dataclasses.asdict)
    return text.encode(errors="backslashreplace").decode()


class PlainOutput:
    def __init__(self, *, exact: bool) -> None:
        """With `exact`, the answer keeps its control characters."""
        self._exact = exact
        self._reasoning_is_open = False

    def write(self, reasoning: str, text: str) -> None:
        if reasoning:
            errors.out(harmless(reasoning), style="dim", end="")
            self._reasoning_is_open = not reasoning.endswith("\n")
        if text:
            self.end_reasoning()
            sys.stdout.write(text if self._exact else harmless(text))
            sys.stdout.flush()

    def end_reasoning(self) -> None:
        if self._reasoning_is_open:
            errors.out()
            self._reasoning_is_open = False

    def end(self) -> None:
        self.write("", "\n")

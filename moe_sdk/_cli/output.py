"""Writes results to stdout, and progress, reasoning and the library's warnings to stderr."""

import dataclasses
import json
import logging
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import rich.console
import rich.progress

import moe_sdk

errors = rich.console.Console(stderr=True, highlight=False, markup=False, soft_wrap=True)

# A terminal obeys control characters, which can move the cursor or set the clipboard.
_CONTROLS = (
    {code: 0x2400 + code for code in range(0x20) if chr(code) not in "\n\t"}
    | dict.fromkeys(range(0x7F, 0xA0), 0xFFFD)
    | {ord("\r"): None}
)


class Bars(rich.progress.Progress):
    """A bar on stderr for each download and each stage, or plain lines if it is no terminal."""

    def __init__(self, sidecar_label: str = "Checking the sidecar") -> None:
        super().__init__(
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
        self._labels = {"weights": "Reading weights", "sidecar": sidecar_label}
        self._bars: dict[str, rich.progress.TaskID] = {}

    def show(self, progress: moe_sdk.Progress) -> None:
        label = f"Downloading {progress.file}" if progress.file else self._labels[progress.stage]
        if label not in self._bars:
            self._bars[label] = self.add_task(label)
            if not errors.is_terminal:
                errors.print(f"{label} ({progress.total / 1e6:.0f} MB)")
        self.update(self._bars[label], completed=progress.done, total=progress.total)


def harmless(text: str) -> str:
    """Replaces each control character with its picture."""
    return text.translate(_CONTROLS)


class _Warnings(logging.Handler):
    """Shows the library's warnings and errors on stderr, a line each."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._lines: deque[str] = deque()  # any thread may log
        self._is_held = False

    def emit(self, record: logging.LogRecord) -> None:
        cause = f": {record.exc_info[1]}" if record.exc_info else ""
        self._lines.append(
            harmless(f"{record.levelname.lower()}: {record.getMessage().strip()}{cause}\n")
        )
        self.flush()

    def flush(self) -> None:
        with suppress(IndexError, OSError):  # another thread took the line, or stderr is gone
            while self._lines and not self._is_held:
                line = self._lines.popleft()
                if sys.stderr is not None:
                    sys.stderr.write(line)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps warnings until the body ends, so that none breaks into a reply or a prompt."""
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
            self.flush()


warnings = _Warnings()


def tolerate_any_text() -> None:
    """A reply or a path may not fit the terminal's encoding. A pipe or a file gets UTF-8."""
    if hasattr(sys.stdout, "reconfigure"):
        if sys.stdout.isatty():
            sys.stdout.reconfigure(errors="replace")
        else:  # a file's name need not be UTF-8, and a script needs its very bytes
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    if hasattr(sys.stderr, "reconfigure") and not sys.stderr.isatty():
        sys.stderr.reconfigure(encoding="utf-8", errors="backslashreplace")


def drop_unwritable_text() -> None:
    """Discards what a closed terminal cannot take, or the interpreter would exit with 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with Path(os.devnull).open("wb") as nothing:
                os.dup2(nothing.fileno(), stream.fileno())


def json_text(value: object) -> str:
    """The output of `--json`. orjson would refuse the name of a file that is not UTF-8."""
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

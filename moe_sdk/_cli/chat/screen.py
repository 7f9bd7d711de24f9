"""What the chat shows. All text passes through `harmless` on its way."""

import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import anyio
import rich.console
import rich.live
from rich.text import Text

from moe_sdk._base.concurrency import task_group
from moe_sdk._cli.bars import errors
from moe_sdk._cli.output import PlainOutput, harmless

_REFRESH_SECONDS = 0.2


class Screen:
    """For a pipe or a file: replies and listings on stdout, and the rest on stderr."""

    def __init__(self) -> None:
        self._notes = errors
        self._output = PlainOutput(exact=False)
        self._has_text = False

    def note(self, text: str) -> None:
        self.end_reply()
        self._notes.print(Text(harmless(text), "dim"))

    def error(self, text: str) -> None:
        self.end_reply()
        self._notes.print(Text(harmless(f"error: {text}"), "red"))

    def show(self, text: str, style: str = "") -> None:
        sys.stdout.write(f"{harmless(text)}\n")
        sys.stdout.flush()

    def write(self, reasoning: str, text: str) -> None:
        """The next piece of a reply."""
        self._output.write(reasoning, text)
        self._has_text |= bool(text)

    def end_reply(self) -> None:
        self._output.end_reasoning()
        if self._has_text:
            self._has_text = False
            self._output.end()

    def gap(self) -> None:
        """Sets a turn off from the next."""

    @asynccontextmanager
    async def status(self, line: Callable[[], str]) -> AsyncIterator[None]:
        """Keeps the line up to date below what is written meanwhile, where that can be done."""
        yield


class TerminalScreen(Screen):
    """Wraps at words. Only the row being written and the status line are ever redrawn."""

    def __init__(self, console: rich.console.Console) -> None:
        super().__init__()
        self._console = self._notes = console
        self._live: rich.live.Live | None = None
        self._row = Text()
        self._status = ""
        self._style: str | None = None
        """Of the part of a reply that is being written."""

    def show(self, text: str, style: str = "") -> None:
        self._console.print(Text(harmless(text), style))

    def gap(self) -> None:
        self._console.print()

    def write(self, reasoning: str, text: str) -> None:
        for piece, style in ((harmless(reasoning), "dim"), (harmless(text), "")):
            if style != self._style and (piece := piece.lstrip("\n")):
                if self._style is not None:
                    self.end_reply()
                    self.gap()
                self._style = style
            if piece:
                self._extend(piece, style)

    def _extend(self, piece: str, style: str) -> None:
        text = self._row.plain + piece
        *full, last = Text(text, style).wrap(self._console, self._console.width)
        # Wrapping drops the spaces at the edge, but the next word must not join the last.
        spaces = text[len(text.rstrip(" ")) :] if last.plain.strip() else last.plain
        self._row = Text(last.plain.rstrip(" ") + spaces, style, no_wrap=True, overflow="crop")
        self._draw(full)

    def end_reply(self) -> None:
        row, self._row, self._style = self._row, Text(), None
        if row.plain:
            self._draw([row])

    def _draw(self, finished_rows: list[Text]) -> None:
        if self._live is not None:
            status = Text(self._status, "dim cyan", no_wrap=True, overflow="ellipsis")
            rows = [self._row, status] if self._style is not None else [status]
            self._live.update(rich.console.Group(*rows), refresh=not finished_rows)
        if finished_rows:
            self._console.print(Text("\n").join(finished_rows), soft_wrap=True)

    async def _follow(self, line: Callable[[], str]) -> None:
        with suppress(OSError):  # work such as saving must outlast a terminal that is closed
            while True:
                await anyio.sleep(_REFRESH_SECONDS)
                self._status = line()
                self._draw([])

    @asynccontextmanager
    async def status(self, line: Callable[[], str]) -> AsyncIterator[None]:
        self._status = ""
        self._live = live = rich.live.Live(
            "", console=self._console, auto_refresh=False, transient=True, redirect_stdout=False
        )
        try:
            with suppress(OSError):
                live.start()
            async with task_group() as tasks:
                tasks.start_soon(self._follow, line)
                yield
                tasks.cancel_scope.cancel()
        finally:
            self._live = None
            with suppress(OSError):
                live.update("")
                live.stop()
                self.end_reply()


def open_screen() -> Screen:
    console = rich.console.Console(highlight=False, markup=False, emoji=False)
    return TerminalScreen(console) if sys.stdout.isatty() and console.is_interactive else Screen()

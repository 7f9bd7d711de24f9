"""What the chat shows: replies, notes and figures. All text passes through `harmless`."""

import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import anyio
import rich.console
import rich.live
from rich.text import Text

import moe_sdk
from moe_sdk._base.concurrency import task_group
from moe_sdk._cli.output import PlainOutput, errors, harmless

_REFRESH_SECONDS = 0.2
_GAUGE_CELLS = 10
_WINDOW_TOKENS = 32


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
        """The style of the reasoning or text that is being written; None between replies."""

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


def gauge(used: int, length: int) -> str:
    cells = round(_GAUGE_CELLS * used / length)
    bar = "█" * cells + "░" * (_GAUGE_CELLS - cells)
    return f"context {bar} {used / length:.0%} ({used:,} of {length:,})"


class Meter:
    """Measures one stream's progress and speed."""

    def __init__(self, model: moe_sdk.Model) -> None:
        self._model = model
        self._before = model.stats()
        self._started = time.perf_counter()
        self._first_token_at = 0.0
        self._recent: deque[float] = deque(maxlen=_WINDOW_TOKENS)
        self._prefill: moe_sdk.Progress | None = None
        self.tokens = 0

    def on_progress(self, progress: moe_sdk.Progress) -> None:
        self._prefill = progress

    def on_token(self) -> None:
        self._recent.append(time.perf_counter())
        self._first_token_at = self._first_token_at or self._recent[0]
        self.tokens += 1

    def prefill(self) -> str:
        if self._prefill is None:
            return "Reading…"
        return f"Reading… {self._prefill.done:,} of {self._prefill.total:,} tokens"

    def _line(self, tokens: int, since: float, *, disk_rate: bool) -> str:
        now, before = self._model.stats(), self._before
        hits = now.expert_hits + now.device_hits - before.expert_hits - before.device_hits
        lookups = hits + now.expert_misses - before.expert_misses
        megabytes = (now.bytes_read - before.bytes_read) / 1e6
        parts = [f"{self.tokens:,} tokens"] if self.tokens else []
        if tokens > 1:
            parts.append(f"{(tokens - 1) / (self._recent[-1] - since):.1f} tokens/s")
        if lookups:
            parts.append(f"{hits / lookups:.0%} Expert hits")
        rate = f" at {megabytes / (time.perf_counter() - self._started):,.1f} MB/s"
        parts.append(f"{megabytes:,.0f} MB read{rate if megabytes and disk_rate else ''}")
        return " · ".join(parts)

    def live(self) -> str:
        """The status line, with the speed of the last few tokens."""
        return self._line(len(self._recent), self._recent[0] if self._recent else 0, disk_rate=True)

    def total(self) -> str:
        line = self._line(self.tokens, self._first_token_at, disk_rate=False)
        first = f" · first in {self._first_token_at - self._started:.1f} s"
        return line + first if self.tokens else line

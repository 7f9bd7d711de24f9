"""Reads and obeys until the user leaves, and turns signals into cancellations."""

import errno
import signal
from collections.abc import AsyncIterator, Awaitable, Callable

import anyio

import moe_sdk
from moe_sdk._base.concurrency import task_group
from moe_sdk._cli.chat import commands
from moe_sdk._cli.chat.reading import Reader
from moe_sdk._cli.chat.turns import Turns
from moe_sdk._cli.output import drop_unwritable_text

_HUNG_UP = 129  # 128 and SIGHUP


class Loop:
    def __init__(self, turns: Turns, reader: Reader) -> None:
        self._turns = turns
        self._reader = reader
        self._whole = anyio.CancelScope()
        self._step = anyio.CancelScope()
        self._status = 0

    async def _follow(self, signals: AsyncIterator[signal.Signals]) -> None:
        async for number in signals:
            if number == signal.SIGINT:  # only this one may stop the last saving
                self._step.cancel()
            if number != signal.SIGINT or not self._reader.is_interactive:
                self._status = 128 + number
                self._whole.cancel()

    async def _attempt(self, step: Callable[[], Awaitable[None]]) -> bool:
        """False if Ctrl-C stopped it. A failure is reported, and the chat goes on."""
        with anyio.CancelScope() as self._step:
            try:
                await step()
            except (moe_sdk.MoeError, ValueError) as error:
                self._turns.screen.error(str(error))
                if not self._reader.is_interactive:
                    self._status = self._status or 1
        return not self._step.cancelled_caught

    async def _footer(self) -> str:
        slot = self._turns.conversation.slot
        try:
            gauge = await self._turns.gauge()
        except ValueError:  # the template refuses the chat, which the next turn will report
            gauge = "context unknown"
        return f"{gauge} · {slot.name if slot else 'not saved'} · /help"

    async def _exchange(self) -> None:
        footer = await self._footer() if self._reader.is_interactive else ""
        if (line := await self._reader.read(footer)).strip():
            await commands.obey(self._turns, line)

    def _report_stop(self) -> None:
        transcript = self._turns.conversation.transcript
        if not transcript.unfinished:
            self._turns.screen.note("Stopped.")
        elif transcript.messages[-1]["role"] == "user":
            self._turns.screen.note("Stopped. /resume answers that message; a new one replaces it.")
        else:
            self._turns.screen.note("Stopped. /resume goes on.")

    async def _converse(self, opening: Callable[[], Awaitable[None]]) -> None:
        try:
            with self._whole:
                await self._attempt(opening)
                while True:
                    self._turns.screen.gap()
                    if not await self._attempt(self._exchange):
                        self._report_stop()
        except EOFError:
            pass
        finally:
            await self._attempt(self._turns.conversation.save_state)
            self._turns.conversation.close()

    async def run(self, opening: Callable[[], Awaitable[None]]) -> int:
        """The exit status."""
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
            try:
                async with task_group() as tasks:
                    tasks.start_soon(self._follow, signals)
                    await self._converse(opening)
                    tasks.cancel_scope.cancel()
            except (Exception, SystemExit) as error:
                # A write may find the terminal gone before its signal has been heard.
                if isinstance(error, OSError) and error.errno == errno.EIO:
                    self._status = _HUNG_UP
                if self._status != _HUNG_UP:
                    raise
        if self._status == _HUNG_UP:
            drop_unwritable_text()
        return self._status or int(not self._turns.conversation.is_saved)

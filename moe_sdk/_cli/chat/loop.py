"""Starts a chat, reads and obeys until the user leaves, and turns signals into cancellations."""

import dataclasses
import errno
import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager

import anyio

import moe_sdk
from moe_sdk._base.concurrency import task_group
from moe_sdk._cli import common
from moe_sdk._cli.chat import commands, store
from moe_sdk._cli.chat.conversation import Turns
from moe_sdk._cli.chat.screen import open_screen
from moe_sdk._cli.common import ChatOptions
from moe_sdk._cli.config import lasting_name
from moe_sdk._cli.loading import DraftChoice, load_with_progress
from moe_sdk._cli.output import drop_unwritable_text
from moe_sdk._cli.text_input import PipeReader, Reader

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


def _reader() -> Reader:
    if not sys.stdin.isatty():
        return PipeReader()
    from moe_sdk._cli.chat.editor import Editor  # prompt_toolkit is slow to import

    return Editor()


@contextmanager
def _without_echo() -> Iterator[None]:
    """Keys pressed during a reply wait for the next prompt, and do not break into the text."""
    if sys.platform == "win32" or not sys.stdin.isatty():
        yield
        return
    import termios

    before = termios.tcgetattr(sys.stdin)
    quiet = [*before[:3], before[3] & ~termios.ECHO, *before[4:]]
    termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
    try:
        yield
    finally:
        if sys.stdin.isatty():  # unless the terminal has been closed
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


def start(
    model: common.ModelOptions, options: ChatOptions, name: str | None, *, new_system: bool
) -> int:
    """Returns the exit status. With `new_system`, a saved conversation takes that of `options`."""
    if sys.stdin is None:
        raise ValueError("stdin: is closed, so there are no messages to read")
    options.sampling()  # all that can be refused is, before the model is loaded
    choice = DraftChoice(options.draft)
    slot = None if name is None else store.Slot(name)

    # For the transcript, which is UTF-8 as a file's name need not be.
    source = os.fsencode(lasting_name(model.model)).decode(errors="replace")

    async def converse() -> int:
        saved = slot.read() if slot else None
        if saved and new_system:
            saved = dataclasses.replace(saved, system=options.system)
        async with load_with_progress(model, *choice.models) as (loaded, *others):
            loaded.session().add("user", "")  # raises for a model with no chat template
            drafter, reader = await choice.drafter(loaded, others), _reader()
            turns = Turns(loaded, source, drafter, options, open_screen())

            async def opening() -> None:
                if reader.is_interactive:
                    turns.screen.note(f"Chatting with {model.model}")
                    turns.screen.note("Ctrl-C stops a reply, Ctrl-D leaves, and /help has more.")
                if slot is not None:
                    await commands.enter(turns, slot, saved, replay=reader.is_interactive)

            with _without_echo():
                return await Loop(turns, reader).run(opening)

    with ExitStack() as stack:
        if slot is not None:
            stack.callback(slot.release)
        return anyio.run(converse)

"""Starts a chat, reads messages until the user leaves, and turns signals into cancellations."""

import dataclasses
import errno
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, nullcontext

import anyio

import moe_sdk
from moe_sdk._base.concurrency import task_group
from moe_sdk._cli.chat import commands, store
from moe_sdk._cli.chat.conversation import Chat
from moe_sdk._cli.chat.screen import open_screen
from moe_sdk._cli.chat.signals import received_signals
from moe_sdk._cli.common import ChatOptions, ModelOptions
from moe_sdk._cli.config import lasting_name
from moe_sdk._cli.loading import load_with_progress
from moe_sdk._cli.output import drop_unwritable_text, warnings
from moe_sdk._cli.text_input import PipeReader

_HUNG_UP = 129  # 128 + SIGHUP

_logger = logging.getLogger(__name__)


class _Loop:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._whole = anyio.CancelScope()
        self._step = anyio.CancelScope()
        self._status = 0
        self._is_interactive = sys.stdin.isatty()
        if self._is_interactive:
            from moe_sdk._cli.chat.editor import Editor  # prompt_toolkit is slow to import

            self._editor = Editor()
        else:
            self._pipe = PipeReader()

    async def _follow(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            if number == signal.SIGINT:  # only Ctrl-C may stop the final save
                self._step.cancel()
            if number != signal.SIGINT or not self._is_interactive:
                self._status = 128 + number
                self._whole.cancel()

    async def _attempt(self, step: Callable[[], Awaitable[None]]) -> bool:
        """Returns False if Ctrl-C stopped the step. A failure is reported, and the chat goes on."""
        with warnings.held(), anyio.CancelScope() as self._step:
            try:
                await step()
            except (moe_sdk.MoeError, ValueError) as error:
                self._chat.screen.error(str(error))
                if not self._is_interactive:
                    self._status = self._status or 1
        return not self._step.cancelled_caught

    async def _prompt(self) -> str:
        folder = self._chat.conversation.folder
        try:
            gauge = await self._chat.gauge()
        except ValueError:  # the template refuses the chat, which the next turn will report
            gauge = "context unknown"
        name = folder.name if folder else "not saved"
        typed, self._chat.next_line = self._chat.next_line, ""
        return await self._editor.read(f"{gauge} · {name} · /help", typed)

    async def _exchange(self) -> None:
        if (line := await (self._prompt() if self._is_interactive else self._pipe.read())).strip():
            await commands.dispatch(self._chat, line)

    def _report_stop(self) -> None:
        transcript = self._chat.conversation.transcript
        if not transcript.unfinished:
            self._chat.screen.note("Stopped.")
        elif transcript.messages[-1]["role"] == "user":
            self._chat.screen.note("Stopped. /resume answers that message; a new one replaces it.")
        else:
            self._chat.screen.note("Stopped. /resume goes on.")

    async def _converse(self, opening: Callable[[], Awaitable[None]]) -> None:
        try:
            with self._whole:
                await self._attempt(opening)
                while True:
                    self._chat.screen.gap()
                    if not await self._attempt(self._exchange):
                        self._report_stop()
        except EOFError:
            pass
        finally:
            await self._attempt(self._chat.conversation.save_state)
            self._chat.conversation.close()

    async def run(self, opening: Callable[[], Awaitable[None]]) -> int:
        """Returns the exit status."""
        with received_signals() as signals:
            try:
                async with task_group() as tasks:
                    tasks.start_soon(self._follow, signals)
                    await self._converse(opening)
                    tasks.cancel_scope.cancel()
            except (Exception, SystemExit) as error:
                # A write may find the terminal gone before SIGHUP arrives.
                if isinstance(error, OSError) and error.errno == errno.EIO:
                    self._status = _HUNG_UP
                if self._status != _HUNG_UP:
                    raise
                _logger.info("the terminal was closed: %r", error)
        if self._status == _HUNG_UP:
            drop_unwritable_text()
        return self._status or int(not self._chat.conversation.is_saved)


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


def start(model: ModelOptions, options: ChatOptions, name: str | None, *, new_system: bool) -> int:
    """Returns the exit status. With `new_system`, `--system` replaces a saved one."""
    if sys.stdin is None:
        raise ValueError("stdin: is closed, so there are no messages to read")
    options.sampling()  # raises for a wrong setting before the model is loaded
    # A transcript is UTF-8, which a file's name need not be.
    source = os.fsencode(lasting_name(model.model)).decode(errors="replace")

    async def converse() -> int:
        saved = folder.read() if folder else None
        if saved and new_system:
            saved = dataclasses.replace(saved, system=options.system)
        async with load_with_progress(model, options.draft) as (loaded, drafter):
            loaded.session().add("user", "")  # raises for a model with no chat template
            chat = Chat(loaded, source, drafter, options, open_screen())

            async def opening() -> None:
                if sys.stdin.isatty():
                    chat.screen.note(f"Chatting with {model.model}")
                    chat.screen.note("Ctrl-C stops a reply, Ctrl-D leaves, and /help has more.")
                if folder is not None:
                    await commands.enter(chat, folder, saved, replay=sys.stdin.isatty())

            with _without_echo():
                return await _Loop(chat).run(opening)

    with nullcontext() if name is None else closing(store.LockedFolder(name)) as folder:
        return anyio.run(converse)

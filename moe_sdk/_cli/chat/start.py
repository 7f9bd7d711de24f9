"""Starts a chat: claims its name, loads the model, and hands over to the loop."""

import dataclasses
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import anyio

from moe_sdk._cli import common
from moe_sdk._cli.chat import commands, store
from moe_sdk._cli.chat.loop import Loop
from moe_sdk._cli.chat.options import ChatOptions
from moe_sdk._cli.chat.reading import PipeReader, Reader
from moe_sdk._cli.chat.screen import open_screen
from moe_sdk._cli.chat.turns import Turns
from moe_sdk._cli.config import lasting_name
from moe_sdk._cli.drafts import DraftChoice
from moe_sdk._cli.loading import load_with_progress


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

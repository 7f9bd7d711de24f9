"""Messages from the keyboard, with editing, history and the completion of commands."""

from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.styles import Style

from moe_sdk._cli.chat.commands import COMMANDS
from moe_sdk._cli.chat.store import ChatError
from moe_sdk._cli.text_input import is_open_block, unfenced

_STYLE = Style.from_dict(
    {"prompt": "bold ansigreen", "bottom-toolbar": "noreverse ansibrightblack"}
)


class _Commands(Completer):
    def get_completions(self, document: Document, _: CompleteEvent) -> Iterator[Completion]:
        word, space, rest = document.text_before_cursor.partition(" ")
        if not word.startswith("/"):
            return
        if not space:
            for name, command in COMMANDS.items():
                if name.startswith(word[1:]):
                    yield Completion(f"/{name}", -len(word), display_meta=command.about)
        elif word[1:] in COMMANDS:
            try:
                choices = COMMANDS[word[1:]].choices()
            except ChatError:  # the command itself will report it
                return
            yield from (Completion(each, -len(rest)) for each in choices if each.startswith(rest))


class Editor:
    def __init__(self) -> None:
        keys = KeyBindings()
        keys.add("enter")(self._enter)
        keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
        keys.add("c-c")(self._interrupt)
        self._footer = ""
        self._session: PromptSession[str] = PromptSession(
            [("class:prompt", "> ")],
            multiline=True,
            prompt_continuation="  ",
            key_bindings=keys,
            completer=_Commands(),
            complete_while_typing=False,
            reserve_space_for_menu=6,
            bottom_toolbar=lambda: self._footer,
            enable_suspend=True,
            style=_STYLE,
            output=create_output(always_prefer_tty=True),
        )

    def _enter(self, event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if is_open_block(buffer.text):
            buffer.newline(copy_margin=False)
        elif buffer.text.strip():
            buffer.validate_and_handle()

    def _interrupt(self, event: KeyPressEvent) -> None:
        """Ctrl-C never leaves, since it may have been meant for a reply that has just ended."""
        if not event.current_buffer.text:
            self._footer = "Ctrl-D or /quit leaves."
        event.current_buffer.reset(append_to_history=True)

    async def read(self, footer: str, typed: str) -> str:
        self._footer = footer
        return unfenced(await self._session.prompt_async(default=typed, handle_sigint=False))

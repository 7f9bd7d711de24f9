"""The commands that start with a slash."""

import dataclasses
import difflib
import re
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from moe_sdk._cli.chat import store
from moe_sdk._cli.chat.conversation import Chat
from moe_sdk._cli.chat.store import ChatError, Message, Transcript
from moe_sdk._cli.common import REASONING_LEVELS, SAMPLING_FIELDS
from moe_sdk._cli.config import CHECKS

_KEYS = """\
Ctrl-C              Stop a reply
Ctrl-D              Leave
Alt-Enter           Start a new line; or put \"\"\" around several lines
//text              Send a message that starts with /"""
_SETTINGS = [*SAMPLING_FIELDS, "max_tokens"]
_ALIASES = {"exit": "quit", "bye": "quit", "continue": "resume", "clear": "new", "?": "help"}


@dataclasses.dataclass(frozen=True, slots=True)
class Command:
    action: Callable[[Chat, str], Awaitable[None]]
    about: str
    argument: str = ""
    """How `/help` shows the argument: in brackets if it is optional."""
    choices: Callable[[], Sequence[str]] = tuple


def _replay(chat: Chat, messages: Sequence[Message]) -> None:
    for message in messages:
        if message["role"] == "user":
            chat.screen.gap()
            chat.screen.show(f"> {message['content']}", "bold")
        else:
            chat.screen.show(message["content"])


async def _leave(chat: Chat) -> None:
    """Puts a blank conversation in place of the open one."""
    await chat.conversation.save_state()
    if not chat.conversation.is_saved:
        raise ChatError("this conversation stays open, since leaving would lose it")
    chat.conversation.close()
    chat.conversation = chat.blank()


async def enter(
    chat: Chat, folder: store.LockedFolder, transcript: Transcript | None, *, replay: bool = True
) -> None:
    """Gives the blank conversation a name, and what was saved under it."""
    conversation, screen = chat.conversation, chat.screen
    conversation.folder = folder
    if transcript is None:
        screen.note(f"{folder.name!r} is a new conversation, and is saved after each turn.")
        if hint := store.hint_if_model(folder.name):
            screen.note(hint)
        return
    conversation.transcript = transcript
    other = "" if transcript.model == chat.source else f", last with {transcript.model}"
    screen.note(f"Opened {folder.name!r}: {len(transcript.messages)} messages{other}.")
    await conversation.restore_state(chat.model)
    if replay:
        _replay(chat, transcript.messages[max(0, transcript.last_turn - 2) :])
    if transcript.unfinished:
        screen.note("The last reply is unfinished. /resume goes on.")


async def _open(chat: Chat, name: str) -> None:
    if (held := chat.conversation.folder) and held.name == name:
        raise ChatError(f"{name!r} is already open")
    with store.locking(name) as folder:
        if (transcript := folder.read()) is None:
            hint = store.hint_if_model(name) or "/list shows those there are"
            raise ChatError(f"there is no conversation named {name!r}; {hint}")
        await _leave(chat)
    await enter(chat, folder, transcript)


def _refuse_taken(name: str) -> None:
    if name in store.names():
        raise ChatError(f"{name!r} is taken; /open or /delete it, or choose another name")


async def _new(chat: Chat, name: str) -> None:
    if not name:
        await _leave(chat)
        chat.screen.note("This is a new conversation.")
        return
    _refuse_taken(name)
    with store.locking(name) as folder:
        await _leave(chat)
    await enter(chat, folder, folder.read())


async def _save(chat: Chat, name: str) -> None:
    conversation = chat.conversation
    held = conversation.folder
    if held is not None and name in ("", held.name):
        held.write(conversation.transcript)
    elif not name:
        raise ChatError("give it a name: /save NAME")
    else:
        _refuse_taken(name)
        with store.locking(name) as folder:
            if folder.exists():  # the file system may ignore case
                raise ChatError(f"{name!r} is taken; choose another name")
            folder.write(conversation.transcript)
        if held is not None:
            held.close()
        conversation.folder = held = folder
        conversation.has_new_state = bool(conversation.session.tokens)
    conversation.is_saved = True
    chat.screen.note(f"Saved as {held.name!r}, and again after each turn.")


async def _list(chat: Chat, _: str) -> None:
    if lines := store.listing():
        chat.screen.show("\n".join(lines))
    else:
        chat.screen.note("No conversation is saved. /save NAME keeps this one.")


async def _delete(chat: Chat, name: str) -> None:
    if (held := chat.conversation.folder) and held.name == name:
        held.delete()
        held.close()
        chat.conversation.folder, chat.conversation.is_saved = None, True
        chat.screen.note(f"Deleted {name!r}. It goes on here, and is no longer saved.")
    else:
        store.delete(name)
        chat.screen.note(f"Deleted {name!r}.")


async def _undo(chat: Chat, _: str) -> None:
    transcript = chat.conversation.transcript
    if not transcript.messages:
        raise ChatError("there is nothing to undo")
    chat.conversation.update(transcript.cut(transcript.last_turn))
    chat.screen.note("Took back your last message and its reply.")


async def _edit(chat: Chat, text: str) -> None:
    transcript = chat.conversation.transcript
    if not transcript.messages:
        raise ChatError("there is no message to edit")
    if text:
        await chat.ask(text, instead_of_last=True)
    elif sys.stdin.isatty():
        chat.next_line = f"/edit {transcript.messages[transcript.last_turn]['content']}"
    else:
        raise ChatError("type it as /edit TEXT")


def _setting(text: str) -> dict[str, Any]:
    """Ollama's `/set parameter NAME VALUE` works too."""
    found = re.fullmatch(r"(?:parameter\s+)?-*([\w-]+)(?:\s*=\s*|\s+)(\S+)", text.lower())
    if found is None:
        raise ChatError("type it as /set NAME VALUE, such as /set temperature 0.3")
    name, word = found[1].replace("-", "_"), found[2]
    if name not in _SETTINGS:
        close = difflib.get_close_matches(name, _SETTINGS, n=1)
        hint = f"did you mean {close[0]}?" if close else f"they are {', '.join(_SETTINGS)}"
        raise ChatError(f"{name} is not a setting; {hint}")
    if word == "default":
        return {name: None}
    try:
        number = int(word) if re.fullmatch(r"-?\d+", word) else float(word)
    except ValueError:
        raise ChatError(f"{name} takes a number such as 1 or 0.5, or default") from None
    try:
        return {name: CHECKS[name](name, number)}
    except TypeError as error:
        raise ChatError(str(error)) from None


async def _set(chat: Chat, text: str) -> None:
    if text:
        chat.options = dataclasses.replace(chat.options, **_setting(text))
    sampling = chat.options.sampling()._over(chat.model._loaded.assets.sampling)
    values = dataclasses.asdict(sampling) | {"max_tokens": chat.options.max_tokens}
    shown = (f"{name} {'none' if values[name] is None else values[name]}" for name in _SETTINGS)
    chat.screen.note(f"{', '.join(shown)}.")


async def _history(chat: Chat, _: str) -> None:
    transcript = chat.conversation.transcript
    if not transcript.messages:
        chat.screen.note("Nothing has been said yet.")
    _replay(chat, transcript.messages[: transcript.summarized])
    if transcript.summarized:
        chat.screen.gap()
        chat.screen.show(f"[Of the above, the model sees only this]\n{transcript.summary}", "dim")
    _replay(chat, transcript.messages[transcript.summarized :])


async def _compact(chat: Chat, _: str) -> None:
    if not await chat.compact(keep_recent=False):
        raise ChatError("there are no older turns to summarize")


async def _context(chat: Chat, _: str) -> None:
    chat.screen.show(await chat.gauge())


async def _system(chat: Chat, text: str) -> None:
    conversation = chat.conversation
    if text:
        system = None if text == "none" else text
        conversation.update(dataclasses.replace(conversation.transcript, system=system))
    system = conversation.transcript.system
    chat.screen.note("There is no system message." if system is None else f"System: {system}")


def _levels() -> list[str]:
    return [*REASONING_LEVELS, "show", "hide"]


async def _reasoning(chat: Chat, word: str) -> None:
    word = word.lower()
    if word and word not in _levels():
        raise ChatError(f"/reasoning takes one of {', '.join(_levels())}")
    if word in ("show", "hide"):
        chat.options = dataclasses.replace(chat.options, hide_reasoning=word == "hide")
    elif word in REASONING_LEVELS:
        chat.options = dataclasses.replace(chat.options, reasoning=word)
    seen = "hidden" if chat.options.hide_reasoning else "shown"
    chat.screen.note(f"Reasoning is {chat.options.reasoning}, and {seen}.")


async def _metrics(chat: Chat, _: str) -> None:
    chat.options = dataclasses.replace(chat.options, metrics=not chat.options.metrics)
    chat.screen.note(f"Metrics are {'on' if chat.options.metrics else 'off'}.")


async def _help(chat: Chat, _: str) -> None:
    rows = [f"{f'/{name} {each.argument}':<20}{each.about}" for name, each in COMMANDS.items()]
    chat.screen.show("\n".join([*rows, "", _KEYS]))


async def _quit(chat: Chat, _: str) -> None:
    raise EOFError


COMMANDS = {
    "resume": Command(lambda chat, _: chat.resume(), "Go on with a reply that was stopped"),
    "retry": Command(lambda chat, _: chat.retry(), "Answer your last message again"),
    "edit": Command(_edit, "Change your last message, and have it answered", "[TEXT]"),
    "undo": Command(_undo, "Take back your last message and its reply"),
    "new": Command(_new, "Start a new conversation", "[NAME]"),
    "save": Command(_save, "Keep this conversation under a name", "[NAME]"),
    "list": Command(_list, "List the saved conversations"),
    "open": Command(_open, "Go on with a saved conversation", "NAME", store.names),
    "delete": Command(_delete, "Delete a saved conversation", "NAME", store.names),
    "history": Command(_history, "Show the whole conversation"),
    "context": Command(_context, "Show how full the context is"),
    "compact": Command(_compact, "Summarize older turns to make room"),
    "system": Command(_system, "Show or set the system message; none removes it", "[TEXT]"),
    "reasoning": Command(_reasoning, "on, off, low, medium, high…; show, hide", "[LEVEL]", _levels),
    "set": Command(_set, "Show or change the sampling", "[NAME VALUE]", lambda: _SETTINGS),
    "metrics": Command(_metrics, "Switch the line of speed, cache hits and disk reads"),
    "help": Command(_help, "Show this"),
    "quit": Command(_quit, "Leave"),
}


async def dispatch(chat: Chat, line: str) -> None:
    """Runs a command or sends a message. EOFError means that the user wants to leave."""
    # A path such as /etc/hosts starts a message, and so does a pasted // comment.
    if not (found := re.fullmatch(r"/([\w?]*)(?:\s+(.*))?", line.strip(), re.DOTALL)):
        await chat.ask(re.sub(r"^/(?=/\w)", "", line))
        return
    word, argument = found[1].lower() or "help", found[2] or ""
    name = _ALIASES.get(word, word)
    if (command := COMMANDS.get(name)) is None:
        close = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f"did you mean /{close[0]}?" if close else "/help lists them"
        raise ChatError(f"/{word} is not a command; {hint}")
    if (argument and not command.argument) or (not argument and command.argument.isalpha()):
        raise ChatError(f"type it as /{name} {command.argument}".rstrip())
    await command.action(chat, argument)

"""The commands that start with a slash."""

import dataclasses
import difflib
import re
from collections.abc import Awaitable, Callable, Sequence

from moe_sdk._cli.chat import store
from moe_sdk._cli.chat.conversation import Turns
from moe_sdk._cli.chat.store import ChatError, Message, Transcript
from moe_sdk._cli.common import REASONING_LEVELS

_KEYS = """\
Ctrl-C              Stop a reply
Ctrl-D              Leave
Alt-Enter           Start a new line; or put \"\"\" around several lines
//text              Send a message that starts with /"""
_ALIASES = {"exit": "quit", "bye": "quit", "continue": "resume", "clear": "new", "?": "help"}


@dataclasses.dataclass(frozen=True, slots=True)
class Command:
    action: Callable[[Turns, str], Awaitable[None]]
    about: str
    argument: str = ""
    """In brackets if it may be left out."""
    choices: Callable[[], Sequence[str]] = tuple


def _replay(turns: Turns, messages: Sequence[Message]) -> None:
    for message in messages:
        if message["role"] == "user":
            turns.screen.gap()
            turns.screen.show(f"> {message['content']}", "bold")
        else:
            turns.screen.show(message["content"])


async def _leave(turns: Turns) -> None:
    """Puts a blank conversation in place of the open one."""
    await turns.conversation.save_state()
    if not turns.conversation.is_saved:
        raise ChatError("this conversation stays open, since leaving would lose it")
    turns.conversation.close()
    turns.conversation = turns.blank()


async def enter(
    turns: Turns, slot: store.Slot, transcript: Transcript | None, *, replay: bool = True
) -> None:
    """Gives the blank conversation a name, and what was saved under it."""
    conversation, screen = turns.conversation, turns.screen
    conversation.slot = slot
    if transcript is None:
        screen.note(f"{slot.name!r} is a new conversation, and is saved after each turn.")
        return
    conversation.transcript = transcript
    other = "" if transcript.model == turns.source else f", last with {transcript.model}"
    screen.note(f"Opened {slot.name!r}: {len(transcript.messages)} messages{other}.")
    await conversation.restore_state(turns.model)
    if replay:
        _replay(turns, transcript.messages[max(0, transcript.last_turn - 2) :])
    if transcript.unfinished:
        screen.note("The last reply is unfinished. /resume goes on.")


async def _open(turns: Turns, name: str) -> None:
    if (held := turns.conversation.slot) and held.name == name:
        raise ChatError(f"{name!r} is already open")
    with store.claimed(name) as slot:
        if (transcript := slot.read()) is None:
            raise ChatError(f"there is no conversation named {name!r}; /list shows those there are")
        await _leave(turns)
    await enter(turns, slot, transcript)


def _refuse_taken(name: str) -> None:
    if name in store.names():
        raise ChatError(f"{name!r} is taken; /open or /delete it, or choose another name")


async def _new(turns: Turns, name: str) -> None:
    if not name:
        await _leave(turns)
        turns.screen.note("This is a new conversation.")
        return
    _refuse_taken(name)
    with store.claimed(name) as slot:
        await _leave(turns)
    await enter(turns, slot, slot.read())


async def _save(turns: Turns, name: str) -> None:
    conversation = turns.conversation
    held = conversation.slot
    if held is not None and name in ("", held.name):
        held.write(conversation.transcript)
    elif not name:
        raise ChatError("give it a name: /save NAME")
    else:
        _refuse_taken(name)
        with store.claimed(name) as slot:
            if slot.exists():  # in another spelling
                raise ChatError(f"{name!r} is taken; choose another name")
            slot.write(conversation.transcript)
        if held is not None:
            held.release()
        conversation.slot = held = slot
        conversation.has_new_state = bool(conversation.session.tokens)
    conversation.is_saved = True
    turns.screen.note(f"Saved as {held.name!r}, and again after each turn.")


async def _list(turns: Turns, _: str) -> None:
    if lines := store.listing():
        turns.screen.show("\n".join(lines))
    else:
        turns.screen.note("No conversation is saved. /save NAME keeps this one.")


async def _delete(turns: Turns, name: str) -> None:
    if (held := turns.conversation.slot) and held.name == name:
        held.delete()
        held.release()
        turns.conversation.slot, turns.conversation.is_saved = None, True
        turns.screen.note(f"Deleted {name!r}. It goes on here, and is no longer saved.")
    else:
        store.delete(name)
        turns.screen.note(f"Deleted {name!r}.")


async def _undo(turns: Turns, _: str) -> None:
    transcript = turns.conversation.transcript
    if not transcript.messages:
        raise ChatError("there is nothing to undo")
    turns.conversation.update(transcript.cut(transcript.last_turn))
    turns.screen.note("Took back your last message and its reply.")


async def _history(turns: Turns, _: str) -> None:
    transcript = turns.conversation.transcript
    if not transcript.messages:
        turns.screen.note("Nothing has been said yet.")
    _replay(turns, transcript.messages[: transcript.summarized])
    if transcript.summarized:
        turns.screen.gap()
        turns.screen.show(f"[Of the above, the model sees only this]\n{transcript.summary}", "dim")
    _replay(turns, transcript.messages[transcript.summarized :])


async def _compact(turns: Turns, _: str) -> None:
    if not await turns.compact(keep_recent=False):
        raise ChatError("there are no older turns to summarize")


async def _context(turns: Turns, _: str) -> None:
    turns.screen.show(await turns.gauge())


async def _system(turns: Turns, text: str) -> None:
    conversation = turns.conversation
    if text:
        system = None if text == "none" else text
        conversation.update(dataclasses.replace(conversation.transcript, system=system))
    system = conversation.transcript.system
    turns.screen.note("There is no system message." if system is None else f"System: {system}")


def _levels() -> list[str]:
    return [*REASONING_LEVELS, "show", "hide"]


async def _reasoning(turns: Turns, word: str) -> None:
    word = word.lower()
    if word and word not in _levels():
        raise ChatError(f"/reasoning takes one of {', '.join(_levels())}")
    if word in ("show", "hide"):
        turns.options = dataclasses.replace(turns.options, hide_reasoning=word == "hide")
    elif word in REASONING_LEVELS:
        turns.options = dataclasses.replace(turns.options, reasoning=word)
    seen = "hidden" if turns.options.hide_reasoning else "shown"
    turns.screen.note(f"Reasoning is {turns.options.reasoning}, and {seen}.")


async def _metrics(turns: Turns, _: str) -> None:
    turns.options = dataclasses.replace(turns.options, metrics=not turns.options.metrics)
    turns.screen.note(f"Metrics are {'on' if turns.options.metrics else 'off'}.")


async def _help(turns: Turns, _: str) -> None:
    rows = [f"{f'/{name} {each.argument}':<20}{each.about}" for name, each in COMMANDS.items()]
    turns.screen.show("\n".join([*rows, "", _KEYS]))


async def _quit(turns: Turns, _: str) -> None:
    raise EOFError


COMMANDS = {
    "resume": Command(lambda turns, _: turns.resume(), "Go on with a reply that was stopped"),
    "retry": Command(lambda turns, _: turns.retry(), "Answer your last message again"),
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
    "metrics": Command(_metrics, "Switch the line of speed, cache hits and disk reads"),
    "help": Command(_help, "Show this"),
    "quit": Command(_quit, "Leave"),
}


async def obey(turns: Turns, line: str) -> None:
    """Runs a command or sends a message. EOFError means that the user wants to leave."""
    # A path such as /etc/hosts starts a message, and so does a pasted // comment.
    if not (found := re.fullmatch(r"/([\w?]*)(?:\s+(.*))?", line.strip(), re.DOTALL)):
        await turns.ask(re.sub(r"^/(?=/\w)", "", line))
        return
    word, argument = found[1].lower() or "help", found[2] or ""
    name = _ALIASES.get(word, word)
    if (command := COMMANDS.get(name)) is None:
        close = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f"did you mean /{close[0]}?" if close else "/help lists them"
        raise ChatError(f"/{word} is not a command; {hint}")
    if (argument and not command.argument) or (not argument and command.argument.isalpha()):
        raise ChatError(f"type it as /{name} {command.argument}".rstrip())
    await command.action(turns, argument)

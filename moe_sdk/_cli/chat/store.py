"""Transcripts, and named conversations on disk: a folder for each, held by one chat at a time."""

import dataclasses
import logging
import os
import re
import shlex
import shutil
import unicodedata
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, Self, TypeAlias

import filelock
import orjson

from moe_sdk._checkpoints import writing
from moe_sdk._cli.config import user_folder

Message: TypeAlias = dict[str, Any]

FORMAT = "moe-sdk-conversation"
VERSION = 1

_RECAP = "(A summary of our conversation so far: {summary})\n\n{message}"
_TRANSCRIPT = "transcript.json"
_NAME = re.compile(r"\w([\w .-]*[\w-])?")
_LONGEST_NAME_BYTES = 200

_logger = logging.getLogger(__name__)


class ChatError(ValueError):
    """Something that the user can put right, and after which the chat goes on."""


def _is_message(message: object, index: int) -> bool:
    return (
        isinstance(message, dict)
        and message.get("role") == ("user", "assistant")[index % 2]
        and isinstance(message.get("content"), str)
        and isinstance(message.get("reasoning_content", ""), str)
    )


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Transcript:
    """A conversation as text, which is the truth: a session and its state are caches of it."""

    model: str = ""
    """The model that last replied."""
    system: str | None = None
    messages: tuple[Message, ...] = ()
    """All that was said. The user's are at the even indices, and the replies at the odd."""
    summary: str = ""
    summarized: int = 0
    """How many of the first messages the summary stands for."""
    unfinished: bool = False
    """The last message has no reply yet, or is a reply that was cut short."""

    @property
    def last_turn(self) -> int:
        """The index of the user's last message."""
        return max(0, len(self.messages) - 1) // 2 * 2

    def context(self) -> list[Message]:
        """What the model sees. The summary opens the user's first message: a system message
        would displace the template's own, and a made-up reply would be imitated."""
        head = [] if self.system is None else [{"role": "system", "content": self.system}]
        recent = list(self.messages[self.summarized :])
        if self.summary and recent:
            text = _RECAP.format(summary=self.summary, message=recent[0]["content"])
            recent[0] = {"role": "user", "content": text}
        return [*head, *recent]

    def cut(self, length: int) -> Self:
        """Keeps the first messages, and drops a summary that covers later ones."""
        kept = dataclasses.replace(self, messages=self.messages[:length], unfinished=length % 2 > 0)
        if length < self.summarized:
            return dataclasses.replace(kept, summary="", summarized=0)
        return kept

    def asking(self, text: str) -> Self:
        """Adds the user's message, in place of a last message that got no reply."""
        kept = self.cut(len(self.messages) // 2 * 2)
        messages = (*kept.messages, {"role": "user", "content": text})
        return dataclasses.replace(kept, messages=messages, unfinished=True)

    def answered(self, text: str, reasoning: str, *, unfinished: bool) -> Self:
        """Sets the whole reply to the user's last message."""
        reply = {"role": "assistant", "content": text}
        reply |= {"reasoning_content": reasoning} if reasoning else {}
        messages = (*self.messages[: self.last_turn + 1], reply)
        return dataclasses.replace(self, messages=messages, unfinished=unfinished)

    def encode(self) -> bytes:
        record = {"format": FORMAT, "version": VERSION} | dataclasses.asdict(self)
        return orjson.dumps(record, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)

    @classmethod
    def decode(cls, content: bytes) -> Self:
        """Raises ValueError, with words that can follow the file's name."""
        try:
            record = orjson.loads(content.decode("utf-8-sig"))
        except ValueError as error:
            raise ValueError(f"is damaged: {error}") from None
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            raise ValueError("is not a saved conversation")
        if record.get("version") != VERSION:
            raise ValueError("is damaged, or was saved by a later moe-sdk; upgrade")
        match record:
            case {
                "model": str(model),
                "system": str() | None as system,
                "messages": list(messages),
                "summary": str(summary),
                "summarized": int(summarized),
                "unfinished": bool(unfinished),
            } if summarized in range(0, len(messages) + 1, 2):
                pass
            case _:
                raise ValueError("is damaged: a key is missing or has a wrong value")
        for index, message in enumerate(messages):
            if not _is_message(message, index):
                raise ValueError(f"is damaged at message {index + 1}")
        return cls(
            model=model,
            system=system,
            messages=tuple(messages),
            summary=summary,
            summarized=summarized,
            unfinished=len(messages) % 2 > 0 or (unfinished and summarized < len(messages)),
        )


def _root() -> Path:
    return user_folder("XDG_DATA_HOME", "~/.local/share") / "conversations"


@contextmanager
def _explained(path: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ChatError(f"{path}: cannot be {verb}: {error.strerror or error}") from None


def hint_if_model(name: str) -> str:
    """For a conversation's name that looks like a model's; otherwise empty."""
    if re.search(r"\w[/\\:]+\w|\.gguf\Z", name) or os.path.lexists(f"{name}/config.json"):
        return f"to chat with a model of that name, run: moe-sdk chat --model {shlex.quote(name)}"
    return ""


def _checked(name: str) -> str:
    normal = unicodedata.normalize("NFC", name)
    if not _NAME.fullmatch(normal) or len(normal.encode()) > _LONGEST_NAME_BYTES:
        rule = "use a few words of letters and digits, with spaces, '.', '-' or '_' between them"
        hint = hint_if_model(name)
        raise ChatError(
            f"{name[:60]!r} cannot name a conversation; {rule}" + f". Or, {hint}" * bool(hint)
        )
    return normal


def _read(name: str) -> Transcript:
    path = _root() / name / _TRANSCRIPT
    with _explained(path, "read"):
        content = path.read_bytes()
    try:
        return Transcript.decode(content)
    except ValueError as error:
        raise ChatError(f"{path}: {error}") from None


def _saved() -> list[tuple[float, str]]:
    """The time and name of each conversation, the latest first."""
    with _explained(_root(), "read"):
        paths = _root().glob(f"*/{_TRANSCRIPT}")
        return sorted(((path.stat().st_mtime, path.parent.name) for path in paths), reverse=True)


def names() -> list[str]:
    return [name for _, name in _saved()]


def listing() -> list[str]:
    """A line for each saved conversation."""
    saved, lines = _saved(), []
    width = max((len(name) for _, name in saved), default=0)
    for seconds, name in saved:
        try:
            messages = _read(name).messages
        except ChatError as error:
            _logger.warning("%s", error)
            about = "cannot be read"
        else:
            opening = " ".join(messages[0]["content"][:200].split()) if messages else ""
            opening = opening if len(opening) <= 36 else f"{opening[:35]}…"
            about = f"{len(messages):>3} messages  {opening}"
        lines.append(f"{name:<{width}}  {datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}  {about}")
    return lines


class LockedFolder:
    """A conversation's folder, which no other chat can open until `close` or this process ends."""

    def __init__(self, name: str) -> None:
        self.name = _checked(name)
        self._path = _root() / self.name
        self.state_path = self._path / "state.safetensors"
        with _explained(_root(), "written"):
            _root().mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = filelock.FileLock(_root() / f".{self.name}.lock")
            try:
                self._lock.acquire(blocking=False)
            except filelock.Timeout:
                raise ChatError(f"{name!r} is open in another chat; leave that first") from None
            writing.remove_leftovers(self.state_path)

    def close(self) -> None:
        self._lock.release()

    def exists(self) -> bool:
        with _explained(self._path, "read"):
            return (self._path / _TRANSCRIPT).exists()

    def read(self) -> Transcript | None:
        return _read(self.name) if self.exists() else None

    def write(self, transcript: Transcript) -> None:
        path, content = self._path / _TRANSCRIPT, transcript.encode()
        with _explained(path, "written"), writing.replacing(path, len(content)) as file:
            file.write(content)

    def delete(self) -> None:
        if not self.exists():
            raise ChatError(f"there is no conversation named {self.name!r}")
        with _explained(self._path, "deleted"):
            shutil.rmtree(self._path)


@contextmanager
def locking(name: str) -> Iterator[LockedFolder]:
    """Releases the folder only if the body fails."""
    folder = LockedFolder(name)
    try:
        yield folder
    except BaseException:
        folder.close()
        raise


def delete(name: str) -> None:
    with closing(LockedFolder(name)) as folder:
        folder.delete()

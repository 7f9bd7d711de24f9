"""Reads the text that a user gives in a file, on stdin or as an argument.

It is UTF-8, with or without a BOM. Its line ends become newlines, so a prompt has the same tokens
whichever system saved it. Whatever is wrong raises a ValueError that names the source.
"""

import functools
import io
import logging
import os
import sys
import threading

import anyio
import anyio.lowlevel

from moe_sdk._base.concurrency import in_daemon_thread
from moe_sdk._base.validate import expanded

_FENCE = '"""'
_SECONDS_BEFORE_HINT = 3
_HINT = f"waiting for the end of stdin; if nothing is to be piped in, add <{os.devnull}"

_log = logging.getLogger(__name__)


def decoded(name: str, content: bytes) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise ValueError(f"{name}: is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:  # as UTF-16 without a BOM has
        raise ValueError(f"{name}: has a NUL byte, so it is not UTF-8 text; save it as UTF-8")
    return text


def file_text(name: str) -> str:
    try:
        return decoded(name, expanded(name).read_bytes())
    except OSError as error:
        raise ValueError(f"{name}: cannot be read: {error.strerror}") from None


def argument_text(name: str, value: str) -> str:
    """An argument is often a file's content, as in `--system "$(cat system.txt)"`."""
    return decoded(name, value.encode(errors="surrogateescape"))


def stdin_text() -> str:
    """An empty stdin is refused: it usually means that an earlier command of a pipe failed."""
    text = "" if sys.stdin is None else decoded("stdin", sys.stdin.buffer.read())
    if not text:
        raise ValueError("stdin: is empty, so there is no prompt")
    return text


def is_piped() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def piped_text() -> str:
    """Empty if nothing is piped in. A pipe that another program leaves open would never end."""
    if not is_piped():
        return ""
    hint = threading.Timer(_SECONDS_BEFORE_HINT, _log.warning, [_HINT])
    hint.daemon = True
    hint.start()
    try:
        return decoded("stdin", sys.stdin.buffer.read())
    except OSError:  # as under nohup, which leaves no readable stdin
        return ""
    finally:
        hint.cancel()


def is_open_block(text: str) -> bool:
    text = text.strip()
    return text.startswith(_FENCE) and _FENCE not in text[len(_FENCE) :]


def unfenced(text: str) -> str:
    if not text.lstrip().startswith(_FENCE):
        return text
    return text.strip().replace(_FENCE, "", 2).strip("\n")


class PipeReader:
    """Reads a chat's messages from a pipe or a file, one a line."""

    def __init__(self) -> None:
        self._read = functools.partial(os.read, sys.stdin.fileno(), 1 << 16)
        self._buffer = bytearray()

    async def _line(self) -> bytes:
        """Empty at the end. A cancel may lose what is being read, so it must end the chat."""
        await anyio.lowlevel.checkpoint()
        while b"\n" not in self._buffer:
            if not (piece := await in_daemon_thread(self._read)):  # Windows cannot poll a pipe
                break
            self._buffer += piece
        line, newline, self._buffer = self._buffer.partition(b"\n")
        return bytes(line + newline)

    async def read(self) -> str:
        """Raises EOFError after the last message."""
        if not (content := await self._line()):
            raise EOFError
        while is_open_block(content.decode("utf-8-sig", "replace")):
            if not (line := await self._line()):
                break
            content += line
        return unfenced(decoded("a line of stdin", content).removesuffix("\n"))

"""Messages from a pipe or a file, one a line."""

import os
import stat
import sys
from typing import Protocol

import anyio
import anyio.lowlevel

from moe_sdk._cli.text_input import decoded

_FENCE = '"""'


class Reader(Protocol):
    is_interactive: bool

    async def read(self, footer: str) -> str:
        """The next message or command. Raises EOFError after the last."""


def is_open_block(text: str) -> bool:
    text = text.strip()
    return text.startswith(_FENCE) and _FENCE not in text[len(_FENCE) :]


def unfenced(text: str) -> str:
    if not text.lstrip().startswith(_FENCE):
        return text
    return text.strip().replace(_FENCE, "", 2).strip("\n")


class PipeReader:
    is_interactive = False

    def __init__(self) -> None:
        self._descriptor = sys.stdin.fileno()
        mode = os.fstat(self._descriptor).st_mode
        self._may_wait = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
        self._buffer = bytearray()

    async def _line(self) -> bytes:
        """Empty at the end. No thread reads it, since none could be stopped by Ctrl-C."""
        await anyio.lowlevel.checkpoint()
        while b"\n" not in self._buffer:
            if self._may_wait:
                await anyio.wait_readable(self._descriptor)
            if not (piece := os.read(self._descriptor, 1 << 16)):
                break
            self._buffer += piece
        line, newline, self._buffer = self._buffer.partition(b"\n")
        return bytes(line + newline)

    async def read(self, footer: str) -> str:
        if not (content := await self._line()):
            raise EOFError
        while is_open_block(content.decode("utf-8-sig", "replace")):
            if not (line := await self._line()):
                break
            content += line
        return unfenced(decoded("a line of stdin", content).removesuffix("\n"))

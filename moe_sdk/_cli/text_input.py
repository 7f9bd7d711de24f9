"""Reads the text that a user gives in a file, on stdin or as an argument.

It is UTF-8, with or without a BOM. Its line ends become newlines, so a prompt has the same tokens
whichever system saved it. Whatever is wrong raises a ValueError that names the source.
"""

import io
import sys

from moe_sdk._base.validate import expanded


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
    """It is often a file's content, as in `--system "$(cat system.txt)"`."""
    return decoded(name, value.encode(errors="surrogateescape"))


def stdin_text() -> str:
    """An empty one usually means that the command before it in a pipe has failed."""
    text = "" if sys.stdin is None else decoded("stdin", sys.stdin.buffer.read())
    if not text:
        raise ValueError("stdin: is empty, so there is no prompt")
    return text

"""Reads the text that a user gives in a file or on stdin.

It is UTF-8, with or without a BOM. Its line ends become newlines, so a prompt has the same tokens
whichever system saved it. Whatever is wrong raises a ValueError that names the source.
"""

import io
import sys

from moe_sdk._checkpoints.files import expanded


def decoded(name: str, content: bytes) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:  # UTF-16 without a BOM passes for UTF-8 with NULs
        raise ValueError(f"{name}: is not UTF-8 text; save it as UTF-8")
    return text


def file_bytes(name: str) -> bytes:
    try:
        return expanded(name).read_bytes()
    except OSError as error:
        raise ValueError(f"{name}: cannot be read: {error.strerror}") from None


def file_text(name: str) -> str:
    return decoded(name, file_bytes(name))


def stdin_text() -> str:
    if sys.stdin is None:
        raise ValueError("stdin: is closed, so there is no prompt to read")
    return decoded("stdin", sys.stdin.buffer.read())

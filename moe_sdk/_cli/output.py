"""Writes a reply as plain text: the answer on stdout, and reasoning dimmed on stderr."""

import sys

from moe_sdk._cli.bars import errors

# A terminal obeys these: they could move the cursor, retitle the window or set the clipboard.
_CONTROLS = (
    {code: 0x2400 + code for code in range(0x20) if chr(code) not in "\n\t"}
    | dict.fromkeys(range(0x7F, 0xA0), 0xFFFD)
    | {ord("\r"): None}
)


def harmless(text: str) -> str:
    """With a picture in place of each control character."""
    return text.translate(_CONTROLS)


def tolerate_any_text() -> None:
    """A reply may not fit the terminal's encoding. A pipe or a file gets UTF-8, and loses none."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")


class PlainOutput:
    def __init__(self, *, exact: bool) -> None:
        """With `exact`, the answer keeps its control characters."""
        self._exact = exact
        self._reasoning_is_open = False

    def write(self, reasoning: str, text: str) -> None:
        if reasoning:
            errors.out(harmless(reasoning), style="dim", end="")
            self._reasoning_is_open = not reasoning.endswith("\n")
        if text:
            self.end_reasoning()
            sys.stdout.write(text if self._exact else harmless(text))
            sys.stdout.flush()

    def end_reasoning(self) -> None:
        if self._reasoning_is_open:
            errors.out()
            self._reasoning_is_open = False

    def end(self) -> None:
        self.write("", "\n")

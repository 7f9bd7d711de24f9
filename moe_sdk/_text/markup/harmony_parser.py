"""Reads a reply in Harmony: messages, each with a header that names its channel or recipient.

Models double headers, put junk in them and leave them out. So a header is all that comes between
two bodies, and is only searched for what it may name.
"""

import enum
import re
from dataclasses import dataclass

from moe_sdk._base.json_values import object_from_json
from moe_sdk._text.markup.protocol import Call, Parsed, Wanted

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"

# Stands for a token in a header. No decoded text has it.
_BREAK = "\ud800"
_RECIPIENT = re.compile(r"\bto=\s*(?:functions\.)?([\w.:/-]+)")
_CHANNEL = re.compile(r"analysis|commentary|final")
_HEADER_WORDS = re.compile(
    rf"(?:[\s{_BREAK}]*(?:(?<={_BREAK})(?:assistant|analysis|commentary|final|json)"
    rf"|to=\s*[\w.:/-]+(?: json)?))*[\s{_BREAK}]*"
)
# Past this, the text is a body whose header was never closed.
_LONGEST_HEADER = 256


class _Kind(enum.Enum):
    HEADER = enum.auto()
    REASONING = enum.auto()
    ANSWER = enum.auto()
    CALL = enum.auto()


@dataclass(slots=True)
class HarmonyParser:
    _kind: _Kind = _Kind.HEADER
    _buffer: str = ""
    _recipient: str = ""
    _said: frozenset[_Kind] = frozenset()
    _is_new_message: bool = False

    @property
    def is_reasoning(self) -> bool:
        return self._kind is _Kind.REASONING

    def _begin_body(self, header: str) -> None:
        recipients, channels = _RECIPIENT.findall(header), _CHANNEL.findall(header)
        if recipients:
            self._kind, self._recipient = _Kind.CALL, recipients[-1]
        else:
            self._kind = _Kind.REASONING if channels[-1:] == ["analysis"] else _Kind.ANSWER
        self._buffer, self._is_new_message = "", True

    def _recover_body(self, wanted: Wanted, out: Parsed) -> None:
        text = self._buffer
        words = _HEADER_WORDS.match(text, endpos=_LONGEST_HEADER)
        length = words.end() if words else 0
        self._begin_body(text[:length])
        self.feed(text[length:].replace(_BREAK, ""), wanted, out)

    def feed(self, text: str, wanted: Wanted, out: Parsed) -> None:
        if self._kind in (_Kind.HEADER, _Kind.CALL):
            self._buffer += text
            if self._kind is _Kind.HEADER and len(self._buffer) > _LONGEST_HEADER:
                self._recover_body(wanted, out)
        elif text:
            gap = "\n\n" if self._is_new_message and self._kind in self._said else ""
            if self._is_new_message:
                self._said, self._is_new_message = self._said | {self._kind}, False
            if self.is_reasoning:
                out.reasoning += gap + text
            else:
                out.text += gap + text

    def mark(self, spelling: str, wanted: Wanted, out: Parsed) -> None:
        if spelling in (END, CALL, RETURN):
            self.finish(wanted, out)
        elif self._kind is _Kind.HEADER and spelling == MESSAGE:
            self._begin_body(self._buffer)
        elif self._kind is _Kind.HEADER:
            self.feed(_BREAK, wanted, out)
        elif spelling in (START, CHANNEL):
            if self._kind is _Kind.CALL and not self._buffer.strip():
                self._kind, self._buffer = _Kind.HEADER, f"to={self._recipient}"  # it is doubled
            else:
                self.finish(wanted, out)
            self._buffer += _BREAK

    def finish(self, wanted: Wanted, out: Parsed) -> None:
        """Ends the message."""
        if self._kind is _Kind.HEADER:
            self._recover_body(wanted, out)
        if self._kind is _Kind.CALL:
            raw = self._buffer.strip()
            out.calls.append(Call(self._recipient, object_from_json(raw), raw))
        self._kind, self._buffer = _Kind.HEADER, ""

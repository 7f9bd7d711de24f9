"""The markup of Harmony, in which reasoning, calls and the answer are messages of their own.

Each message has a header that names its channel or recipient. Models double headers, put junk in
them and leave them out. So the parser takes all that comes between two bodies as the header, and
only searches it for a channel and a recipient.
"""

import enum
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moe_sdk._base.json_values import Json, object_from_json, to_json
from moe_sdk._text.markup.calls import checked_call
from moe_sdk._text.markup.json_grammar import SPACE, Dialect, JsonGrammar, answer_rule
from moe_sdk._text.markup.lark import Lark, either
from moe_sdk._text.markup.protocol import Opening, Parsed, Wanted
from moe_sdk._text.messages import Message, one_call_a_message, with_one_system_message
from moe_sdk._text.partial_json import closed_json, settled
from moe_sdk._text.schemas import mapped
from moe_sdk._text.tokenizer import Tokenizer

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"

# Stands for a token in a header. No decoded text has it.
_BREAK = "\ud800"
_RECIPIENT = re.compile(r"\bto=\s*(?!(?:assistant|user)(?![\w.:/-]))(?:functions\.)?([\w.:/-]+)")
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"', re.DOTALL)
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
    is_in_label = False
    _kind: _Kind = _Kind.HEADER
    _buffer: str = ""
    _recipient: str = ""
    _seen_kinds: frozenset[_Kind] = frozenset()
    _is_new_message: bool = False

    @property
    def is_reasoning(self) -> bool:
        return self._kind is _Kind.REASONING

    @property
    def is_in_call(self) -> bool:
        return self._kind is _Kind.CALL

    def keeps_controls(self, wanted: Wanted) -> bool:
        if self._kind is _Kind.CALL:
            return _STRING.sub("", self._buffer).count('"') > 0
        return self._kind is _Kind.ANSWER and wanted.is_constrained

    def open_call(self, wanted: Wanted) -> tuple[str, str] | None:
        # Until its body begins, a second header may name another tool.
        if self._kind is not _Kind.CALL or not self._buffer.strip():
            return None
        closed = closed_json(self._buffer)
        call = checked_call(self._recipient, object_from_json(closed.whole), "", wanted.tools)
        return call.name, settled(call.arguments, in_string=closed.in_string)

    def call_so_far(self, wanted: Wanted) -> str | None:
        tool = wanted.tools.get(self._recipient) if self._kind is _Kind.CALL else None
        if tool is None or not tool.is_strict:
            return None
        return f"{CHANNEL}commentary to=functions.{tool.name}{MESSAGE}{self._buffer}"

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
            gap = "\n\n" if self._is_new_message and self._kind in self._seen_kinds else ""
            if self._is_new_message:
                self._seen_kinds, self._is_new_message = self._seen_kinds | {self._kind}, False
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
                self._kind, self._buffer = _Kind.HEADER, f"to={self._recipient}"  # doubled header
            else:
                self.finish(wanted, out)
            self._buffer += _BREAK
        elif self.keeps_controls(wanted):
            self.feed(spelling, wanted, out)

    def finish(self, wanted: Wanted, out: Parsed) -> None:
        """Ends the message."""
        if self._kind is _Kind.HEADER:
            self._recover_body(wanted, out)
        if self._kind is _Kind.CALL:
            raw = self._buffer.strip()
            out.calls.append(
                checked_call(self._recipient, object_from_json(raw), raw, wanted.tools)
            )
        self._kind, self._buffer = _Kind.HEADER, ""


NEEDED_TOKENS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
_BEFORE_REASONING = f"{CHANNEL}analysis{MESSAGE}"
_BEFORE_ANSWER = f"{CHANNEL}final{MESSAGE}"
_AFTER_REASONING = f"{END}{START}assistant"


def _with_text_default(schema: Json) -> Json:
    is_choice = any(isinstance(schema.get(key), list) for key in ("enum", "oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        return schema | {"default": to_json(schema["default"])}
    return schema


def _printable(function: Json) -> Json:
    """The template fails where a description, or the default of a choice, is not a string."""
    printable: Json = mapped(function, _with_text_default)
    return printable | {"description": function.get("description") or ""}


class HarmonyMarkup:
    takes_tools = True
    forbids_by_grammar = True
    call_token: int | None = None
    reasoning_start: int | None = None
    gap: bytes | None = None
    lead = b""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.marks: Mapping[int, str] = {
            tokenizer._markup_ids[each]: each for each in NEEDED_TOKENS
        }
        self.delimiters = frozenset(self.marks) - {
            tokenizer._markup_ids[each] for each in (CONSTRAIN, MESSAGE)
        }
        self.answer_start = tuple(tokenizer._encode_markup(_BEFORE_ANSWER))
        self.closing = tuple(tokenizer._encode_markup(_AFTER_REASONING + CHANNEL))
        self._no_reasoning = tokenizer._encode_markup(_BEFORE_REASONING + _AFTER_REASONING).tolist()
        self.reopening: int | None = self._no_reasoning[1]

    def adapt(self, messages: list[Message], tools: list[Json]) -> tuple[list[Message], list[Json]]:
        messages = list(one_call_a_message(with_one_system_message(messages), words_apart=False))
        return messages, [tool | {"function": _printable(tool["function"])} for tool in tools]

    def without_reasoning(self, prompt: str) -> str:
        return prompt + _BEFORE_REASONING + _AFTER_REASONING

    def opening(self, prompt_end: Sequence[int]) -> Opening:
        is_closed = list(prompt_end[-len(self._no_reasoning) :]) == self._no_reasoning
        return Opening.CLOSED if is_closed else Opening.FREE

    def priming(self, opening: Opening) -> list[int]:
        return self._no_reasoning if opening is Opening.CLOSED else []

    def reply_start(self, opening: Opening, reasoning: str, *, answers: bool) -> list[int]:
        text = ""
        if reasoning and opening is Opening.FREE:
            text = _BEFORE_REASONING + self.tokenizer._shielded(reasoning)
            text += _AFTER_REASONING * answers
        return self.tokenizer._encode_markup(text + _BEFORE_ANSWER * answers).tolist()

    def parser(self, opening: Opening) -> HarmonyParser:
        return HarmonyParser()

    def grammar(self, lark: Lark, wanted: Wanted) -> str:
        free, channel, message = lark.tokens_but(self.marks), *map(lark.token, (CHANNEL, MESSAGE))
        kind = lark.rule(f'(" " | " "? {lark.token(CONSTRAIN)} " "?) "json"')
        ends = []
        for tool in wanted.tools.values():
            to = f'" to=functions.{tool.name}"'
            on = f'{channel} ("commentary" | "analysis")'
            arguments = JsonGrammar(lark, tool.parameters, Dialect.CALL).arguments()
            ends.append(f"({on} {to} | {to} {on}) {kind}? {message} /{SPACE}/ {arguments}")
        if wanted.answer is None and not wanted.must_call:
            ends.append(f"{lark.literal(_BEFORE_ANSWER)} {free}")
        elif wanted.answer is not None and not wanted.must_call:
            ends.append(f'{channel} "final" {kind}? {message} {answer_rule(lark, wanted.answer)}')
        before, after = lark.literal(_BEFORE_REASONING), lark.literal(_AFTER_REASONING)
        return f"({before} {free} {after})? {either(ends)}"

"""The markup of Harmony, in which reasoning, calls and the answer are messages of their own.

Each message has a header that names its channel or recipient. Models double headers, put junk in
them and leave them out. So the parser takes all that comes between two bodies as the header, and
only searches it for a channel and a recipient.
"""

import enum
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from moe_sdk._base.json_values import Json, object_from_json, to_json
from moe_sdk._text.markup.lark import Lark, arguments, either
from moe_sdk._text.markup.protocol import Call, Opening, Parsed, Wanted
from moe_sdk._text.messages import Message, with_one_system_message
from moe_sdk._text.tokenizer import Tokenizer
from moe_sdk._text.tools import mapped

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
    _seen_kinds: frozenset[_Kind] = frozenset()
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

    def finish(self, wanted: Wanted, out: Parsed) -> None:
        """Ends the message."""
        if self._kind is _Kind.HEADER:
            self._recover_body(wanted, out)
        if self._kind is _Kind.CALL:
            raw = self._buffer.strip()
            out.calls.append(Call(self._recipient, object_from_json(raw), raw))
        self._kind, self._buffer = _Kind.HEADER, ""


NEEDED_TOKENS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
_BEFORE_REASONING = f"{CHANNEL}analysis{MESSAGE}"
_BEFORE_ANSWER = f"{CHANNEL}final{MESSAGE}"
_AFTER_REASONING = f"{END}{START}assistant"


def _one_call_a_message(messages: list[Message]) -> Iterator[Message]:
    """The template writes only a message's first call, and pairs it with the next result."""
    rest = messages[::-1]
    while rest:
        message = rest.pop()
        if "tool_calls" not in message:
            yield message
            continue
        results = []
        while rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        # Before a call, the template takes reasoning or content, not both, and treats them alike.
        words = "\n\n".join(filter(None, (message.get("reasoning_content"), message["content"])))
        for call in message["tool_calls"]:
            yield {"role": "assistant", "content": words, "tool_calls": [call]}
            words, wanted = "", (call.get("id"), None)
            if found := next(
                (each for each in results if each.get("tool_call_id") in wanted), None
            ):
                results.remove(found)
                yield found
        yield from results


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

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.marks: Mapping[int, str] = {
            tokenizer._markup_ids[each]: each for each in NEEDED_TOKENS
        }
        self.answer_start = tuple(tokenizer._encode_markup(_BEFORE_ANSWER))
        self.closing = tuple(tokenizer._encode_markup(_AFTER_REASONING + CHANNEL))
        self._no_reasoning = tokenizer._encode_markup(_BEFORE_REASONING + _AFTER_REASONING).tolist()
        self.reopening: int | None = self._no_reasoning[1]

    def adapt(self, messages: list[Message], tools: list[Json]) -> tuple[list[Message], list[Json]]:
        messages = list(_one_call_a_message(with_one_system_message(messages)))
        return messages, [tool | {"function": _printable(tool["function"])} for tool in tools]

    def without_reasoning(self, prompt: str) -> str:
        return prompt + _BEFORE_REASONING + _AFTER_REASONING

    def opening(self, prompt_end: Sequence[int]) -> Opening:
        is_closed = list(prompt_end[-len(self._no_reasoning) :]) == self._no_reasoning
        return Opening.CLOSED if is_closed else Opening.FREE

    def priming(self, opening: Opening) -> list[int]:
        return self._no_reasoning if opening is Opening.CLOSED else []

    def parser(self, opening: Opening) -> HarmonyParser:
        return HarmonyParser()

    def grammar(self, lark: Lark, wanted: Wanted) -> str:
        free = lark.tokens_but(self.marks)
        ends = [
            lark.literal(f"{CHANNEL}commentary to=functions.{tool.name} {CONSTRAIN}json{MESSAGE}")
            + f" {lark.rule(arguments(tool.parameters))}"
            for tool in wanted.tools.values()
        ]
        if not wanted.must_call:
            answer = free if wanted.answer is None else lark.rule(wanted.answer)
            ends.append(f"{lark.literal(_BEFORE_ANSWER)} {answer}")
        before, after = lark.literal(_BEFORE_REASONING), lark.literal(_AFTER_REASONING)
        return f"({before} {free} {after})? {either(ends)}"

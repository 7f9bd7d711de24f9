"""The markup of families that put reasoning and calls between tags, or have neither.

A start tag begins a call if it has a line to itself or a call's first characters follow it, unless
it is quoted as code; otherwise it is a mention, and stays text. A call within reasoning may be only
a plan, so it counts at the reply's end, unless the model called again, or thought on and answered.
"""

import enum
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from moe_sdk._base.json_values import Json
from moe_sdk._text.markup.calls import CallForm, Scan
from moe_sdk._text.markup.lark import Lark, either
from moe_sdk._text.markup.protocol import Call, Opening, Parsed, Wanted, partial_match
from moe_sdk._text.messages import Message
from moe_sdk._text.tokenizer import Tokenizer
from moe_sdk.ir import Thinking

_TICKS_OR_NEWLINE = re.compile(r"`+|\n")


@dataclass(frozen=True, slots=True)
class _Quotes:
    """Markdown's code: between fences, or between backticks on one line."""

    fenced: bool = False
    inline: bool = False

    def after(self, text: str) -> "_Quotes":
        fenced, inline = self.fenced, self.inline
        for run in _TICKS_OR_NEWLINE.findall(text):
            fenced ^= len(run) >= 3
            inline = run != "\n" and len(run) < 3 and not inline
        return _Quotes(fenced, inline)


@dataclass(frozen=True, slots=True)
class Prose:
    """One stretch of a reply's plain text, as it is released."""

    newlines_to_skip: int = 0
    space: str = ""
    """Whitespace that is held, since it is dropped if markup comes next."""
    has_words: bool = False
    last: str = "\n"
    """The last character so far."""
    _quotes: _Quotes = field(default_factory=_Quotes)
    _ticks: str = ""
    """The backticks at the end of the text so far, whose run may go on."""

    @classmethod
    def trimmed(cls) -> Self:
        return cls(newlines_to_skip=sys.maxsize)

    @property
    def is_quoted(self) -> bool:
        """Whether the text ends inside Markdown code, where a tag is only mentioned."""
        return self._quotes.after(self._ticks) != _Quotes()

    def after(self, text: str, *, holds_space: bool) -> tuple["Prose", str]:
        """The state after `text`, and the text that is released."""
        skipped = min(self.newlines_to_skip, len(text) - len(text.lstrip("\n")))
        if not (text := text[skipped:]):
            return replace(self, newlines_to_skip=self.newlines_to_skip - skipped), ""
        unread = self._ticks + text
        settled = unread.rstrip("`")
        quotes, ticks = self._quotes.after(settled), unread[len(settled) :]
        text = self.space + text
        released = text.rstrip() if holds_space else text
        has_words = self.has_words or not text.isspace()
        return Prose(0, text[len(released) :], has_words, text[-1], quotes, ticks), released


class _State(enum.Enum):
    PROSE = enum.auto()
    CALL = enum.auto()
    AFTER_CALL = enum.auto()


def _begins(text: str, heads: tuple[str, ...]) -> bool | None:
    """Whether `text` begins with one of `heads`, or None if that depends on what follows."""
    compact = "".join(text.split())
    if compact.startswith(heads):
        return True
    return None if any(head.startswith(compact) for head in heads) else False


def _first_start(text: str, starts: tuple[str, ...]) -> tuple[int, str]:
    """The index of the first start tag, and the tag. The tag is empty if it is not yet whole."""
    hits = [(at, tag) for tag in starts if (at := text.find(tag)) >= 0]
    return min(hits) if hits else (partial_match(text, starts), "")


@dataclass(slots=True)
class TagParser:
    thinking: Thinking | None
    form: CallForm | None
    is_reasoning: bool
    may_reason: bool
    prose: Prose = field(default_factory=Prose)
    _state: _State = _State.PROSE
    _buffer: str = ""
    _start_tag: str = ""
    _scan: Scan = field(default_factory=Scan)
    _planned: tuple[Call, ...] = ()
    _has_thought_on: bool = False
    _has_called: bool = False

    def _expected_form(self, wanted: Wanted) -> CallForm | None:
        """None where no call can begin. A grammar allows a call only in place of the answer."""
        ruled_out = wanted.is_constrained and (self.is_reasoning or self.prose.has_words)
        return None if ruled_out or not wanted.tools else self.form

    def _emit_text(self, text: str, wanted: Wanted, out: Parsed) -> None:
        if self._has_called and not self.prose.has_words:
            text = text.lstrip()
        if not text:
            return
        holds_space = self.is_reasoning or self._expected_form(wanted) is not None
        self.prose, released = self.prose.after(text, holds_space=holds_space)
        if self.is_reasoning:
            out.reasoning += released
            self._has_thought_on |= bool(released)
        else:
            out.text += released

    def _take(self, count: int) -> str:
        taken, self._buffer = self._buffer[:count], self._buffer[count:]
        return taken

    def _begin_call(self, start_tag: str) -> None:
        self._state, self._start_tag, self._scan = _State.CALL, start_tag, Scan()

    def _end_call(self, form: CallForm, length: int, wanted: Wanted, out: Parsed) -> None:
        body = self._take(length)
        calls = form.read(body.strip(), wanted.tools)
        if not self.is_reasoning:
            out.calls += calls
            self._has_called, self._planned = True, ()
        elif calls and all(
            call.name in wanted.tools and call.arguments is not None for call in calls
        ):
            self._planned += tuple(call for call in calls if call not in self._planned)
            self._has_thought_on = False
        else:
            self._state = _State.PROSE
            self._emit_text(self._start_tag + body, wanted, out)
            return
        self._state, self.prose = _State.AFTER_CALL, replace(self.prose, space="")

    def _read_prose(self, wanted: Wanted, out: Parsed) -> bool:
        """Each `_read_` method returns whether more of the buffer can be read."""
        if (form := self._expected_form(wanted)) is None:
            self._emit_text(self._take(len(self._buffer)), wanted, out)
            return False
        at, tag = _first_start(self._buffer, form.starts)
        if at:
            self._emit_text(self._take(at), wanted, out)
            return True
        if not tag:
            return False
        rest = self._buffer[len(tag) :]
        stands_alone = self.prose.last == "\n" and rest.startswith("\n")
        begins = not self.prose.is_quoted and (stands_alone or _begins(rest, form.heads))
        if begins:
            self._begin_call(self._take(len(tag)))
        elif begins is not None:
            self._emit_text(self._take(len(tag)), wanted, out)
        return begins is not None

    def _read_call(self, form: CallForm, wanted: Wanted, out: Parsed) -> bool:
        found = form.find_end(self._buffer, self._scan)
        if isinstance(found, Scan):
            self._scan = found
            return False
        self._end_call(form, found, wanted, out)
        return True

    def _read_after_call(self, form: CallForm) -> bool:
        rest = self._buffer.lstrip(" \t\r\n}]")  # models close more than they opened
        begins = _begins(rest, form.heads)
        if form.end and rest.startswith(form.end):
            self._state, self._buffer = _State.PROSE, rest.removeprefix(form.end)
        elif begins:
            self._begin_call("")
        elif begins is None or form.end.startswith(rest):
            return False
        else:
            self._state = _State.PROSE
        return True

    def feed(self, text: str, wanted: Wanted, out: Parsed) -> None:
        self._buffer += text
        goes_on = True
        while goes_on and self._buffer:
            if self._state is _State.PROSE or self.form is None:
                goes_on = self._read_prose(wanted, out)
            elif self._state is _State.CALL:
                goes_on = self._read_call(self.form, wanted, out)
            else:
                goes_on = self._read_after_call(self.form)

    def _flush(self, wanted: Wanted, out: Parsed) -> None:
        """Decides what is held, as if nothing followed."""
        if self._state is _State.CALL and self.form is not None:
            self._end_call(self.form, len(self._buffer), wanted, out)
        if self._state is _State.PROSE:
            self._emit_text(self._buffer, wanted, out)
        self._state, self._buffer = _State.PROSE, ""

    def _mark_thinking(
        self, thinking: Thinking, spelling: str, wanted: Wanted, out: Parsed
    ) -> None:
        if spelling == thinking.end and self.is_reasoning:
            self._flush(wanted, out)
            self.is_reasoning = False
            self.prose = Prose(len(thinking.gap)) if wanted.is_constrained else Prose.trimmed()
        elif self._state is _State.CALL or self.prose.is_quoted or self.prose.last == " ":
            self.feed(spelling, wanted, out)
        elif spelling == thinking.start and self.may_reason and not self.prose.has_words:
            self._flush(wanted, out)
            self.is_reasoning, self.may_reason, self.prose = True, False, Prose.trimmed()

    def mark(self, spelling: str, wanted: Wanted, out: Parsed) -> None:
        if self.thinking is not None and spelling in (self.thinking.start, self.thinking.end):
            self._mark_thinking(self.thinking, spelling, wanted, out)
        elif self.form is None or spelling != self.form.starts[0]:
            self.feed(spelling, wanted, out)
        elif self._expected_form(wanted):
            # As a control token, a start tag is no mention, whatever follows.
            if self._state is not _State.CALL or self._buffer.strip():
                self._flush(wanted, out)
            self._begin_call("")

    def finish(self, wanted: Wanted, out: Parsed) -> None:
        self._flush(wanted, out)
        if not (self.is_reasoning or self._has_called):
            out.text += self.prose.space
        has_answered = self.prose.has_words and not self.is_reasoning
        out.calls += () if self._has_thought_on and has_answered else self._planned
        self.prose, self._planned = replace(self.prose, space=""), ()


# A prompt has only newlines after its last tag.
_TOKENS_TO_LAST_TAG = 3


class TagMarkup:
    forbids_by_grammar = False
    answer_start: tuple[int, ...] = ()
    reopening: int | None = None

    def __init__(
        self,
        tokenizer: Tokenizer,
        thinking: Thinking | None,
        form: CallForm | None,
        *,
        writes_calls: bool,
    ) -> None:
        """With `writes_calls`, a message's calls become part of its content."""
        self.tokenizer = tokenizer
        self.takes_tools = form is not None
        self._thinking, self._form, self._writes_calls = thinking, form, writes_calls
        ids, pattern = tokenizer._markup_ids, tokenizer._markup_pattern
        self._think_tokens = [ids[thinking.start], ids[thinking.end]] if thinking else []
        self.closing = tuple(self._think_tokens[1:])
        call_tokens = (
            [ids[hit] for hit in pattern.findall(form.starts[0] + form.end)] if form else []
        )
        self.call_token = next(iter(call_tokens), None)
        # Call tokens that are not control tokens are read as the text that they spell.
        marked = [*self._think_tokens, *tokenizer._control_set.intersection(call_tokens)]
        self.marks: Mapping[int, str] = {token: tokenizer._added[token] for token in marked}

    def _with_calls_written(self, message: Message) -> Message:
        if self._form is None or "tool_calls" not in message:
            return message
        calls = self._form.write([call["function"] for call in message["tool_calls"]])
        return message | {"content": message["content"] + calls}

    def adapt(self, messages: list[Message], tools: list[Json]) -> tuple[list[Message], list[Json]]:
        if self._writes_calls:
            messages = list(map(self._with_calls_written, messages))
        return messages, tools

    def without_reasoning(self, prompt: str) -> str:
        thinking = self._thinking
        if thinking is None or not prompt.rstrip("\n").endswith(thinking.start):
            return prompt
        return prompt.rstrip("\n") + thinking.gap + thinking.end + thinking.gap

    def opening(self, prompt_end: Sequence[int]) -> Opening:
        tags = [token for token in prompt_end[-_TOKENS_TO_LAST_TAG:] if token in self._think_tokens]
        if not tags:
            return Opening.FREE
        return Opening.CLOSED if tags[-1] in self.closing else Opening.OPEN

    def priming(self, opening: Opening) -> list[int]:
        if opening is Opening.CLOSED and self._thinking is not None:
            return [*self._think_tokens, *self.tokenizer._encode_more(self._thinking.gap)]
        return self._think_tokens[:1] if opening is Opening.OPEN else []

    def parser(self, opening: Opening) -> TagParser:
        is_open = opening is Opening.OPEN
        prose = Prose.trimmed() if is_open else Prose()
        return TagParser(self._thinking, self._form, is_open, opening is Opening.FREE, prose)

    def grammar(self, lark: Lark, wanted: Wanted) -> str:
        ends = []
        if wanted.answer is not None and not wanted.must_call:
            ends.append(lark.rule(wanted.answer))
        if wanted.tools and self._form is not None:
            ends.append(self._form.grammar(lark, wanted))
        if (thinking := self._thinking) is None:
            return either(ends)
        start, end = lark.literal(thinking.start), lark.literal(thinking.end + thinking.gap)
        return f"({start} {lark.tokens_but(self.closing)} {end})? {either(ends)}"

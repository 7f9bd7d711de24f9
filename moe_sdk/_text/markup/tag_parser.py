"""Parses the replies of families that put reasoning and calls between tags, or have neither.

A call in a block of code or a block quote is text. Elsewhere, a start tag that begins a line begins
a call. A call that stands in a sentence, follows an open backtick or lacks its start tag may be
only quoted, so it is held until what follows it tells.

A call within reasoning may be only a plan, so it counts at the reply's end, unless the model called
again, or thought on and answered.
"""

import enum
import re
from dataclasses import dataclass, field, replace

from moe_sdk._text.markup.calls import CallForm, Scan, compact
from moe_sdk._text.markup.prose import BLANK_LINE, Place, Prose
from moe_sdk._text.markup.protocol import Call, Parsed, Wanted, partial_match
from moe_sdk._text.partial_json import settled
from moe_sdk.ir import Thinking

# Models close more than they opened, and put separators between calls.
_AFTER_CALL = " \t\r\n}];,"
_STRAY_CLOSERS = re.compile(r"\A[\s}\]]*[}\]]")
_LONGEST_HEAD = 512
_LINE_START = Place(False, True, "")


class _State(enum.Enum):
    PROSE = enum.auto()
    DOUBTED_CALL = enum.auto()
    CALL = enum.auto()
    AFTER_CALL = enum.auto()


def _begins(text: str, heads: tuple[str, ...]) -> bool | None:
    """Whether `text` begins with one of `heads`, or None if that depends on what follows."""
    start = compact(text[:_LONGEST_HEAD])
    if start.startswith(heads):
        return True
    may_go_on = len(text) < _LONGEST_HEAD and any(head.startswith(start) for head in heads)
    return None if may_go_on else False


def _is_meant(form: CallForm, tag: str, place: Place, after: str, *, is_last: bool) -> bool | None:
    """Whether a doubted call is one, by the text `after` it. None if more of that is needed."""
    if place.open_ticks:
        paragraph, *later = BLANK_LINE.split(after, maxsplit=1)
        is_whole = is_last or bool(later)
        if re.search(f"(?<!`){place.open_ticks}(?:[^`]{r'|$' * is_whole})", paragraph):
            return False
        if not is_whole:
            return None
    rest = after.lstrip(_AFTER_CALL)
    is_closed = bool(form.end) and rest.startswith(form.end)
    if is_closed:
        after = rest.removeprefix(form.end)
    elif rest and _begins(rest, (*form.heads, *form.starts)):
        return bool(tag) or (place.starts_line and not form.needs_end_if_untagged)
    elif not is_last and _begins(rest, (*form.heads, *form.starts, form.end or "\0")) is None:
        return None
    elif not tag:
        return place.starts_line and not (rest or form.needs_end_if_untagged)
    if place.starts_line:
        return True
    line = after.lstrip(_AFTER_CALL.replace("\n", ""))
    begins = line.startswith("\n") or _begins(line, form.starts)
    return (not line or None) if begins is None and is_last else begins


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
    _place: Place = _LINE_START
    _scan: Scan = field(default_factory=Scan)
    _planned: tuple[Call, ...] = ()
    _has_thought_on: bool = False
    _has_called: bool = False
    _label: str | None = None
    """After the start of reasoning, the text so far, while it may be the label."""

    @property
    def is_in_label(self) -> bool:
        return self._label is not None

    @property
    def is_in_call(self) -> bool:
        return self._state is _State.CALL and not self.is_reasoning

    def keeps_controls(self, wanted: Wanted) -> bool:
        is_held = wanted.is_constrained and not self.is_reasoning
        return is_held or self._is_in_value()

    def _is_in_value(self) -> bool:
        if self._state not in (_State.CALL, _State.DOUBTED_CALL):
            return False
        if self.form is None or not self.form.is_in_value(self._buffer, self._scan):
            return False
        # A doubted call may have ended since the last scan that was kept.
        return isinstance(self.form.find_end(self._buffer, self._scan), Scan)

    def open_call(self, wanted: Wanted) -> tuple[str, str] | None:
        if (form := self.form) is None or not self.is_in_call:
            return None
        closed = form.closed(body := self._buffer.lstrip())
        for call in form.read(closed.whole, wanted.tools)[:1]:
            # The string that is still open may be the name.
            if call.name in wanted.tools and re.search(re.escape(call.name) + form.name_end, body):
                return call.name, settled(call.arguments, in_string=closed.in_string)
        return None

    def call_so_far(self, wanted: Wanted) -> str | None:
        if self.form is None or (self._state is _State.PROSE and not self._buffer):
            return None
        is_open = self._state is _State.CALL or (
            self._state is _State.DOUBTED_CALL
            and isinstance(self.form.find_end(self._buffer, self._scan), Scan)
        )
        return self.form.starts[0] + self._buffer if is_open else ""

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

    def _begin_call(self, start_tag: str, state: _State = _State.CALL) -> None:
        self._state, self._start_tag, self._scan = state, start_tag, Scan()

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
        self._state, self.prose = _State.AFTER_CALL, self.prose.after_call()

    def _begins_call(self, form: CallForm, tag: str, wanted: Wanted) -> bool | None:
        """Whether the buffer, which begins with `tag` or without one, may be a call."""
        rest = self._buffer[len(tag) :]
        if tag:
            heads = form.heads or form.untagged_heads(wanted.tools)
            return (self.prose.last == "\n" and rest.startswith("\n")) or _begins(rest, heads)
        if form.untagged_start(wanted) == "{" and not self.prose.starts_line:
            return False
        return _begins(rest, form.untagged_heads(wanted.tools))

    def _read_prose(self, wanted: Wanted, out: Parsed, *, is_last: bool) -> bool:
        """Each `_read_` method returns whether more of the buffer can be read."""
        if (form := self._expected_form(wanted)) is None:
            self._emit_text(self._take(len(self._buffer)), wanted, out)
            return False
        starts = (*form.starts, *filter(None, [form.untagged_start(wanted)]))
        hits = [at for start in starts if (at := self._buffer.find(start)) >= 0]
        if at := min([*hits, partial_match(self._buffer, starts)]):
            self._emit_text(self._take(at), wanted, out)
            return True
        tag = next((each for each in form.starts if self._buffer.startswith(each)), "")
        begins = self._begins_call(form, tag, wanted) if 0 in hits else None
        if begins is None and not is_last:
            return False
        if not begins or (place := self.prose.place()).is_quoted:
            self._emit_text(self._take(len(tag) or 1), wanted, out)
            return True
        is_first = not (self.prose.has_words or form.needs_end_if_untagged)
        is_sure = place.starts_line and not place.open_ticks and (bool(tag) or is_first)
        self._place = place
        self._begin_call(self._take(len(tag)), _State.CALL if is_sure else _State.DOUBTED_CALL)
        return True

    def _read_call(self, form: CallForm, wanted: Wanted, out: Parsed, *, is_last: bool) -> bool:
        found = form.find_end(self._buffer, self._scan)
        if isinstance(found, Scan) and not is_last:
            self._scan = found
            return False
        length = len(self._buffer) if isinstance(found, Scan) else found
        is_meant: bool | None = True
        if self._state is _State.DOUBTED_CALL and isinstance(found, Scan):
            is_meant = bool(self._start_tag) and not self._place.open_ticks
        elif self._state is _State.DOUBTED_CALL:
            after = self._buffer[length:]
            is_meant = _is_meant(form, self._start_tag, self._place, after, is_last=is_last)
        if is_meant:
            self._end_call(form, length, wanted, out)
        elif is_meant is not None or is_last:
            self._state = _State.PROSE
            self._emit_text(self._start_tag or self._take(1), wanted, out)
        return is_meant is not None or is_last

    def _read_after_call(self, form: CallForm, *, is_last: bool) -> bool:
        rest = self._buffer.lstrip(_AFTER_CALL)
        begins = _begins(rest, form.heads)
        if form.end and rest.startswith(form.end):
            self._state, self._buffer = _State.PROSE, rest.removeprefix(form.end)
        elif begins:
            self._buffer = rest
            self._begin_call("")
        elif _begins(rest, form.starts):
            self._state, self._buffer = _State.PROSE, rest
        elif _begins(rest, (*form.heads, *form.starts)) is None or form.end.startswith(rest):
            if is_last:
                self._state, self._buffer = _State.PROSE, ""
            return False
        else:
            self._state, self._buffer = _State.PROSE, _STRAY_CLOSERS.sub("", self._buffer)
        return True

    def _read(self, wanted: Wanted, out: Parsed, *, is_last: bool) -> None:
        """With `is_last`, it decides all that is held, as if nothing followed."""
        goes_on = True
        while goes_on and (self._buffer or (is_last and self._state is not _State.PROSE)):
            if self._state is _State.PROSE or self.form is None:
                goes_on = self._read_prose(wanted, out, is_last=is_last)
            elif self._state is _State.AFTER_CALL:
                goes_on = self._read_after_call(self.form, is_last=is_last)
            else:
                goes_on = self._read_call(self.form, wanted, out, is_last=is_last)

    def feed(self, text: str, wanted: Wanted, out: Parsed) -> None:
        if self._label is not None and self.thinking is not None:
            text, label = self._label + text, self.thinking.label
            self._label = text if label.startswith(text) and text != label else None
            text = text.removeprefix(label) if self._label is None else ""
        self._buffer += text
        self._read(wanted, out, is_last=False)

    def _is_mention(self, wanted: Wanted) -> bool:
        """Whether a tag of reasoning that would mean nothing here is text."""
        if self._state in (_State.CALL, _State.DOUBTED_CALL) or self.keeps_controls(wanted):
            return True
        if self.prose.last == " " and self.prose.has_words:
            return True
        return (place := self.prose.place()).is_quoted or bool(place.open_ticks)

    def _mark_thinking(
        self, thinking: Thinking, spelling: str, wanted: Wanted, out: Parsed
    ) -> None:
        is_empty = self._state is _State.PROSE and not (self.prose.has_words or self._buffer)
        if spelling == thinking.end and self.is_reasoning:
            self._read(wanted, out, is_last=True)
            self.is_reasoning = False
            self.prose = Prose(len(thinking.gap)) if wanted.is_constrained else Prose.trimmed()
        elif spelling == thinking.start and self.may_reason and is_empty:
            self.is_reasoning, self.may_reason, self.prose = True, False, Prose.trimmed()
        elif self._is_mention(wanted):
            self.feed(spelling, wanted, out)
            return
        self._label = "" if thinking.label and spelling == thinking.start else None

    def mark(self, spelling: str, wanted: Wanted, out: Parsed) -> None:
        self._label = None
        is_start = self.form is not None and spelling == self.form.starts[0]
        is_data = self._is_in_value()
        if self.thinking is not None and spelling in (self.thinking.start, self.thinking.end):
            self._mark_thinking(self.thinking, spelling, wanted, out)
        elif is_start and not is_data and self._expected_form(wanted):
            # As a control token, a start tag is no mention, whatever follows.
            if self._state is not _State.CALL or self._buffer.strip():
                self._read(wanted, out, is_last=True)
            self._begin_call("")
        elif not is_start or self.keeps_controls(wanted):
            self.feed(spelling, wanted, out)

    def finish(self, wanted: Wanted, out: Parsed) -> None:
        self._read(wanted, out, is_last=True)
        if not (self.is_reasoning or self._has_called):
            out.text += self.prose.space
        has_answered = self.prose.has_words and not self.is_reasoning
        out.calls += () if self._has_thought_on and has_answered else self._planned
        self.prose, self._planned = replace(self.prose, space=""), ()

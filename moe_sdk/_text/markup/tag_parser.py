"""Reads a reply whose reasoning and calls are between tags.

A start tag begins a call if it has a line to itself or a call's first characters follow it, unless
it is quoted as code; otherwise it is a mention, and stays text. A call within reasoning may be only
a plan, so it counts at the reply's end, unless the model called again, or thought on and answered.
"""

import enum
from dataclasses import dataclass, field, replace

from moe_sdk._text.markup.prose import Prose
from moe_sdk._text.markup.protocol import Call, CallForm, Parsed, Scan, Wanted
from moe_sdk.ir import Thinking


class _Place(enum.Enum):
    PROSE = enum.auto()
    CALL = enum.auto()
    AFTER_CALL = enum.auto()


def _begins(text: str, heads: tuple[str, ...]) -> bool | None:
    """None if that depends on what comes next."""
    compact = "".join(text.split())
    if compact.startswith(heads):
        return True
    return None if any(head.startswith(compact) for head in heads) else False


def _first_start(text: str, starts: tuple[str, ...]) -> tuple[int, str]:
    """Where the first start tag is, or where one may be beginning; the tag is empty then."""
    if hits := [(at, tag) for tag in starts if (at := text.find(tag)) >= 0]:
        return min(hits)
    places = range(max(0, len(text) - max(map(len, starts))), len(text))
    partial = (at for at in places if any(tag.startswith(text[at:]) for tag in starts))
    return next(partial, len(text)), ""


@dataclass(slots=True)
class TagParser:
    thinking: Thinking | None
    form: CallForm | None
    is_reasoning: bool
    may_reason: bool
    prose: Prose = field(default_factory=Prose)
    _place: _Place = _Place.PROSE
    _buffer: str = ""
    _start_tag: str = ""
    _scan: Scan = field(default_factory=Scan)
    _planned: tuple[Call, ...] = ()
    _has_thought_on: bool = False
    _has_called: bool = False

    def _expected_form(self, wanted: Wanted) -> CallForm | None:
        """None where no call can begin. A grammar allows one only in place of the answer."""
        ruled_out = wanted.is_constrained and (self.is_reasoning or self.prose.has_words)
        return None if ruled_out or not wanted.tools else self.form

    def _say(self, text: str, wanted: Wanted, out: Parsed) -> None:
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
        self._place, self._start_tag, self._scan = _Place.CALL, start_tag, Scan()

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
            self._place = _Place.PROSE
            self._say(self._start_tag + body, wanted, out)
            return
        self._place, self.prose = _Place.AFTER_CALL, replace(self.prose, space="")

    def _read_prose(self, wanted: Wanted, out: Parsed) -> bool:
        """Like the next two, it returns whether there may be more to do."""
        if (form := self._expected_form(wanted)) is None:
            self._say(self._take(len(self._buffer)), wanted, out)
            return False
        at, tag = _first_start(self._buffer, form.starts)
        if at:
            self._say(self._take(at), wanted, out)
            return True
        if not tag:
            return False
        rest = self._buffer[len(tag) :]
        stands_alone = self.prose.last == "\n" and rest.startswith("\n")
        begins = not self.prose.is_quoted and (stands_alone or _begins(rest, form.heads))
        if begins:
            self._begin_call(self._take(len(tag)))
        elif begins is not None:
            self._say(self._take(len(tag)), wanted, out)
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
            self._place, self._buffer = _Place.PROSE, rest.removeprefix(form.end)
        elif begins:
            self._begin_call("")
        elif begins is None or form.end.startswith(rest):
            return False
        else:
            self._place = _Place.PROSE
        return True

    def feed(self, text: str, wanted: Wanted, out: Parsed) -> None:
        self._buffer += text
        goes_on = True
        while goes_on and self._buffer:
            if self._place is _Place.PROSE or self.form is None:
                goes_on = self._read_prose(wanted, out)
            elif self._place is _Place.CALL:
                goes_on = self._read_call(self.form, wanted, out)
            else:
                goes_on = self._read_after_call(self.form)

    def _settle(self, wanted: Wanted, out: Parsed) -> None:
        """Decides what is held, as if nothing followed."""
        if self._place is _Place.CALL and self.form is not None:
            self._end_call(self.form, len(self._buffer), wanted, out)
        if self._place is _Place.PROSE:
            self._say(self._buffer, wanted, out)
        self._place, self._buffer = _Place.PROSE, ""

    def _mark_thinking(
        self, thinking: Thinking, spelling: str, wanted: Wanted, out: Parsed
    ) -> None:
        if spelling == thinking.end and self.is_reasoning:
            self._settle(wanted, out)
            self.is_reasoning = False
            self.prose = Prose(len(thinking.gap)) if wanted.is_constrained else Prose.trimmed()
        elif self._place is _Place.CALL or self.prose.is_quoted or self.prose.last == " ":
            self.feed(spelling, wanted, out)
        elif spelling == thinking.start and self.may_reason and not self.prose.has_words:
            self._settle(wanted, out)
            self.is_reasoning, self.may_reason, self.prose = True, False, Prose.trimmed()

    def mark(self, spelling: str, wanted: Wanted, out: Parsed) -> None:
        if self.thinking is not None and spelling in (self.thinking.start, self.thinking.end):
            self._mark_thinking(self.thinking, spelling, wanted, out)
        elif self.form is None or spelling != self.form.starts[0]:
            self.feed(spelling, wanted, out)
        elif self._expected_form(wanted):
            # As a control token, a start tag is no mention, whatever follows.
            if self._place is not _Place.CALL or self._buffer.strip():
                self._settle(wanted, out)
            self._begin_call("")

    def finish(self, wanted: Wanted, out: Parsed) -> None:
        self._settle(wanted, out)
        if not (self.is_reasoning or self._has_called):
            out.text += self.prose.space
        has_answered = self.prose.has_words and not self.is_reasoning
        out.calls += () if self._has_thought_on and has_answered else self._planned
        self.prose, self._planned = replace(self.prose, space=""), ()

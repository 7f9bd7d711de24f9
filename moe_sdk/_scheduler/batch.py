"""The requests of one step: turns them into the step's entries, and its events into progress."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from moe_sdk._native.protocol import (
    Draw,
    Entry,
    Evaluated,
    Event,
    Left,
    StepKind,
)
from moe_sdk._scheduler.request import Request
from moe_sdk._scheduler.sequence import Sequence
from moe_sdk._scheduler.sequence_cache import SequenceCache


@dataclass(slots=True)
class _Member:
    request: Request
    sequence: Sequence
    drafts: tuple[int, ...]
    """Those that the next pass verifies."""
    accepted: list[Draw] = field(default_factory=list)


def _entry(request: Request, sequence: Sequence, count: int) -> Entry:
    first, end, outputs = request.position, request.position + count, request.outputs
    if outputs is not None:
        start = len(request.tokens) - len(outputs.rows)
        outputs = outputs.part(max(first - start, 0), max(end - start, 0))
    return Entry(
        sequence=sequence.handle,
        first_position=first,
        tokens=request.tokens[first:end],
        drafts=request.next_drafts,
        length_limit=min(request.length_limit, request.reserved_limit),
        whole_length=len(request.tokens),
        prompt_length=request.reply_position,
        marks=request.marks,
        rules=request.rules if end == len(request.tokens) else None,
        masks=request.masks,
        outputs=outputs,
    )


class Batch:
    def __init__(
        self,
        cache: SequenceCache,
        kind: StepKind,
        tokens: Mapping[Request, int],
        on_event: Callable[["Batch", Event], None],
    ) -> None:
        """Submits a step with that many tokens of each request. They must have been placed."""
        self.kind = kind
        self.priority = max(request.slot.priority for request in tokens)
        self._cache = cache
        self._members = [_Member(r, r.sequence, r.next_drafts) for r in tokens if r.sequence]
        self._indices = {member.request: index for index, member in enumerate(self._members)}
        entries = [_entry(m.request, m.sequence, tokens[m.request]) for m in self._members]
        self.step = cache.model.submit(kind, entries, functools.partial(on_event, self))
        for index, member in enumerate(self._members):
            member.sequence.leave_step = functools.partial(self._drop, index)
        cache.busy_count += len(entries)

    def __contains__(self, request: Request) -> bool:
        return request in self._indices

    def __iter__(self) -> Iterator[Request]:
        """The requests that have not left."""
        return iter(list(self._indices))

    def request_at(self, entry: int) -> Request:
        return self._members[entry].request

    def update_limit(self, request: Request) -> None:
        if request.is_placed:
            limit = min(request.length_limit, request.reserved_limit)
            self.step.set_limit(self._indices[request], limit)

    def _drop(self, entry: int) -> None:
        self.step.set_limit(entry, 0)
        self.step.finish()

    def on_accepted(self, entry: int, draw: Draw) -> None:
        self._members[entry].accepted.append(draw)

    def on_evaluated(self, event: Evaluated, now: float) -> list[Draw]:
        member = self._members[event.entry]
        request, sequence, first = member.request, member.sequence, len(member.sequence.tokens)
        draws = [] if event.draw is None else [*member.accepted, event.draw]
        for draw, token in zip(draws, member.drafts, strict=False):
            draw.drafted = draw.token == token
        if event.length == first + len(draws):
            draws[0].proposed, draws[0].seconds = member.drafts, event.seconds
        member.accepted, member.drafts, request.pass_seconds = [], (), event.seconds
        request.advance(first, event.length, draws, now)
        self._cache.record(sequence, event, request.tokens)
        return draws

    def on_left(self, event: Left) -> None:
        member = self._members[event.entry]
        if event.length < len(member.sequence.tokens):  # the checkpoint had gone
            member.request.sequence, member.request.may_reuse = None, False
        self._cache.record(member.sequence, event, member.request.tokens)

    def remove(self, request: Request) -> None:
        self._cache.on_leave_step(self._members[self._indices.pop(request)].sequence)

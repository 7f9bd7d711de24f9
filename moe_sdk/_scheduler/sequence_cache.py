"""All the sequences of one model: those that sessions hold, and those left for reuse.

Sharing is the one way in which state passes between sessions, for forks and prefixes alike. The
core counts the users of each page, so any sequence can be released without harm to another.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from moe_sdk._base.validate import TokenArray
from moe_sdk._native.binding import create, ffi, lib
from moe_sdk._native.model import NativeModel
from moe_sdk._native.ticket import Ticket
from moe_sdk._scheduler.prefixes import Match, PrefixIndex
from moe_sdk._scheduler.request import Job, Tenant
from moe_sdk._scheduler.sequence import Checkpoints, Sequence, shared_length

# So that a long-lived process levels off even where the budget is far from spent.
MOST_LEFT_SEQUENCES = 256
# Their lists of tokens are outside the budget, at about 16 bytes a token.
_MOST_LEFT_TOKENS = 1 << 21
# Fewer tokens than this are not worth a checkpoint, a sequence or a wait of their own.
FEW_TOKENS = 16


class States:
    def __init__(self, model: NativeModel, on_release: Callable[[], None]) -> None:
        self._model = model
        self._on_release = on_release
        self._index = PrefixIndex()
        # Both run from the least recently used.
        self._held: dict[Sequence, weakref.ref[Tenant]] = {}
        self._left: dict[Sequence, None] = {}
        # The collector may run anywhere, so all that it does is add to this.
        self._dropped: deque[Sequence] = deque()

    def left(self) -> list[Sequence]:
        self.collect()
        return list(self._left)

    def held(self) -> Iterator[tuple[Sequence, Tenant]]:
        for sequence, reference in list(self._held.items()):
            if tenant := reference():
                yield sequence, tenant

    def __len__(self) -> int:
        return len(self._held) + len(self._left)

    def new(self, *, shares: bool, source: Sequence | None = None, length: int = 0) -> Sequence:
        """Nobody holds it yet. `length` must be a checkpoint of the source."""
        sequence = Sequence(
            handle=create("sequence", lib.moe_sequence_create, self._model.handle),
            checkpoints=Checkpoints(self._model.footprint.checkpoint_tokens),
            changes=self._index.changes if shares else None,
        )
        if source is not None:
            self._share(sequence, source, length)
        return sequence

    def _share(self, sequence: Sequence, source: Sequence, length: int) -> None:
        def on_report(event: Any) -> None:
            # A source that was running may have lost the checkpoint meanwhile.
            if event.count <= len(sequence.tokens) and not sequence.busy:
                sequence.record(event, sequence.tokens)

        arguments = (sequence.handle, source.handle, length)
        Ticket.start(self._model.core, lib.moe_sequence_share, *arguments, on_report=on_report)
        sequence.tokens, sequence.checkpoints = source.tokens[:length], source.checkpoints
        sequence.prompt_length = source.prompt_length
        sequence.preamble_length = source.preamble_length
        sequence.cut_back(length)

    def give(self, tenant: Tenant, sequence: Sequence) -> None:
        """Also makes it the most recently used."""
        self._left.pop(sequence, None)
        self._held.pop(sequence, None)
        dropped = self._dropped
        self._held[sequence] = weakref.ref(tenant, lambda _: dropped.append(sequence))
        tenant.sequence = sequence

    def fork(self, tenant: Tenant, twin: Tenant, tokens: TokenArray) -> None:
        self.collect()
        if (source := tenant.sequence) is not None:
            length = source.checkpoints.last_within(shared_length(source.tokens, tokens))
            if length:
                self.give(twin, self.new(shares=twin.shares, source=source, length=length))

    def leave(self, tenant: Tenant) -> None:
        """Takes a session's state from it, and keeps it for others."""
        if (sequence := tenant.sequence) is not None:
            tenant.sequence = None
            self._dropped.append(sequence)
            self.collect()

    def collect(self) -> None:
        """Takes over the state of sessions that were dropped."""
        if not self._dropped:
            return
        while self._dropped:
            sequence = self._dropped.popleft()
            if self._held.pop(sequence, None) is not None:
                self._left[sequence] = None
                if sequence.changes is None or not (sequence.tokens or sequence.busy):
                    self.release(sequence)
        tokens = 0
        for count, sequence in enumerate(reversed(list(self._left))):
            tokens += len(sequence.tokens)
            if count >= MOST_LEFT_SEQUENCES or tokens > _MOST_LEFT_TOKENS:
                self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        """A step that holds it keeps its memory until that ends."""
        self._left.pop(sequence, None)
        if (reference := self._held.pop(sequence, None)) and (tenant := reference()):
            tenant.sequence = None
            if job := tenant.latest_job and tenant.latest_job():
                job.begun = False
        self._index.remove(sequence)
        ffi.release(sequence.handle)
        sequence.handle = sequence.changes = None
        self._on_release()

    def release_all(self) -> None:
        for sequence in [*self._left, *self._held]:
            self.release(sequence)

    def place(self, job: Job) -> None:
        """Gives the job the state that spares it the most. No step may hold its session's own."""
        self.collect()
        tenant = job.tenant
        own = best = Match.of(tenant.sequence, job.tokens)
        most_shared = own.shared
        if tenant.shares and job.trusts_others and own.usable < len(job.tokens) - 1:
            best, most_shared = self._index.search(job.tokens, own)
        sequence = self._choose(tenant, own, best)
        sequence.cut_back(best.usable)
        sequence.prompt_length = job.reply_position
        if not 0 < sequence.preamble_length <= best.usable:
            worth_it = FEW_TOKENS <= job.preamble_length < len(job.tokens)
            sequence.preamble_length = job.preamble_length if worth_it else 0
        if most_shared > best.usable + FEW_TOKENS:
            sequence.branch_length = min(most_shared, len(job.tokens) - 1)
        job.place(sequence, best.shared)

    def _choose(self, tenant: Tenant, own: Match, best: Match) -> Sequence:
        source = best.sequence
        # A session that turns to another conversation may yet come back to this one.
        turns_away = own.sequence is not None and (
            own.shared + FEW_TOKENS < min(own.sequence.prompt_length, len(own.sequence.tokens))
        )
        if source is not None and (
            (source is own.sequence and not turns_away)
            or (
                source in self._left
                and not source.busy
                and len(source.tokens) <= best.usable + FEW_TOKENS
            )
        ):
            sequence = source
        else:
            sequence = self.new(shares=tenant.shares, source=source, length=best.usable)
            sequence.branch_length = best.usable if best.usable >= FEW_TOKENS else 0
        if source in self._left and source is not None:
            self._left[source] = self._left.pop(source)
        if own.sequence is not None and own.sequence is not sequence:
            if turns_away:
                self.leave(tenant)
            else:
                self.release(own.sequence)
        self.give(tenant, sequence)
        return sequence

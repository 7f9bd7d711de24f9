"""All the sequences of one model: those of open sessions, and those that closed ones have left.

Sharing is the one way in which state passes between sessions, for forks and prefixes alike. The
core counts the users of each page, so any sequence can be released without harm to another.
"""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from moe_sdk._base.validate import TokenArray
from moe_sdk._native.protocol import Evaluated, Event, Growth, Left, ModelRunner, StateBytes
from moe_sdk._scheduler.request import Request, Slot
from moe_sdk._scheduler.sequence import FEW_TOKENS, Match, PrefixIndex, Sequence
from moe_sdk._types.tokens import common_prefix_length

# A long-lived process must level off even where the budget is far from spent.
MOST_CLOSED_SEQUENCES = 256
# Their lists of tokens are outside the budget, at about 16 bytes a token.
_MOST_CLOSED_TOKENS = 1 << 21


class DiskCache(Protocol):
    def store(self, cache: "SequenceCache", sequence: Sequence) -> None:
        """Begins to write the sequence's state. The sequence may be released at once."""

    def look_up(self, cache: "SequenceCache", request: Request, then: Callable[[], None]) -> None:
        """Gives a placed request a sequence with more of its tokens, if the disk has one.

        It may spend the request's reservation on that. `then` is called later in any case.
        """


class SequenceCache:
    def __init__(
        self,
        model: ModelRunner,
        *,
        step_tokens: int,
        borrowable_bytes: int,
        disk: DiskCache | None = None,
    ) -> None:
        self.model = model
        self.disk = disk
        self.step_tokens = step_tokens
        self.borrowable_bytes = borrowable_bytes
        """What the model's Expert cache would borrow of the budget if state left it free."""
        self.open: dict[Sequence, Slot] = {}
        self.closed: dict[Sequence, None] = {}
        """Like `open`, it runs from the least recently used."""
        self.requests: dict[Slot, Request] = {}
        """Each slot's request, unless that is paused."""
        self.dropped: deque[Slot] = deque()
        """Slots to close. The collector may run anywhere, so a finalizer only adds to this."""
        self.reserved = StateBytes()
        self.busy_count = 0
        self.draining_count = 0
        """Released sequences whose memory a step still holds."""
        self.needs_compaction = False
        self._index = PrefixIndex[Sequence]()

    def __len__(self) -> int:
        return len(self.open) + len(self.closed)

    # Creating and releasing.

    def create(self, *, public: bool, source: Sequence | None = None, length: int = 0) -> Sequence:
        """No slot has it yet. `length` must be a checkpoint of the source."""
        sequence = Sequence(
            handle=self.model.create_sequence(),
            is_public=public,
            checkpoint_tokens=self.model.footprint.checkpoint_tokens,
        )
        if source is None:
            return sequence

        def on_event(event: Event) -> None:
            # A source that was running may have lost the checkpoint meanwhile.
            is_idle = not sequence.is_busy
            if is_idle and isinstance(event, Evaluated) and event.length <= len(sequence.tokens):
                self.record(sequence, event, sequence.tokens)

        self.model.share(sequence.handle, source.handle, length, on_event)
        source.shared_length = max(source.shared_length, length)
        sequence.tokens, sequence.checkpoints = source.tokens[:length], source.checkpoints
        sequence.prompt_length, sequence.regular_from = source.prompt_length, source.regular_from
        sequence.preamble_length = source.preamble_length
        sequence.cut_back(length)
        self._reindex(sequence)
        return sequence

    def record(self, sequence: Sequence, report: Evaluated | Left, tokens: TokenArray) -> None:
        """Takes in the core's report that the sequence holds a prefix of `tokens`."""
        if report.length < len(sequence.tokens):
            sequence.cut_back(report.length)
        sequence.tokens += tokens[len(sequence.tokens) : report.length]
        sequence.checkpoints, sequence.paged_length = report.checkpoints, report.paged_length
        self._reindex(sequence)

    def _reindex(self, sequence: Sequence) -> None:
        if sequence.is_public and sequence.handle is not None:
            self._index.update(sequence)

    def assign(self, slot: Slot, sequence: Sequence) -> None:
        """Also makes the sequence the most recently used."""
        self.closed.pop(sequence, None)
        self.open.pop(sequence, None)
        self.open[sequence] = slot
        slot.sequence = sequence

    def fork(self, slot: Slot, tokens: TokenArray) -> Slot:
        self.collect()
        twin = Slot(priority=slot.priority, shares_prefixes=slot.shares_prefixes)
        if (source := slot.sequence) is not None:
            length = source.last_checkpoint(common_prefix_length(source.tokens, tokens))
            if length:
                self.assign(
                    twin, self.create(public=source.is_public, source=source, length=length)
                )
        return twin

    def close(self, slot: Slot) -> None:
        """Takes a slot's sequence from it, and keeps that for other sessions."""
        if (sequence := slot.sequence) is None:
            return
        del self.open[sequence]
        slot.sequence = None
        self.keep(sequence)

    def keep(self, sequence: Sequence) -> None:
        """For a sequence that no slot has."""
        self.closed[sequence] = None
        if not (sequence.is_public and (sequence.tokens or sequence.is_busy)):
            self.release(sequence)
        tokens = 0
        for count, each in enumerate(reversed(list(self.closed))):
            tokens += len(each.tokens)
            if count >= MOST_CLOSED_SEQUENCES or tokens > _MOST_CLOSED_TOKENS:
                self.evict(each)

    def collect(self) -> None:
        """Closes the slots of sessions that were dropped."""
        while self.dropped:
            slot = self.dropped.popleft()
            if (request := self.requests.pop(slot, None)) is not None:
                request.ended = True
            self.close(slot)

    def release(self, sequence: Sequence) -> None:
        self.closed.pop(sequence, None)
        if (slot := self.open.pop(sequence, None)) is not None:
            slot.sequence = None
            if (request := self.requests.get(slot)) is not None:
                self.reserve(request, StateBytes())
        if sequence.leave_step is not None:
            sequence.leave_step()
            self.draining_count += 1
        self._index.remove(sequence)
        self.model.release(sequence.handle)
        sequence.handle, self.needs_compaction = None, True

    def evict(self, sequence: Sequence) -> None:
        """Releases a sequence that may be wanted again."""
        if self.disk is not None:
            self.disk.store(self, sequence)
        self.release(sequence)

    def evict_all(self) -> None:
        for sequence in [*self.closed, *self.open]:
            self.evict(sequence)

    def on_leave_step(self, sequence: Sequence) -> None:
        sequence.leave_step = None
        self.busy_count -= 1
        if sequence.handle is None:
            self.draining_count -= 1
            self.needs_compaction = True

    # Reservations. `Memory` decides whether one can be made.

    def needs(self, request: Request) -> StateBytes:
        """The most that a placed request takes in its next step, however often that repeats."""
        if (sequence := request.sequence) is None:
            return StateBytes()
        is_last_chunk = request.pending <= self.step_tokens
        growth = Growth(
            length=request.position,
            shared_length=sequence.shared_length,
            paged_length=sequence.paged_length,
            end=request.length_limit if is_last_chunk else request.position + self.step_tokens,
            whole_length=len(request.tokens),
            draft_count=len(request.next_drafts),
            marks=request.marks,
        )
        needs = self.model.measure_growth(growth)
        return StateBytes(needs.pages, needs.other + request.margin_bytes)

    def reserve(self, request: Request, size: StateBytes) -> None:
        """Replaces the request's reservation."""
        if size != request.reserved:
            self.reserved = StateBytes(
                self.reserved.pages + size.pages - request.reserved.pages,
                self.reserved.other + size.other - request.reserved.other,
            )
            request.reserved = size

    # Prefix reuse.

    def place(self, request: Request) -> None:
        """Gives the request the sequence that spares it the most. Its own must not be busy."""
        slot, tokens = request.slot, request.reusable_tokens
        own = best = Match.of(slot.sequence, tokens)
        most_common = own.common
        if slot.shares_prefixes and request.may_reuse and own.usable < len(tokens) - 1:
            best, most_common = self._search(tokens, own)
        sequence = self._take_or_copy(slot, own, best)
        if best.usable < len(sequence.tokens):
            self.model.truncate(sequence.handle, best.usable)
            sequence.cut_back(best.usable)
            self._reindex(sequence)
        sequence.prompt_length = request.reply_position
        if not 0 < sequence.preamble_length <= best.usable:
            is_worth_it = FEW_TOKENS <= request.preamble_length < len(tokens)
            sequence.preamble_length = request.preamble_length if is_worth_it else 0
        if most_common > best.usable + FEW_TOKENS:
            sequence.branch_length = min(most_common, len(tokens) - 1)
        request.place(sequence, best.common)

    def _search(self, tokens: TokenArray, best: Match) -> tuple[Match, int]:
        """The best match, and the longest common prefix, which may lack a checkpoint."""
        most_common = best.common
        for side in self._index.neighbours(tokens):
            for sequence in side:
                match = Match.of(sequence, tokens)
                most_common = max(most_common, match.common)
                if match.usable > best.usable:
                    best = match
                if min(match.common, len(tokens) - 1) <= best.usable:
                    break
        return best, most_common

    def _take_or_copy(self, slot: Slot, own: Match, best: Match) -> Sequence:
        source = best.sequence
        # A session that turns to another conversation may yet come back to this one.
        turns_away = own.sequence is not None and (
            own.common + FEW_TOKENS < min(own.sequence.prompt_length, len(own.sequence.tokens))
        )
        if source is not None and (
            (source is own.sequence and not turns_away)
            or (
                source in self.closed
                and not source.is_busy
                and len(source.tokens) <= best.usable + FEW_TOKENS
            )
        ):
            sequence = source
            self.closed.pop(source, None)
        else:
            sequence = self.create(public=slot.shares_prefixes, source=source, length=best.usable)
            sequence.branch_length = best.usable if best.usable >= FEW_TOKENS else 0
        if source is not None and source in self.closed:
            self.closed[source] = self.closed.pop(source)
        if own.sequence is not None and own.sequence is not sequence:
            if turns_away:
                self.close(slot)
            else:
                self.release(own.sequence)
        self.assign(slot, sequence)
        return sequence

"""Continuous batching for one model.

A runnable request is admitted, queued, run in a step, and queued again until it stops:

    waiting ─► admit ─► replies, short prompts ─► the quick step
                 │  └─► long prompts ───────────► the long step
                 ├─► follows a prompt with the same start    (followers.py)
                 ├─► is blocked until there is memory        (memory.py)
                 └─► waits for the disk's longest prefix     (_prefix_cache)

A model has one step of each lane in flight at most. The long one is a chunk as large as the plan
allows, because from disk each chunk reads most of the model; it pauses between blocks for the
quick one. A quick step that leaves nobody out repeats natively up to each request's length limit,
so a busy event loop does not idle the engine.

Nothing here is a task. It runs inside its callers, the engine's events and the clock's timers, so
it cannot be cancelled halfway.
"""

from collections.abc import Callable, Iterable
from typing import Literal, TypeAlias

import anyio.lowlevel

from moe_sdk._base.concurrency import Clock
from moe_sdk._base.errors import MemoryBudgetError, MoeError
from moe_sdk._native.protocol import (
    QUICK_STEP_TOKENS,
    Done,
    Drafted,
    EngineQueue,
    Evaluated,
    Event,
    Failed,
    Left,
    StepKind,
)
from moe_sdk._scheduler.batch import Batch
from moe_sdk._scheduler.draft_wait import DraftWait
from moe_sdk._scheduler.followers import Followers
from moe_sdk._scheduler.memory import Memory
from moe_sdk._scheduler.queue import PRIORITY_WEIGHT, FairQueue
from moe_sdk._scheduler.request import Request, Slot
from moe_sdk._scheduler.sequence_cache import SequenceCache

Lane: TypeAlias = Literal["quick", "long"]

# A step takes about as long as its tokens are many, and every reply in it waits that long.
PROMPT_TOKENS_BESIDE_REPLIES = 64
# More entries, admissions or masks at once would hold the event loop for too long.
MOST_ENTRIES = 64
_MOST_ADMISSIONS = 32
_SECONDS_FOR_MASKS = 0.004


class Scheduler:
    def __init__(
        self,
        engine: EngineQueue,
        clock: Clock,
        memory: Memory,
        cache: SequenceCache,
        on_pass: Callable[[], None],
    ) -> None:
        self.cache = cache
        self.batches: dict[Lane, Batch] = {}
        self._engine = engine
        self._clock = clock
        self._memory = memory
        self._on_pass = on_pass
        self._waiting, self._replies = FairQueue(), FairQueue()
        self._short_prompts, self._long_prompts = FairQueue(), FairQueue()
        self._queue_of: dict[Request, FairQueue] = {}
        self._followers = Followers()
        self._looking_up: set[Request] = set()
        self.draft_wait = DraftWait()
        self._mask_deadline: float | None = None
        memory.caches.add(cache)

    # What the owner of a request calls.

    def set_limit(self, request: Request, length_limit: int, *, start: bool = False) -> None:
        """Lets a request run until it has more than `length_limit` tokens.

        Without `start`, it may wait for the next `run`.
        """
        now = self._clock.now()
        request.set_limit(length_limit, now)
        if length_limit:
            self.cache.requests[request.slot] = request
        elif self.cache.requests.get(request.slot) is request:
            del self.cache.requests[request.slot]
        self.draft_wait.on_limit(request, now)
        if (batch := self._batch_of(request)) is not None:
            self._update_entry(batch, request)
        else:
            self._route(request)
        if start and request in self._queue_of:
            self.run()

    def pause(self, request: Request) -> None:
        self.set_limit(request, 0)
        if self._queue_of:  # they may have been waiting for this one
            self._clock.call_soon(self.run)

    def abandon(self, request: Request) -> None:
        request.ended = True
        self.pause(request)

    async def complete(self, request: Request, length_limit: int) -> None:
        """Runs a request that nobody reads until it ends or reaches the limit."""
        try:
            self.set_limit(request, length_limit)
            await self.run_after_other_tasks()
            while request.is_runnable:
                await request.changed.wait()
        finally:
            self.abandon(request)

    async def run_after_other_tasks(self) -> None:
        """Lets requests that come in the same turn of the event loop share a step."""
        await anyio.lowlevel.checkpoint()
        self.run()

    def set_priority(self, slot: Slot, priority: int) -> None:
        slot.priority = priority
        if (request := self.cache.requests.get(slot)) is not None and self.cache.model.is_open:
            self._move(request, None)
            self._route_all(self._followers.forget(request))
            self._route(request)
            self.run()

    def close(self, error: MoeError) -> None:
        requests = list(self.cache.requests.values())
        for request in requests:
            request.fail(type(error)(*error.args))
        for request in requests:
            self.set_limit(request, 0)
        self.cache.evict_all()

    # Queueing.

    def _batch_of(self, request: Request) -> Batch | None:
        return next((batch for batch in self.batches.values() if request in batch), None)

    def _update_entry(self, batch: Batch, request: Request) -> None:
        """A plain reply goes on in its step. Any other needs a new entry, and so a new step."""
        if request.ended:
            batch.step.finish()
        elif request.is_runnable and request.length_limit > request.reserved_limit:
            is_plain = not (request.drafting or request.drafts)
            may_go_on = is_plain and batch.kind == "repeat" and request.is_placed
            if not (may_go_on and self._memory.reserve(self.cache, request)):
                batch.step.finish()
        if not request.length_limit:
            self._memory.wake()
        batch.update_limit(request)

    def _route(self, request: Request) -> None:
        """Puts a request where it belongs. One that is already there keeps its turn."""
        if self._batch_of(request) is not None:
            return
        sequence = request.slot.sequence
        if not request.is_runnable or (sequence is not None and sequence.is_busy):
            self._withdraw(request)  # in the second case, until its predecessor leaves its step
        elif request in self._looking_up:
            return
        elif request.is_decoding:
            self._admit(request)
        elif request not in self._followers and not self._memory.is_blocked(request):
            self._move(request, self._waiting)

    def _route_all(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self._route(request)

    def _move(self, request: Request, queue: FairQueue | None) -> None:
        self._memory.unblock(request)
        if self._queue_of.get(request) is queue:
            return
        if (old := self._queue_of.pop(request, None)) is not None:
            old.remove(request)
        if queue is not None:
            queue.add(request)
            self._queue_of[request] = queue

    def _withdraw(self, request: Request) -> None:
        self._move(request, None)
        self._memory.unreserve(self.cache, request)
        self._route_all(self._followers.forget(request))

    def _admit(self, request: Request) -> None:
        """Gives a request its prefix and its memory, and queues it for a step."""
        request.started &= request.slot.sequence is not None
        request.has_looked_up &= request.is_placed
        has_room = False
        try:
            if request.is_runnable and not self._memory.holds_back(request):
                # A prompt looks again before each chunk, since others may have evaluated more.
                if not request.is_decoding:
                    self.cache.collect()
                    if found := self._followers.find_leader(request):
                        self._withdraw(request)
                        self._followers.follow(request, *found)
                        return
                    self.cache.place(request)
                has_room = self._memory.reserve(self.cache, request)
        except MoeError as error:
            request.fail(error)
        if has_room:
            self._move(request, None if self._look_up(request) else self._queue_for(request))
            self._route_all(self._followers.lead(request))
        elif not request.is_runnable:
            self._withdraw(request)
        elif not self._memory.is_blocked(request):
            self._withdraw(request)
            self._memory.block(self.cache, request, self._retry)

    def _look_up(self, request: Request) -> bool:
        """Whether it is to wait for the disk. It has its memory by now, for what is found."""
        if self.cache.disk is None or not request.may_look_up:
            return False

        def then() -> None:
            self._looking_up.remove(request)
            self._route(request)
            self.run()

        request.has_looked_up = True
        self._looking_up.add(request)
        self.cache.disk.look_up(self.cache, request, then)
        return True

    def _retry(self, request: Request) -> None:
        self._admit(request)
        self._clock.call_soon(self.run)

    def _queue_for(self, request: Request) -> FairQueue:
        if request.pending == 1:
            return self._replies
        is_short = request.pending <= PROMPT_TOKENS_BESIDE_REPLIES
        return self._short_prompts if is_short else self._long_prompts

    # Filling steps.

    def run(self) -> None:
        """Admits waiting requests, and starts a step in each lane that is free and has work."""
        if not self._queue_of:
            return
        self._mask_deadline = None
        admitted = self._waiting.peek(_MOST_ADMISSIONS)
        self._waiting.charge(admitted)
        for request in admitted:
            self._admit(request)
        beside_replies = self._choose_short_prompts()
        if "long" not in self.batches:
            self._submit("long", self._fill_long(beside_replies))
        if self._replies or beside_replies:
            self._run_quick(beside_replies)
        if self._waiting:
            self._clock.call_soon(self.run)

    def _run_quick(self, prompts: list[Request]) -> None:
        now = self._clock.now()
        if (batch := self.batches.get("quick")) is not None:
            batch.step.finish()
        elif (due := self.draft_wait.until(self._replies, now)) > now:
            self._clock.call_at(due, self.run)
        else:
            tokens = self._fill_quick(prompts)
            has_all = len(tokens) >= len(self._replies) + len(self._short_prompts)
            needs_host = any(each.guide or each.drafting or each.is_steered for each in tokens)
            self._submit("repeat" if has_all and not needs_host else "once", tokens)

    def _choose_short_prompts(self) -> list[Request]:
        chosen, room = [], PROMPT_TOKENS_BESIDE_REPLIES
        for request in self._short_prompts.peek(MOST_ENTRIES // 2):
            if not request.is_placed:
                self._route(request)
            elif request.pending <= room:
                chosen.append(request)
                room -= request.pending
        return chosen

    def _fill_quick(self, prompts: list[Request]) -> dict[Request, int]:
        tokens, room = {}, QUICK_STEP_TOKENS
        for request in prompts + self._replies.peek(MOST_ENTRIES - len(prompts)):
            if self._is_ready(request) and request.pending + len(request.next_drafts) <= room:
                tokens[request] = request.pending
                room -= request.pending + len(request.next_drafts)
        return tokens

    def _fill_long(self, taken: list[Request]) -> dict[Request, int]:
        """Short prompts that do not fit beside the replies get what long ones leave."""
        tokens, room = {}, self.cache.step_tokens
        queued = self._long_prompts.peek(MOST_ENTRIES) + self._short_prompts.peek(MOST_ENTRIES)
        for request in [each for each in queued if each not in taken][:MOST_ENTRIES]:
            if room and self._is_ready(request):
                tokens[request] = min(request.pending, room)
                room -= tokens[request]
        return tokens

    def _is_ready(self, request: Request) -> bool:
        """Whether a queued request still has its state, and has the masks that it needs."""
        if request.guide is not None and request.is_placed:
            now = self._clock.now()
            self._mask_deadline = self._mask_deadline or now + _SECONDS_FOR_MASKS
            if now > self._mask_deadline:
                self._clock.call_soon(self.run)
                return False
            try:
                request.compute_masks(request.guide, self._mask_deadline - now)
            except ValueError as error:
                request.fail(error)
        has_state = request.is_placed and self._queue_of[request] is self._queue_for(request)
        if request.is_runnable and has_state:
            return True
        self._route(request)
        self._clock.call_soon(self.run)
        return False

    def _submit(self, kind: StepKind, tokens: dict[Request, int]) -> None:
        if not tokens:
            return
        try:
            batch = Batch(self.cache, kind, tokens, self._on_event)
        except (MoeError, ValueError) as error:
            for request in tokens:
                request.fail(error)
            self._route_all(tokens)
            self._clock.call_soon(self.run)
            return
        self.batches["long" if kind == "long" else "quick"] = batch
        for queue in {self._queue_of[request] for request in tokens}:
            queue.charge(tokens)
        for request in tokens:
            self._move(request, None)
        if kind == "long":
            # It takes all its memory as it begins, which must not count twice for a whole chunk.
            self._memory.sync(lambda: self._unreserve(batch))
        self._weigh_lanes()
        self._memory.protect_expert_caches()

    def _unreserve(self, batch: Batch) -> None:
        for request in batch:
            self._memory.unreserve(self.cache, request)

    def _weigh_lanes(self) -> None:
        if len(self.batches) == 2:
            long, quick = self.batches["long"], self.batches["quick"]
            lead = (long.priority > quick.priority) - (long.priority < quick.priority)
            long.step.set_weight(PRIORITY_WEIGHT**lead)

    # The engine's events.

    def _on_event(self, batch: Batch, event: Event) -> None:
        match event:
            case Drafted():
                batch.on_accepted(event.entry, event.draw)
            case Evaluated():
                now, request = self._clock.now(), batch.request_at(event.entry)
                if draws := batch.on_evaluated(event, now):
                    self.draft_wait.on_draws(request, len(draws), draws[0].seconds, now)
                self._route_all(self._followers.lead(request))
                self._on_pass()
            case Left():
                batch.on_left(event)
                self._leave(batch, batch.request_at(event.entry))
            case Failed():
                for request in batch if event.entry is None else [batch.request_at(event.entry)]:
                    if isinstance(event.error, MemoryBudgetError):
                        self._memory.on_refused(self.cache, request, event.error)
                    else:
                        request.fail(event.error)
                    self._leave(batch, request)
            case Done():
                self.batches = {lane: b for lane, b in self.batches.items() if b is not batch}
                for request in batch:
                    self._leave(batch, request)
        self._engine.after_events(self.run)

    def _leave(self, batch: Batch, request: Request) -> None:
        batch.remove(request)
        self._memory.unreserve(self.cache, request)
        self._route(request)
        if (successor := self.cache.requests.get(request.slot, request)) is not request:
            self._route(successor)

"""Reserves memory for the requests of all the models of a Runtime.

A request joins a step only once the most that it can take there has been reserved. If the budget
is short, sequences are evicted: those of closed sessions first, then those of idle ones, and then
those of requests that rank lower. If there are none, the request is blocked until those above it
are done. No request starts while one that ranks higher is blocked.

Pages may be shared, so only the core knows what an eviction frees. Each round of evictions is
therefore the least that could be enough, and the next waits until the core has freed it.
"""

import bisect
import itertools
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from moe_sdk._base.concurrency import Clock, Signal
from moe_sdk._base.errors import MemoryBudgetError
from moe_sdk._native.protocol import EngineQueue, StateBytes
from moe_sdk._scheduler.request import Rank, Request
from moe_sdk._scheduler.sequence import Sequence
from moe_sdk._scheduler.sequence_cache import SequenceCache

_log = logging.getLogger(__name__)

# Expert caches borrow what state leaves. Unused state goes once they have less than this share of
# what they would have without any.
_CACHE_SHARE_AGAINST_CLOSED = 3 / 4
_CACHE_SHARE_AGAINST_IDLE = 1 / 2
# Looking at more blocked requests than this would hold the event loop for too long.
_MOST_AT_ONCE = 32

_Victim: TypeAlias = tuple[SequenceCache, Sequence]


@dataclass(frozen=True, slots=True)
class _Blocked:
    rank: Rank
    request: Request
    cache: SequenceCache
    retry: Callable[[Request], None]


class Memory:
    def __init__(self, engine: EngineQueue, clock: Clock) -> None:
        self._engine = engine
        self._clock = clock
        # A model that nobody can reach any more frees itself.
        self.caches: weakref.WeakSet[SequenceCache] = weakref.WeakSet()
        self._blocked: list[_Blocked] = []
        self._blocked_ranks: dict[Request, Rank] = {}
        self._syncs_in_flight = 0
        self._synced = Signal()
        self._open_images = 0
        self._writes = 0

    # Reserving.

    def holds_back(self, request: Request) -> bool:
        """Whether the request must not even take a prefix, since another needs memory first."""
        return not request.started and self._is_outranked(request)

    def _is_outranked(self, request: Request) -> bool:
        first = self._blocked[0] if self._blocked else None
        return first is not None and first.request is not request and first.rank < request.rank

    def reserve(self, cache: SequenceCache, request: Request) -> bool:
        """For a placed request. If there is no room yet, it starts to make some and returns False.

        An optional request that cannot have room fails.
        """
        request.overcommitted = False
        while (shortfall := self._try_reserve(cache, request)) > 0:
            if self._is_outranked(request) or not self._is_settled():
                return False
            # One round serves the other blocked requests too, as far as their needs are known.
            others = [each for each in self._blocked[:_MOST_AT_ONCE] if each.request is not request]
            wanted = sum(o.cache.needs(o.request).total for o in others if o.request.is_placed)
            # An idle session may be the very one that an optional request drafts for.
            if self._evict(self._unused(idle_too=not request.optional), shortfall + wanted):
                return False
            if request.optional:
                request.fail(MemoryBudgetError("there is no memory to spare"))
                return False
            if request.next_drafts:
                request.drafts = ()
            elif self._evict(self._ranked_below(request), shortfall):
                return False
            elif self._open_images or sum(map(len, self._open_caches())) > 1:
                self._retry_when_one_is_idle()
                return False
            elif request.keeps_marks:
                request.keeps_marks = False
            else:
                # The plan leaves room for one session, whatever its worst case is thought to be.
                cache.reserve(request, cache.needs(request))
                request.overcommitted = True
                break
        request.reserved_limit = request.length_limit
        return True

    def _try_reserve(self, cache: SequenceCache, request: Request) -> int:
        """Returns the bytes that are missing. In that case the old reservation stays."""
        old, new = request.reserved, cache.needs(request)
        cache.reserve(request, new)
        if new.pages <= old.pages and new.other <= old.other:
            return 0
        if (shortfall := -self._unreserved_bytes()) > 0:
            cache.reserve(request, old)
        return shortfall

    def _unreserved_bytes(self) -> int:
        reserved = sum(
            cache.reserved.other + max(cache.reserved.pages - cache.model.spare_page_bytes(), 0)
            for cache in self._open_caches()
        )
        return self._engine.free_bytes() - reserved

    def unreserve(self, cache: SequenceCache, request: Request) -> None:
        cache.reserve(request, StateBytes())
        self.wake()

    def on_refused(self, cache: SequenceCache, request: Request, error: Exception) -> None:
        """The core had no memory after all: a fork, a load or a draft head took what was reserved.

        The request asks for more from now on, and fails only if it is refused on its own.
        """
        _log.debug("the core refused a request of %d tokens: %s", len(request.tokens), error)
        if request.sequence is not None:  # the core has let go of the pages that it took ahead
            request.sequence.paged_length = 0
        if request.overcommitted or request.optional:
            request.fail(error)
        else:
            request.margin_bytes = 2 * request.margin_bytes + max(cache.needs(request).total, 1)

    async def make_room(self, size_bytes: int) -> None:
        """Evicts unused state until that much is free, or none is left. It is not reserved."""
        while (shortfall := size_bytes - self._unreserved_bytes()) > 0:
            if self._is_settled() and not self._evict(self._unused(idle_too=True), shortfall):
                return
            if not self._writes:  # each ends with one
                self.sync()
            await self._synced.wait()

    # Blocked requests.

    def block(
        self, cache: SequenceCache, request: Request, retry: Callable[[Request], None]
    ) -> None:
        """Calls `retry` whenever the request is first in rank and may find room."""
        if request not in self._blocked_ranks:
            self._blocked_ranks[request] = request.rank
            blocked = _Blocked(request.rank, request, cache, retry)
            bisect.insort(self._blocked, blocked, key=lambda each: each.rank)

    def is_blocked(self, request: Request) -> bool:
        return request in self._blocked_ranks

    def unblock(self, request: Request) -> None:
        if (rank := self._blocked_ranks.pop(request, None)) is not None:
            del self._blocked[bisect.bisect_left(self._blocked, rank, key=lambda each: each.rank)]
            self.wake()

    def wake(self) -> None:
        """Call it when memory may have been freed, or a session may have gone idle."""
        if self._blocked:
            self._clock.call_soon(self._retry_blocked)

    def _retry_blocked(self) -> None:
        for blocked in self._blocked[:_MOST_AT_ONCE]:
            blocked.retry(blocked.request)
            if self.is_blocked(blocked.request):
                break

    def _retry_when_one_is_idle(self) -> None:
        """No event says that a reader has gone away."""
        now = self._clock.now()
        if times := [each.idle_at for each, _ in self._in_use() if each.idle_at > now]:
            self._clock.call_at(min(times), self._retry_blocked)

    # Evicting.

    def _open_caches(self) -> list[SequenceCache]:
        return [cache for cache in self.caches if cache.model.is_open]

    def _unused(self, *, idle_too: bool) -> Iterator[_Victim]:
        now = self._clock.now()
        for cache in self._open_caches():
            cache.collect()
            yield from ((cache, sequence) for sequence in list(cache.closed))
        for cache in self._open_caches() if idle_too else ():
            for sequence, slot in list(cache.open.items()):
                if (request := cache.requests.get(slot)) is None or not request.is_active(now):
                    yield cache, sequence

    def _in_use(self) -> Iterator[tuple[Request, _Victim]]:
        for cache in self._open_caches():
            for sequence, slot in cache.open.items():
                if (request := cache.requests.get(slot)) is not None:
                    yield request, (cache, sequence)

    def _ranked_below(self, request: Request) -> list[_Victim]:
        lowest_first = sorted(self._in_use(), key=lambda pair: pair[0].rank, reverse=True)
        return [victim for other, victim in lowest_first if other.rank > request.rank]

    def _evict(self, victims: Iterable[_Victim], size_bytes: float) -> bool:
        """Releases the first victims that could hold that much. Returns whether there were any."""
        count = 0
        for cache, sequence in victims:
            reserved_bytes = cache.reserved.total
            cache.evict(sequence)
            count += 1
            length = max(len(sequence.tokens), sequence.paged_length)
            size_bytes -= cache.model.footprint.state_bytes(length)
            size_bytes -= reserved_bytes - cache.reserved.total
            if size_bytes <= 0:
                break
        if count:
            _log.debug("evicted the state of %d sessions", count)
            self.sync()
        return count > 0

    def evict_unused(self, count: int | None = None, *, idle_too: bool = True) -> None:
        """Evicts the state of that many closed and idle sessions, or of all."""
        self._evict(itertools.islice(self._unused(idle_too=idle_too), count), float("inf"))

    def state_bytes(self) -> int:
        models = [cache.model for cache in self._open_caches()]
        return sum(model.used_state_bytes() + model.spare_page_bytes() for model in models)

    def protect_expert_caches(self) -> None:
        """While steps run, keeps unused state from crowding out the Expert caches."""
        caches = self._open_caches()
        borrowable = sum(cache.borrowable_bytes for cache in caches)
        if self._is_settled() and borrowable and any(cache.busy_count for cache in caches):
            used = sum(cache.model.used_state_bytes() for cache in caches)
            room = self._engine.free_bytes() + self.state_bytes()
            share = min(borrowable, room - used) / max(min(borrowable, room), 1)
            if share < _CACHE_SHARE_AGAINST_IDLE:
                self.evict_unused(1)
            # The latest closed sequence stays, since it may be an agent's between its turns.
            elif share < _CACHE_SHARE_AGAINST_CLOSED and sum(len(c.closed) for c in caches) > 1:
                self.evict_unused(1, idle_too=False)

    # Waiting for the core.

    def _is_settled(self) -> bool:
        """Whether the core's figures are up to date. If not, it sees that they will be."""
        caches = self._open_caches()
        if not self._syncs_in_flight and any(cache.needs_compaction for cache in caches):
            self.sync()
        is_draining = self._writes or any(cache.draining_count for cache in caches)
        return not (self._syncs_in_flight or is_draining)

    def sync(self, then: Callable[[], None] | None = None) -> None:
        """Has the core catch up with all calls so far. Nothing is evicted until it has."""
        for cache in self._open_caches():
            if cache.needs_compaction:
                cache.needs_compaction = False
                cache.model.compact()

        def on_synced() -> None:
            self._syncs_in_flight -= 1
            if then is not None:
                then()
            self._synced.notify()
            self.wake()
            self.protect_expert_caches()

        self._syncs_in_flight += 1
        self._engine.after_earlier_calls(on_synced)

    @contextmanager
    def open_image(self, cache: SequenceCache) -> Iterator[None]:
        """For a save or a restore, whose pages are in no sequence and cannot be moved."""
        self._open_images += 1
        try:
            yield
        finally:
            self._open_images -= 1
            cache.needs_compaction = True
            self.sync()

    def begin_write(self) -> None:
        """For evicted state that keeps its memory until it is on disk. No more goes meanwhile."""
        self._writes += 1

    def end_write(self, cache: SequenceCache) -> None:
        self._writes -= 1
        cache.needs_compaction = True
        self.sync()
        self._synced.notify()  # a closed engine would not

    async def finish_writes(self) -> None:
        while self._writes:
            await self._synced.wait()

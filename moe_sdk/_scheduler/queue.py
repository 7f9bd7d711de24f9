"""A queue of requests in which priority is a share of the turns, so that none starves.

Requests of one priority take turns in order. The priorities share the queue by stride scheduling:
each has a clock that advances when it is served, more slowly the higher and the fuller it is.
"""

import heapq
import itertools
from collections.abc import Iterable, Iterator

from moe_sdk._scheduler.request import Request

# A request gets this many times the share of one of the next lower priority.
PRIORITY_WEIGHT = 8
# Priorities further below the highest get no smaller share than this one does.
_DEEPEST_LEVEL = 3
# A priority that has had nothing to run is owed one round, so the highest goes first on arrival.
_EARLIEST_CLOCK = -1.0


class FairQueue:
    def __init__(self) -> None:
        self._levels: dict[int, dict[Request, None]] = {}
        self._priorities: dict[Request, int] = {}
        self._clocks: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._priorities)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._priorities)

    def add(self, request: Request) -> None:
        priority = self._priorities[request] = request.slot.priority
        self._levels.setdefault(priority, {})[request] = None

    def remove(self, request: Request) -> None:
        priority = self._priorities.pop(request)
        del self._levels[priority][request]
        if not self._levels[priority]:
            del self._levels[priority]

    def _strides(self) -> dict[int, float]:
        return {
            priority: PRIORITY_WEIGHT ** min(depth, _DEEPEST_LEVEL) / len(self._levels[priority])
            for depth, priority in enumerate(sorted(self._levels, reverse=True))
        }

    def _clock(self, priority: int) -> float:
        return self._clocks.get(priority, _EARLIEST_CLOCK)

    def peek(self, count: int) -> list[Request]:
        """The requests whose turns come next."""

        def turns(priority: int, stride: float) -> Iterator[tuple[float, int, Request]]:
            for number, request in enumerate(self._levels[priority], 1):
                yield self._clock(priority) + number * stride, -priority, request

        merged = heapq.merge(*itertools.starmap(turns, self._strides().items()))
        return [request for _, _, request in itertools.islice(merged, count)]

    def charge(self, served: Iterable[Request]) -> None:
        """Counts a turn for each of these requests that is in the queue. Remove them afterwards."""
        strides = self._strides()
        waiting = {priority: len(level) for priority, level in self._levels.items()}
        for request in served:
            if (priority := self._priorities.get(request)) is not None:
                self._clocks[priority] = self._clock(priority) + strides[priority]
                waiting[priority] -= 1
        # Clocks count from that of the priority that has waited longest, and stay small.
        behind = [self._clock(priority) for priority, count in waiting.items() if count]
        self._clocks = {
            priority: clock
            for priority in (waiting if behind else ())
            if (clock := self._clock(priority) - min(behind)) > _EARLIEST_CLOCK
        }

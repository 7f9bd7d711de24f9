"""The runnable jobs of a model that are not in a step, in the order in which they are served.

They stand in three lines, so that filling a step does not look at all that wait for their turn. A
job that has changed since it was put there may be in the wrong line until it is next seen.
"""

import bisect
import enum
import heapq
from collections.abc import Callable, Iterator
from typing import TypeAlias

from moe_sdk._scheduler.request import Job, turns


class Line(enum.IntEnum):
    NEWCOMERS = enum.auto()
    """By rank, so if memory is too short for one to start, it is for all behind it."""
    REPLIES = enum.auto()
    """They need one token evaluated, and nothing holds them back."""
    OTHERS = enum.auto()


_Place: TypeAlias = tuple[tuple[int, int], Job]


class Queue:
    def __init__(self, is_hungry: Callable[[Job], bool]) -> None:
        self._is_hungry = is_hungry
        self._lines: dict[Line, list[_Place]] = {line: [] for line in Line}
        self._places: dict[Job, tuple[Line, tuple[int, int]]] = {}

    def __iter__(self) -> Iterator[Job]:
        return iter(list(self._places))

    def _line_of(self, job: Job) -> Line:
        if self._is_hungry(job):
            return Line.OTHERS
        if not (job.begun or job.optional):
            return Line.NEWCOMERS
        return Line.REPLIES if job.is_decoding else Line.OTHERS

    def put(self, job: Job) -> None:
        """At the back, unless it has a turn. One that cannot run goes, so that it can be freed."""
        if not job.runnable:
            self.remove(job)
            return
        line, known = self._line_of(job), self._places.get(job)
        turn = next(turns) if known is None else known[1][1]
        key = job.rank if line is Line.NEWCOMERS else (-job.tenant.priority, turn)
        if known != (line, key):
            self.remove(job)
            self._places[job] = line, key
            bisect.insort(self._lines[line], (key, job))

    def remove(self, job: Job) -> None:
        if (known := self._places.pop(job, None)) is not None:
            places = self._lines[known[0]]
            del places[bisect.bisect_left(places, (known[1],))]

    def in_order(self, goes_on: Callable[[Line, Job], bool]) -> Iterator[Job]:
        """Of each line, the jobs until `goes_on` refuses one. The queue must stay as it is."""

        def front(line: Line) -> Iterator[_Place]:
            for place in self._lines[line]:
                if not goes_on(line, place[1]):
                    return
                yield place

        fronts = [front(line) for line, places in self._lines.items() if places]
        return (job for _, job in heapq.merge(*fronts))

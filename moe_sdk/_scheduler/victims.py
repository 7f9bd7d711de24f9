"""Lists the state that could be given up, across the models of a Runtime, the first to go first."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from moe_sdk._native.model import NativeModel
from moe_sdk._scheduler.lanes import Lane
from moe_sdk._scheduler.request import Job
from moe_sdk._scheduler.sequence import Sequence
from moe_sdk._scheduler.sequence_cache import States
from moe_sdk._scheduler.batch import Step


class Member(Protocol):
    """A model's scheduler."""

    model: NativeModel
    states: States
    steps: dict[Lane, Step]
    borrowable_bytes: int

    def wake(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Victim:
    states: States
    sequence: Sequence
    is_closed: bool = False

    def release(self) -> None:
        self.states.release(self.sequence)


def closed(members: Iterable[Member]) -> Iterator[Victim]:
    for member in list(members):
        for sequence in member.states.left():
            if not sequence.busy:
                yield Victim(member.states, sequence, is_closed=True)


def unused(members: Iterable[Member]) -> Iterator[Victim]:
    """That of closed sessions, and then that of idle ones."""
    yield from closed(members)
    for member in list(members):
        for sequence, tenant in member.states.held():
            if not sequence.busy and tenant.active_job() is None:
                yield Victim(member.states, sequence)


def below(members: Iterable[Member], job: Job) -> list[Victim]:
    """The state of active jobs that rank below this one, from the lowest."""
    ranked = [
        (other.rank, Victim(member.states, sequence))
        for member in members
        for sequence, tenant in member.states.held()
        if (other := tenant.active_job()) and other.rank > job.rank
    ]
    return [victim for _, victim in sorted(ranked, key=lambda pair: pair[0], reverse=True)]

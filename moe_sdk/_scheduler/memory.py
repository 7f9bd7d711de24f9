"""Finds memory for the jobs of all the models of a Runtime.

A job that is refused a page is hungry, and tries again once state has been given up for it: that
of closed sessions first, then of idle ones, then of active ones that rank below it. If there is
none, it waits for those above it, and it fails only when nothing else holds any. No job starts
while one that ranks above it is hungry.

The engine thread frees what was released before it begins any later step, so nothing here waits.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import anyio

from moe_sdk._base.signal import Signal
from moe_sdk._native.engine import Core
from moe_sdk._scheduler.request import READER_GRACE_SECONDS, Job
from moe_sdk._scheduler.batch import Step
from moe_sdk._scheduler.victims import Member, Victim, below, closed, unused

# Expert caches borrow what state leaves. Unused state goes once they have less than this share of
# what they would have without any.
_CACHE_SHARE_AGAINST_CLOSED = 3 / 4
_CACHE_SHARE_AGAINST_IDLE = 1 / 2
_MOST_EVICTIONS_AT_ONCE = 64


@dataclass(slots=True)
class _Hunger:
    error: Exception
    member: Member
    """Kept alive, or the job of a model that was dropped would hold the others up for good."""
    evictions: int = 1
    """For its next try. Shared pages make it unknown what each frees, so this doubles."""
    on_trial: bool = False


class Pressure:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._members: weakref.WeakSet[Member] = weakref.WeakSet()
        self._hungry: dict[Job, _Hunger] = {}
        self._has_hungry = Signal()
        self._compacting: weakref.WeakSet[Member] = weakref.WeakSet()
        self._to_compact: weakref.WeakSet[Member] = weakref.WeakSet()
        self._holders = 0
        # How many jobs may try on the mere chance that there is room. It grows while they find it.
        self._most_trials = 1
        # Those forced on active jobs do not count, or they would evict each other for ever.
        self._releases = 0
        self._releases_at_submit: weakref.WeakKeyDictionary[Job, int] = weakref.WeakKeyDictionary()

    def on_release(self, member: Member) -> Callable[[], None]:
        """Enrols a member, which calls the result whenever it releases a sequence."""
        self._members.add(member)
        reference = weakref.ref(member)

        def released() -> None:
            self._releases += 1
            if (alive := reference()) is not None:
                self._to_compact.add(alive)

        return released

    def _compact(self) -> None:
        members, self._to_compact = self._to_compact, weakref.WeakSet()
        for member in members:
            if member.model.is_open:
                self._compacting.add(member)
                member.model.compact(self._on_compacted)

    def _on_compacted(self) -> None:
        self._compacting.clear()
        self.trim()

    @contextmanager
    def holding(self) -> Iterator[None]:
        """For state that is outside any sequence for a while."""
        self._holders += 1
        try:
            yield
        finally:
            self._holders -= 1
            self._to_compact |= self._members
            self.on_freed()
            self.settle()

    def is_hungry(self, job: Job) -> bool:
        return job in self._hungry

    def gate(self) -> Callable[[Job], bool]:
        """Says which jobs may run now."""
        hungry = self._hungry
        first = min((job.rank for job in hungry), default=None)

        def may_run(job: Job) -> bool:
            if job in hungry:
                return hungry[job].on_trial
            return first is None or job.begun or job.optional or job.rank < first

        return may_run

    def on_submit(self, jobs: Iterable[Job]) -> None:
        self._releases_at_submit.update(dict.fromkeys(jobs, self._releases))

    def on_starved(self, member: Member, job: Job, error: Exception) -> None:
        if job.runnable:
            self._hungry.setdefault(job, _Hunger(error, member)).on_trial = False
            self._most_trials = 1
            self._has_hungry.notify()

    def on_advance(self, job: Job) -> None:
        if self._hungry.pop(job, None) is not None:
            self._most_trials += 1
            self._core.after_events(self._move_on)

    def on_freed(self) -> None:
        self._releases += 1

    def forget(self, job: Job) -> None:
        """For a job that no longer runs."""
        if self._hungry.pop(job, None) is None:
            self.settle()
        else:
            self._move_on()

    def _move_on(self) -> None:
        self.settle()
        self._wake_all()

    def _wake_all(self) -> None:
        for member in list(self._members):
            member.wake()

    def state_bytes(self) -> int:
        members = (member for member in self._members if member.model.is_open)
        return sum(member.model.statistics()["state_bytes"] for member in members)

    def evict_unused(self, count: int | None = None, *, idle_too: bool = True) -> bool:
        """Gives up the state of that many closed and idle sessions; returns whether it had any."""
        victims = list(islice((unused if idle_too else closed)(self._members), count))
        for victim in victims:
            victim.release()
        self._compact()
        return bool(victims)

    def settle(self) -> None:
        """Lets hungry jobs try again, as far as there is reason to."""
        if ended := [job for job in self._hungry if job.ended]:
            for job in ended:
                del self._hungry[job]
            self._move_on()
            return
        waiting = [job for job, hunger in self._hungry.items() if not hunger.on_trial]
        if not waiting:
            return
        most_evictions = sum(self._hungry[job].evictions for job in waiting)
        victims, fed = deque(islice(unused(self._members), most_evictions)), 0
        trials = len(self._hungry) - len(waiting)
        for job in sorted(waiting, key=lambda job: (not (job.optional or job.drafts), job.rank)):
            if job not in self._hungry:
                continue
            if not self._feed(job, victims, trials + fed):
                break
            fed += 1
        if fed:
            self._compact()
            self._wake_all()

    def _feed(self, job: Job, victims: deque[Victim], trials: int) -> bool:
        hunger, releases = self._hungry[job], self._releases
        if job.optional:  # an idle session may be the very one that it drafts for
            if victims and victims[0].is_closed:
                hunger.evictions = 1
                self._evict(hunger, victims)
            else:
                job.fail(self._hungry.pop(job).error)
        elif victims:
            self._evict(hunger, victims)
        elif job.drafts:
            job.drafts = ()
        elif trials and job.rank > min(other.rank for other in self._hungry):
            if trials >= self._most_trials or releases == self._releases_at_submit[job]:
                return False
        elif releases != self._releases_at_submit[job]:
            pass
        elif lower := below(self._members, job):
            if not (free := deque(victim for victim in lower if not victim.sequence.busy)):
                return self._wait_for_steps()
            self._evict(hunger, free)
            self._releases = releases
            # They must find a prefix again before anything is evicted for them, or it may be that.
            self._hungry = {each: had for each, had in self._hungry.items() if each.tenant.sequence}
        elif not self._is_alone(job):
            hunger.evictions = 1
            return self._wait_for_steps() if self._has_unused_in_steps() else False
        elif job.frugal:
            job.fail(self._hungry.pop(job).error)
        else:
            job.frugal = True
        hunger.on_trial = True
        return True

    def _evict(self, hunger: _Hunger, victims: deque[Victim]) -> None:
        for _ in range(min(hunger.evictions, len(victims))):
            victims.popleft().release()
        hunger.evictions = min(2 * hunger.evictions, _MOST_EVICTIONS_AT_ONCE)

    def _steps(self) -> list[Step]:
        return [step for member in self._members for step in member.steps.values()]

    def _has_unused_in_steps(self) -> bool:
        return any(not job.is_active for step in self._steps() for job in step)

    def _wait_for_steps(self) -> bool:
        for step in self._steps():
            step.finish()
        return False

    def _is_alone(self, job: Job) -> bool:
        sequences = sum(len(member.states) for member in self._members)
        return sequences <= (job.tenant.sequence is not None) and not (
            self._holders or self._steps()
        )

    async def watch(self) -> None:
        """Runs until cancelled. Nothing else notices that a reader has been away too long, or
        that the collector has freed a model."""
        while True:
            if not self._hungry:
                await self._has_hungry.wait()
            free_bytes = self._core.free_bytes()
            await anyio.sleep(READER_GRACE_SECONDS / 2)
            if self._core.free_bytes() > free_bytes:
                self.on_freed()
            self.settle()

    def trim(self) -> None:
        """While steps run, keeps unused state from crowding out the Expert caches."""
        members = [member for member in self._members if member.model.is_open]
        borrowable = sum(member.borrowable_bytes for member in members)
        if borrowable and self._steps() and not (self._compacting or self._to_compact):
            used = sum(member.model.used_state_bytes() for member in members)
            room = self._core.free_bytes() + self.state_bytes()
            share = min(borrowable, room - used) / max(min(borrowable, room), 1)
            victim = None
            if share < _CACHE_SHARE_AGAINST_IDLE:
                victim = next(unused(self._members), None)
            elif share < _CACHE_SHARE_AGAINST_CLOSED:
                # The latest of those may be an agent's, between its turns.
                oldest = list(islice(closed(self._members), 2))
                victim = oldest[0] if len(oldest) == 2 else None
            if victim is not None:
                victim.release()
        self._compact()

"""Lets a prompt wait for another that is about to evaluate the same tokens."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from moe_sdk._scheduler.prefixes import Match
from moe_sdk._scheduler.request import Job
from moe_sdk._scheduler.sequence import shared_length
from moe_sdk._scheduler.sequence_cache import FEW_TOKENS


@dataclass(frozen=True, slots=True)
class _Lead:
    leader: Job
    shared: int


def _worth_a_wait(pending: int) -> int:
    """How many tokens a job must be spared. From disk, waiting costs a reading of the model."""
    return max(1, min(FEW_TOKENS, pending // 2))


class Leaders:
    """The prompts that are in a step or chosen for one. None follows another, so there are no
    cycles."""

    def __init__(self, jobs: Iterable[Job]) -> None:
        self._by_position: defaultdict[int, list[Job]] = defaultdict(list)
        for job in jobs:
            self.add(job)

    def add(self, job: Job) -> None:
        if job.runnable and job.pending > 1 and job.tenant.shares:
            self._by_position[job.position].append(job)

    def going_the_way_of(self, job: Job) -> Iterator[Job]:
        for first, leaders in self._by_position.items():
            end = first + _worth_a_wait(len(job.tokens) - first)
            next_tokens = job.tokens[first:end]
            yield from (leader for leader in leaders if leader.tokens[first:end] == next_tokens)


class Followers:
    def __init__(self) -> None:
        self._leads: dict[Job, _Lead] = {}
        self.leaders: weakref.WeakSet[Job] = weakref.WeakSet()
        """Someone may be waiting for each of these."""

    def forget(self, job: Job) -> None:
        self._leads.pop(job, None)
        self.leaders.discard(job)

    def still_follows(self, job: Job, may_run: Callable[[Job], bool]) -> bool:
        if (lead := self._leads.get(job)) is None:
            return False
        leader = lead.leader
        if (
            leader.runnable
            and leader.is_placed
            and leader.position < lead.shared
            and leader.tenant.priority >= job.tenant.priority
            and may_run(leader)
        ):
            self._wait(job, lead)
            return True
        del self._leads[job]
        job.sequence = None  # there is better state to be had now
        return False

    def follows_one_of(self, job: Job, leaders: Leaders) -> bool:
        if not (job.tenant.shares and job.trusts_others):
            return False
        for leader in leaders.going_the_way_of(job):
            if leader.tenant.priority < job.tenant.priority:
                continue
            shared = min(shared_length(job.tokens, leader.tokens), len(job.tokens) - 1)
            first = max(leader.position, Match.of(job.tenant.sequence, job.tokens).usable)
            if shared - first >= _worth_a_wait(len(job.tokens) - first):
                self._leads[job] = _Lead(leader, shared)
                self._wait(job, self._leads[job])
                return True
        return False

    def _wait(self, job: Job, lead: _Lead) -> None:
        leader = lead.leader
        self.leaders.add(leader)
        job.show(leader.position)
        if leader.sequence and not leader.position < leader.sequence.branch_length <= lead.shared:
            leader.sequence.branch_length = lead.shared

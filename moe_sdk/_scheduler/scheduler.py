"""Keeps the engine busy with the jobs of one model, which share steps.

While every job in the quick step only decodes, with no guide, it repeats natively up to each job's
length limit, so a busy event loop does not idle the engine. Nothing here is a task: it runs inside
the calls that change a job and the events that the engine sends.
"""

import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import anyio.lowlevel

from moe_sdk._base.errors import MemoryBudgetError, MoeError
from moe_sdk._native.model import NativeModel
from moe_sdk._scheduler.expert_prefetch import Residency
from moe_sdk._scheduler.followers import Followers, Leaders
from moe_sdk._scheduler.lanes import (
    MOST_PROMPTS_AT_ONCE,
    MOST_REPLIES_AT_ONCE,
    Lane,
    Room,
    long_weight,
)
from moe_sdk._scheduler.memory import Pressure
from moe_sdk._scheduler.queue import Line, Queue
from moe_sdk._scheduler.request import Job
from moe_sdk._scheduler.sequence_cache import States
from moe_sdk._scheduler.batch import Kind, Step

# Enough for a reader to take a draft's tokens, and too short for a slow drafter to matter.
_TURNS_FOR_OTHER_DRAFTS = 48
# Masks hold the event loop, so jobs that come after this long wait for the next step.
_SECONDS_FOR_MASKS = 0.004


@dataclass(slots=True)
class _Choice:
    room: Room
    leaders: Leaders
    may_run: Callable[[Job], bool]
    work: dict[Lane, dict[Job, int]] = field(default_factory=lambda: {"quick": {}, "long": {}})
    complete: bool = True
    """No job that the quick step might take was left out of it, and none needs new masks."""
    mask_deadline: float | None = None
    prompts_to_see: int = MOST_PROMPTS_AT_ONCE
    replies_to_see: int = MOST_REPLIES_AT_ONCE

    def goes_on(self, line: Line, job: Job) -> bool:
        """Whether this job, or any behind it in its line, is still worth a look."""
        if line is Line.NEWCOMERS and not self.may_run(job):
            return False
        has_time = bool(self.replies_to_see if line is Line.REPLIES else self.prompts_to_see)
        self.complete &= has_time
        return has_time


class Scheduler:
    def __init__(
        self,
        model: NativeModel,
        pressure: Pressure,
        residency: Residency,
        *,
        step_tokens: int,
        borrowable_bytes: int,
    ) -> None:
        self.model = model
        self.borrowable_bytes = borrowable_bytes
        self.states = States(model, pressure.on_release(self))
        self.steps: dict[Lane, Step] = {}
        self._pressure = pressure
        self._residency = residency
        self._step_tokens = step_tokens
        self._queue = Queue(pressure.is_hungry)
        self._followers = Followers()
        # Their readers are taking the tokens of a draft, and will soon bring another.
        self._between_drafts: weakref.WeakSet[Job] = weakref.WeakSet()
        self._changed = False

    def set_limit(self, job: Job, length_limit: int, *, start: bool = True) -> None:
        """Lets a job run until it has more than `length_limit` tokens.

        Without `start`, it may wait for `run`, so that jobs that come together share a step.
        """
        could_run = job.runnable
        job.set_limit(length_limit)
        step = next((step for step in self.steps.values() if job in step), None)
        if step is not None:
            step.update_limit(job)
            if job.ended:
                step.finish()  # it holds the job's sequence
        else:
            self._queue.put(job)
        if job.runnable:
            self._between_drafts.discard(job)
            changed = step is None and not could_run
        else:
            changed = job in self._followers.leaders
            self._followers.forget(job)
        if not length_limit:
            self._pressure.forget(job)
        self._changed |= changed
        if changed and start:
            self.run()

    async def gather(self, job: Job) -> None:
        """Gives other tasks a few turns to bring their work, and then starts the next steps."""
        await anyio.lowlevel.checkpoint()
        for _ in range(_TURNS_FOR_OTHER_DRAFTS if job.drafts else 0):
            if not any(other.is_active for other in self._between_drafts):
                break
            await anyio.lowlevel.checkpoint()
        self.run()

    async def complete(self, job: Job, length_limit: int) -> None:
        """Runs a job that nobody reads until it ends or reaches the limit."""
        try:
            self.set_limit(job, length_limit)
            while job.runnable:
                await job.changed.wait()
        finally:
            self.abandon(job)

    def abandon(self, job: Job) -> None:
        job.ended = True
        self.set_limit(job, 0)

    def close(self, error: MoeError) -> None:
        jobs = [*self._queue, *(job for step in self.steps.values() for job in step)]
        for job in jobs:
            job.fail(type(error)(*error.args))
        for job in jobs:
            self.abandon(job)
        self.states.release_all()

    def reprioritise(self) -> None:
        for job in self._queue:
            self._queue.put(job)
        self._pressure.settle()
        self.wake()

    def wake(self) -> None:
        """Looks at the waiting jobs again."""
        self._changed = True
        self.run()

    def run(self) -> None:
        if not self._changed:
            return
        self._changed = False
        choice = self._choose()
        quick, long = choice.work["quick"], choice.work["long"]
        if "quick" in self.steps:
            if quick:
                self.steps["quick"].finish()
            quick = {}
        # Whoever is served comes back at the end of the queue, so that all take turns.
        for job in (*quick, *long):
            self._queue.remove(job)
        self._submit("quick", "repeat" if choice.complete else "once", quick)
        self._submit("long", "long", long)
        if (quick or long) and self.steps:
            if len(self.steps) == 2:
                weight = long_weight(self.steps["long"].priority, self.steps["quick"].priority)
                self.steps["long"].weigh(weight)
            self._pressure.trim()
        self.run()

    def _choose(self) -> _Choice:
        choice = _Choice(
            room=Room(long_tokens=0 if "long" in self.steps else self._step_tokens),
            leaders=Leaders(job for step in self.steps.values() for job in step),
            may_run=self._pressure.gate(),
        )
        passed_over = []
        for job in self._queue.in_order(choice.goes_on):
            if not (self._is_ready(job, choice) and self._take(job, choice)):
                passed_over.append(job)
        for job in passed_over:
            self._queue.put(job)
        return choice

    def _is_ready(self, job: Job, choice: _Choice) -> bool:
        is_held = job.tenant.sequence is not None and job.tenant.sequence.busy
        if is_held or not (job.runnable and choice.may_run(job)):
            return False
        is_decoding = job.is_decoding
        if is_decoding and choice.replies_to_see:
            choice.replies_to_see -= 1
            return self._guide(job, choice)
        if not is_decoding and self._followers.still_follows(job, choice.may_run):
            return False
        if not choice.prompts_to_see:
            choice.complete = False
            return False
        choice.prompts_to_see -= 1
        if not is_decoding and self._followers.follows_one_of(job, choice.leaders):
            return False
        return (is_decoding or self._place(job, choice.room)) and self._guide(job, choice)

    def _take(self, job: Job, choice: _Choice) -> bool:
        demand = job.pending, len(job.next_drafts)
        if lane := choice.room.lane_for(*demand):
            choice.work[lane][job] = choice.room.take(lane, *demand)
            choice.leaders.add(job)
        elif Room(long_tokens=0).lane_for(*demand):
            choice.complete = False
        return lane is not None

    def _guide(self, job: Job, choice: _Choice) -> bool:
        """Returns whether the job has the masks that it needs."""
        if job.guide is None:
            return True
        choice.complete, now = False, time.perf_counter()
        choice.mask_deadline = choice.mask_deadline or now + _SECONDS_FOR_MASKS
        if now > choice.mask_deadline:
            return False
        try:
            job.work_out_masks(job.guide, choice.mask_deadline)
        except ValueError as error:
            job.fail(error)
        return job.runnable

    def _place(self, job: Job, room: Room) -> bool:
        # Again before each chunk, since another session may have evaluated more of it by now.
        if not job.is_placed or room.lane_for(job.pending) not in (None, *self.steps):
            try:
                self.states.place(job)
            except MoeError as error:
                job.fail(error)
        return job.runnable

    def _submit(self, lane: Lane, kind: Kind, work: dict[Job, int]) -> None:
        if not work:
            return
        try:
            self.steps[lane] = Step(self.model, kind, work, self)
        except (MoeError, ValueError) as error:
            for job in work:
                job.fail(error)
            self._changed = True
        else:
            self._pressure.on_submit(work)

    def on_advance(self, job: Job) -> None:
        self._pressure.on_advance(job)
        self._residency.review_soon()
        if job.draws and job.draws[0].proposed:
            self._between_drafts.add(job)
        if job in self._followers.leaders:
            self._followers.leaders.discard(job)
            self._on_change()  # its step may repeat for a long time yet

    def on_leave(self, job: Job, error: Exception | None) -> None:
        if isinstance(error, MemoryBudgetError):
            self._pressure.on_starved(self, job, error)
        elif error is not None:
            job.fail(error)
        self._queue.put(job)
        self._on_change()

    def on_done(self, step: Step) -> None:
        self.steps = {lane: other for lane, other in self.steps.items() if other is not step}
        for job in step:
            self._queue.put(job)
        if step.holds_released_state:
            self._pressure.on_freed()
        self._on_change()

    def _on_change(self) -> None:
        self._changed = True
        self.model.core.after_events(self._catch_up)

    def _catch_up(self) -> None:
        self._pressure.settle()
        self.run()

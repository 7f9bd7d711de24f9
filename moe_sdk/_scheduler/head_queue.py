"""Gathers the sessions that want drafts from a model's head, so that they share its passes.

The sessions of one step come back within moments of each other. The first of them waits for the
others, and those that come while the head is running go together in its next run.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import anyio

from moe_sdk._base.concurrency import Clock
from moe_sdk._native.protocol import (
    Done,
    Drafted,
    Draw,
    Event,
    EventHandler,
    Failed,
    HeadEntries,
    HeadRequest,
)
from moe_sdk._scheduler.request import Slot
from moe_sdk._scheduler.scheduler import Scheduler
from moe_sdk._scheduler.sequence import Match

_PATIENCE_SECONDS = 0.002


@dataclass(eq=False, slots=True)
class _Job:
    slot: Slot
    request: HeadRequest
    due: float
    draws: list[Draw] = field(default_factory=list)
    error: Exception | None = None
    ended: anyio.Event = field(default_factory=anyio.Event)


class HeadQueue:
    def __init__(
        self, start: Callable[[HeadEntries, EventHandler], None], clock: Clock, scheduler: Scheduler
    ) -> None:
        self._start = start
        self._clock = clock
        self._scheduler = scheduler
        self._waiting: list[_Job] = []
        self._is_running = False

    async def draft(self, slot: Slot, request: HeadRequest) -> list[Draw]:
        """Gives nothing unless the slot's sequence holds all of the tokens but the last."""
        now = self._clock.now()
        job = _Job(slot, request, now + _PATIENCE_SECONDS)
        self._waiting.append(job)
        self._scheduler.draft_wait.on_head_asked(slot, now)
        try:
            self._run()
            await job.ended.wait()
        finally:
            if job in self._waiting:
                self._waiting.remove(job)
            self._scheduler.draft_wait.on_head_answered(slot, self._clock.now())
            self._clock.call_soon(self._scheduler.run)
        if job.error is not None:
            raise job.error
        return job.draws

    def _run(self) -> None:
        if self._is_running or not self._waiting:
            return
        now, due = self._clock.now(), self._waiting[0].due
        if now < due and self._scheduler.draft_wait.expects_more(now):
            self._clock.call_at(due, self._run)
            return
        # Sequences are looked up only now, since one may have been evicted during the wait.
        jobs, entries = [], []
        for job in self._waiting:
            match = Match.of(job.slot.sequence, job.request.tokens)
            if match.sequence is None or match.usable < len(job.request.tokens) - 1:
                job.ended.set()
            else:
                jobs.append(job)
                entries.append((match.sequence.handle, job.request))
        self._waiting = []
        if not jobs:
            return
        self._is_running = True
        try:
            self._start(entries, functools.partial(self._on_event, jobs))
        except Exception as error:  # this may be a timer's call, which has nobody to raise to
            self._on_event(jobs, Failed(None, error))
            self._on_event(jobs, Done())

    def _on_event(self, jobs: list[_Job], event: Event) -> None:
        match event:
            case Drafted():
                jobs[event.entry].draws.append(event.draw)
            case Failed():
                for job in jobs if event.entry is None else [jobs[event.entry]]:
                    job.error = event.error
            case Done():
                self._is_running = False
                for job in jobs:
                    job.ended.set()
                self._run()

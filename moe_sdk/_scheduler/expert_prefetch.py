"""The task that brings Experts into the cache ahead of need, and onto devices as they are used.

It feeds the core a batch at a time, so a long list never ties up the cache, and one that is
cancelled or overtaken stops soon. It runs only while there is work, so that a model which is
dropped can be freed.
"""

import itertools
import logging
import math
from dataclasses import dataclass, field

import anyio
import anyio.abc

from moe_sdk._base.concurrency import Signal
from moe_sdk._base.errors import MoeError
from moe_sdk._native.model import NativeModel
from moe_sdk._scheduler.admission import Admission

_log = logging.getLogger(__name__)

_BATCH_BYTES = 64 << 20
_MOST_KEYS_IN_A_BATCH = 64
_SECONDS_BETWEEN_REVIEWS = 0.025


@dataclass(eq=False, kw_only=True)
class Prefetch:
    number: int
    keys: list[int]
    awaited: bool
    held: int = 0
    """How many of the first keys have been brought in."""
    error: MoeError | None = None
    ended: anyio.Event = field(default_factory=anyio.Event)


class ExpertPrefetcher:
    def __init__(
        self, model: NativeModel, tasks: anyio.abc.TaskGroup, admission: Admission | None
    ) -> None:
        self._model = model
        self._tasks = tasks
        self._admission = admission
        self._requests: list[Prefetch] = []
        self._numbers = itertools.count(1)
        self._running = False
        self._changed = Signal()
        self._wants_review = False
        self._next_review = -math.inf

    def _keep_running(self) -> None:
        if not self._running:
            self._tasks.start_soon(self._run, name="moe_sdk expert prefetch")
            self._running = True

    def review_soon(self) -> None:
        """Experts have been used, so the devices may be better off with others."""
        if self._admission is not None and self._model.is_open:
            self._wants_review = True
            self._keep_running()

    def start(self, keys: list[int], *, awaited: bool) -> Prefetch:
        """Requests that somebody waits for go first."""
        self._model.check_open()
        request = Prefetch(number=next(self._numbers), keys=keys, awaited=awaited)
        self._requests.append(request)
        self._changed.notify()
        self._keep_running()
        return request

    def end(self, request: Prefetch) -> None:
        if not request.ended.is_set():
            self._requests.remove(request)
            request.ended.set()

    def fail_all(self, error: MoeError) -> None:
        self._wants_review = False
        self._changed.notify()
        for request in list(self._requests):
            request.error = type(error)(*error.args)
            self.end(request)

    async def _serve_batch(self, request: Prefetch) -> bool:
        """Returns whether there is more to do."""
        count = _BATCH_BYTES // max(1, self._model.footprint.least_cache_bytes)
        batch = request.keys[request.held : request.held + min(count + 1, _MOST_KEYS_IN_A_BATCH)]
        wanted = batch
        if self._admission is not None:
            on_device, _ = self._model.device_experts(0)
            wanted = [key for key in batch if not on_device[key]]
        read = await self._model.warm(wanted, request.number) if wanted else 0
        held = len(batch) if read == len(wanted) else batch.index(wanted[read])
        request.held += held
        return held == len(batch) and request.held < len(request.keys)

    async def _serve(self, request: Prefetch) -> None:
        try:
            if await self._serve_batch(request):
                return
        except MoeError as error:
            if not (request.awaited or request.ended.is_set()):
                _log.warning("Experts could not be read ahead: %s", error)
            request.error = request.error or error
        self.end(request)

    async def _review(self, admission: Admission) -> None:
        self._wants_review = False
        try:
            admission.count(self._model.expert_tokens())
            held, slots = self._model.device_experts(len(admission.pools))
            moves = admission.choose(held, slots)
            if moves.admitted:
                await self._model.admit(moves.evicted, moves.admitted)
                self._wants_review |= bool(self._model.device_experts(0)[0][moves.admitted].any())
        except MoeError as error:
            if self._model.is_open:
                _log.warning(
                    "Experts could not be moved to a device, so the CPU runs them: %s", error
                )
        self._next_review = anyio.current_time() + _SECONDS_BETWEEN_REVIEWS

    async def _run(self) -> None:
        # The core takes one batch at a time, so its end is always awaited. Closing ends it too.
        with anyio.CancelScope(shield=True):
            while self._requests or self._wants_review:
                is_due = self._wants_review and anyio.current_time() >= self._next_review
                if is_due and self._admission is not None:
                    await self._review(self._admission)
                elif self._requests:
                    await self._serve(max(self._requests, key=lambda each: each.awaited))
                else:
                    with anyio.CancelScope(deadline=self._next_review):
                        await self._changed.wait()
        self._running = False

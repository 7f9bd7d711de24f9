"""The task that brings Experts into the cache ahead of need.

It feeds the core a batch at a time, so a long list never ties up the cache, and one that is
cancelled or overtaken stops soon. It runs only while there are requests, so that a model which is
dropped can be freed.
"""

import itertools
from dataclasses import dataclass, field

import anyio
import anyio.abc

from moe_sdk._engine.native_model import NativeModel
from moe_sdk._errors import MoeError

_BATCH_BYTES = 64 << 20
_MOST_KEYS_IN_A_BATCH = 64


@dataclass(eq=False, kw_only=True)
class Request:
    number: int
    keys: list[int]
    awaited: bool
    held: int = 0
    """How many of the first keys have been brought in."""
    error: MoeError | None = None
    ended: anyio.Event = field(default_factory=anyio.Event)


class Residency:
    def __init__(self, model: NativeModel, tasks: anyio.abc.TaskGroup) -> None:
        self._model = model
        self._tasks = tasks
        self._requests: list[Request] = []
        self._numbers = itertools.count(1)
        self._running = False

    def start(self, keys: list[int], *, awaited: bool) -> Request:
        """Requests that somebody waits for go first."""
        self._model.check_open()
        request = Request(number=next(self._numbers), keys=keys, awaited=awaited)
        self._requests.append(request)
        if not self._running:
            self._tasks.start_soon(self._run, name="moe_sdk residency")
            self._running = True
        return request

    def end(self, request: Request) -> None:
        if not request.ended.is_set():
            self._requests.remove(request)
            request.ended.set()

    def fail_all(self, error: MoeError) -> None:
        for request in list(self._requests):
            request.error = type(error)(*error.args)
            self.end(request)

    async def _serve_batch(self, request: Request) -> bool:
        """Returns whether there is more to do."""
        count = _BATCH_BYTES // max(1, self._model.footprint.least_cache_bytes)
        batch = request.keys[request.held : request.held + min(count + 1, _MOST_KEYS_IN_A_BATCH)]
        held = await self._model.warm(batch, request.number) if batch else 0
        request.held += held
        return held == len(batch) and request.held < len(request.keys)

    async def _run(self) -> None:
        # The core takes one batch at a time, so its end is always awaited. Closing ends it too.
        with anyio.CancelScope(shield=True):
            while self._requests:
                request = max(self._requests, key=lambda each: each.awaited)
                try:
                    if await self._serve_batch(request):
                        continue
                except MoeError as error:
                    request.error = request.error or error
                self.end(request)
        self._running = False

"""Carries a model's sequences to and from its prefix cache, with the files on worker threads.

It is the scheduler's `DiskCache`. Whatever goes wrong here costs only a fresh evaluation.
"""

import logging
from collections.abc import Callable

import anyio
import anyio.abc

from moe_sdk._base.concurrency import Signal, off_loop
from moe_sdk._base.errors import MemoryBudgetError, MoeError
from moe_sdk._base.loops import running_loop
from moe_sdk._base.validate import TokenArray
from moe_sdk._native import image as images
from moe_sdk._native.image import Image, Outline
from moe_sdk._native.model import NativeModel
from moe_sdk._native.protocol import StateBytes
from moe_sdk._prefix_cache.prefixes import Prefixes
from moe_sdk._scheduler.memory import Memory
from moe_sdk._scheduler.request import Request
from moe_sdk._scheduler.sequence import FEW_TOKENS, Match, Sequence
from moe_sdk._scheduler.sequence_cache import SequenceCache
from moe_sdk._types.tokens import common_prefix_length

_log = logging.getLogger(__name__)


class PrefixCache:
    def __init__(
        self, prefixes: Prefixes, model: NativeModel, memory: Memory, tasks: anyio.abc.TaskGroup
    ) -> None:
        self._prefixes = prefixes
        self._model = model
        self._memory = memory
        self._tasks = tasks
        # The tokens of the state that is on its way to the disk, and from it.
        self._writing: dict[object, TokenArray] = {}
        self._reading: dict[object, TokenArray] = {}
        self._arrived = Signal()
        self._turn_to_write = anyio.Lock()

    def store(self, cache: SequenceCache, sequence: Sequence) -> None:
        is_worth_it = sequence.is_public and len(sequence.tokens) >= FEW_TOKENS
        # A session can be closed while its loop is not running, and then no task can start.
        if not (is_worth_it and self._model.is_open and running_loop()):
            return
        image = images.for_reading(self._model, sequence.handle, len(sequence.tokens))
        self._writing[image] = sequence.tokens[:]
        self._memory.begin_write()
        self._tasks.start_soon(self._write, cache, image, name="moe_sdk prefix cache")

    async def _write(self, cache: SequenceCache, image: Image) -> None:
        tokens = self._writing[image]
        try:
            async with self._turn_to_write, image:
                await off_loop(lambda _: self._prefixes.write(tokens, image))
        except (OSError, MoeError) as error:
            _log.warning("%s: state was not stored: %s", self._prefixes.folder.path, error)
        finally:
            del self._writing[image]
            self._arrived.notify()
            self._memory.end_write(cache)

    def look_up(self, cache: SequenceCache, request: Request, then: Callable[[], None]) -> None:
        self._tasks.start_soon(self._look_up, cache, request, then, name="moe_sdk prefix cache")

    async def _wait_for(
        self, moving: dict[object, TokenArray], tokens: TokenArray, least: int
    ) -> bool:
        """Waits for the state that has at least that many of the tokens. False if there is none."""
        wanted = {key for key in moving if common_prefix_length(moving[key], tokens) >= least}
        while not wanted.isdisjoint(moving):
            await self._arrived.wait()
        return bool(wanted)

    async def _look_up(
        self, cache: SequenceCache, request: Request, then: Callable[[], None]
    ) -> None:
        # Its last token runs in any case, for its logits.
        tokens, known = request.reusable_tokens[:-1], request.position
        least, mark = known + FEW_TOKENS, request.preamble_length
        try:
            await self._wait_for(self._writing, tokens, least)
            outline = await off_loop(lambda _: self._prefixes.find(tokens, known, least, mark))
            if await self._wait_for(self._reading, tokens, least) or request.position < known:
                request.has_looked_up = False  # memory has more for it by now, or less
            elif outline is not None and request.is_placed:
                tokens = tokens[: outline.length]
                try:
                    await self._restore(cache, request, tokens, outline)
                except MemoryBudgetError:  # a reservation does not cover earlier checkpoints
                    fewer = outline.with_one_checkpoint(self._model.footprint)
                    await self._restore(cache, request, tokens, fewer)
        except (MoeError, ValueError) as error:
            _log.info("%s: state was not restored: %s", self._prefixes.folder.path, error)
        then()

    async def _restore(
        self, cache: SequenceCache, request: Request, tokens: TokenArray, outline: Outline
    ) -> None:
        """Gives the request a sequence that shares the pages that it has already.

        It goes on if the request is paused, so that a cancel loses nothing.
        """
        source = request.slot.sequence
        known = Match.of(source, tokens).usable
        pieces = outline.pieces(self._model.footprint)
        size_bytes = sum(p.size_bytes for p in pieces if p.kind != "page" or p.end > known)
        # No other session may see it until it is whole, and known to be sound.
        sequence = cache.create(public=False, source=source, length=known)
        self._reading[sequence] = tokens
        with self._memory.open_image(cache):
            try:
                await self._memory.make_room(size_bytes - request.reserved.total)
                image = images.for_writing(self._model, sequence.handle, tokens, outline.numbers())
                async with image:
                    cache.reserve(request, StateBytes())  # the image has taken that memory
                    is_whole = await off_loop(lambda _: self._prefixes.read(tokens, image))
                if is_whole:
                    self._model.check_open()
                    cache.record(sequence, image.report, tokens)
                    sequence.regular_from = outline.regular_from(self._model.footprint)
                    cache.keep(cache.create(public=True, source=sequence, length=len(tokens)))
                    # At once, since a closed sequence is the first to be evicted.
                    own = request.slot.sequence
                    if request.is_runnable and not (own and own.is_busy):
                        cache.place(request)
                    else:
                        request.has_looked_up = False
                else:
                    _log.warning("%s: had damaged or missing state", self._prefixes.folder.path)
            finally:
                del self._reading[sequence]
                self._arrived.notify()
                cache.release(sequence)

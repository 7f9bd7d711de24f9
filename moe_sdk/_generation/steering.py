"""Draws a reply's tokens on the host, from logits that the application's processor has changed.

The reply's own request only collects the draws, and never reaches the scheduler. A second one
evaluates its tokens and drafts for their logits. Nothing is drawn before it is wanted, so the
processor sees each position once, in order.
"""

import inspect
import threading
from collections.abc import Callable
from typing import Any, cast

import anyio.to_thread
import numpy as np
from numpy.typing import NDArray

from moe_sdk._loader.resources import LoadedModel
from moe_sdk._native import step
from moe_sdk._native.protocol import DrawRules, Outputs
from moe_sdk._scheduler.request import Request
from moe_sdk._types.sampling import LogitsProcessor

# Stands for infinity, and leaves the penalties room to scale it.
_CERTAIN = 1e30


def _checked(result: object, size: int) -> NDArray[np.float32]:
    given = np.asarray(result)
    if given.dtype.kind not in "fiu":
        raise TypeError(f"logits_processor must return the logits, not {result!r:.60}")
    if given.shape != (size,):
        raise ValueError(
            f"logits_processor must return {size} logits in one row, not the shape {given.shape}"
        )
    with np.errstate(over="ignore"):
        scores = given.astype(np.float32, order="C", copy=False)
    if scores.max() < _CERTAIN:
        return scores
    if np.isnan(scores).any():
        raise ValueError("logits_processor returned NaN; give -inf to rule a token out")
    return np.minimum(scores, np.float32(_CERTAIN))


class Steering:
    def __init__(self, model: LoadedModel, reply: Request, rules: DrawRules) -> None:
        self._model = model
        self._reply = reply
        self._rules = rules
        self._processor = cast("LogitsProcessor", rules.processor)
        self.evaluation = Request(
            slot=reply.slot,
            tokens=reply.tokens[:0],
            prompt=reply.prompt,
            reply_position=reply.reply_position,
            preamble_length=reply.preamble_length,
            is_steered=True,
        )
        self._rows: NDArray[np.float32] = np.empty((0, 0), np.float32)
        """The logits that are still to be drawn from, once the evaluation has ended."""
        self._drafts: tuple[int, ...] = ()
        self._kept: tuple[int, Any] = (-1, None)
        """The processor's last result, and for which position."""
        self._in_processor = threading.Lock()
        self._own_thread = anyio.CapacityLimiter(1)  # so that slow processors starve nobody
        callables = self._processor, type(self._processor).__call__
        self._is_async = any(map(inspect.iscoroutinefunction, callables))

    @property
    def has_logits(self) -> bool:
        """Whether the next token's are there, or on their way."""
        return len(self._rows) > 0

    def evaluate(self, *, start: bool) -> None:
        """Has the engine work out the next token's logits, and those after each draft."""
        reply = self._reply
        if not self.has_logits:
            self._drafts, tokens = reply.drafts, reply.tokens[:]
            tokens.extend(reply.drafts)
            shape = len(reply.drafts) + 1, self._model.plan.vocabulary_size
            self._rows = np.empty(shape, np.float32)
            self.evaluation.go_on(tokens, Outputs(self._rows))
        self._model.scheduler.set_limit(self.evaluation, len(self.evaluation.tokens), start=start)

    async def _processed(self, logits: NDArray[np.float32]) -> object:
        processor, tokens = self._processor, self._reply.tokens.tolist()
        position = len(tokens)

        def process() -> object:
            # A cancel abandons the thread, and the resume takes its result.
            with self._in_processor:
                if self._kept[0] != position:
                    self._kept = position, processor(tokens, logits.copy())
                return self._kept[1]

        if self._is_async:
            result = process()
        else:
            result = await anyio.to_thread.run_sync(
                process, abandon_on_cancel=True, limiter=self._own_thread
            )
        self._kept = -1, None
        return await result if inspect.isawaitable(result) else result

    async def draw(self, check: Callable[[], None]) -> None:
        """Adds one draw to the reply, or none if it raises. The evaluation must have ended."""
        reply, logits, isa = self._reply, self._rows[0], self._model.plan.isa
        result = await self._processed(logits)
        check()
        scores, guide = _checked(result, len(logits)), reply.guide
        while True:
            mask = None if guide is None else guide.masks((), 0)[0]
            draw = step.draw(isa, logits, scores, self._rules, reply.tokens, mask)
            if guide is None or not guide.redraws(draw.token):
                break
        drafts_left = self._drafts[len(self._drafts) + 1 - len(self._rows) :]
        if drafts_left == self._drafts and reply.started:
            draw.proposed, draw.seconds = self._drafts, self.evaluation.pass_seconds
        draw.drafted = drafts_left[:1] == (draw.token,)
        self._rows = self._rows[1 if draw.drafted else len(self._rows) :]
        reply.started = True
        reply.add_draws([draw])

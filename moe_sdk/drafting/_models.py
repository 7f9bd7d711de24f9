"""Drafters that run a model: a second one, or the target's own head.

Both draw with the target's settings and random numbers. So where their distribution is close to
the target's, they propose the very token that it draws, at any temperature.
"""

import dataclasses
import logging
import weakref
from collections.abc import Sequence

import numpy as np

from moe_sdk import sync
from moe_sdk._api.model import Model
from moe_sdk._base import validate
from moe_sdk._base.errors import MemoryBudgetError, UnsupportedModelError
from moe_sdk._base.validate import TokenArray
from moe_sdk._generation.speculation import Target, current_target
from moe_sdk._loader.resources import LoadedModel
from moe_sdk._native.protocol import Draw, DrawRules, HeadRequest
from moe_sdk._scheduler.request import PromptMeter, Request, Slot
from moe_sdk._types.sampling import DEFAULT_SAMPLING

_log = logging.getLogger(__name__)


def _same_vocabulary(first: LoadedModel, second: LoadedModel) -> bool:
    ours, theirs = first.assets.tokenizer, second.assets.tokenizer
    if ours is None or theirs is None:
        return first.plan.vocabulary_size == second.plan.vocabulary_size
    return ours._spells_like(theirs)


class _RunsAModel(validate.Sealed):
    def __init__(self, model: Model | sync.Model) -> None:
        self._given = model  # a sync model closes when it is dropped
        model = model._async if isinstance(model, sync.Model) else model
        if not isinstance(model, Model):
            raise TypeError(f"model must be a Model, not {type(model).__name__}")
        self._model = model._loaded
        self._checked: weakref.WeakSet[LoadedModel] = weakref.WeakSet([self._model])

    def _check_target(self, target: LoadedModel) -> None:
        if target not in self._checked and not _same_vocabulary(self._model, target):
            raise ValueError(
                f"{self._model.assets.place} has another vocabulary than {target.assets.place}, so "
                "it cannot draft for it; choose a smaller model of the same family"
            )
        self._checked.add(target)

    def _rules(self, target: Target | None) -> DrawRules:
        assets = self._model.assets
        if target is None:
            return DrawRules(
                sampling=dataclasses.replace(DEFAULT_SAMPLING, temperature=0, seed=0),
                reply_position=0,
                token_limit=assets.token_limit,
                top_logprobs=None,
                stop_tokens=assets.stop_tokens,
            )
        self._check_target(target.model)
        sampling = target.rules.sampling
        biases = (sampling.logit_bias or {}).items()
        known = {token: bias for token, bias in biases if token < assets.token_limit}
        return dataclasses.replace(
            target.rules,
            sampling=dataclasses.replace(sampling, logit_bias=known),
            token_limit=assets.token_limit,
            top_logprobs=None,
        )

    def _context(self, tokens: Sequence[int], limit: int) -> tuple[TokenArray, int]:
        """The ids, and as much of the limit as the model's context has room for."""
        self._model.native.check_open()
        ids = validate.token_ids("tokens", tokens, 2**31)
        # The two models may pad their vocabularies to different sizes.
        fits = ids and np.frombuffer(ids, np.int32).max() < self._model.plan.vocabulary_size
        return ids, min(limit, self._model.plan.context_length - len(ids)) if fits else 0

    async def _evaluate(
        self, slot: Slot, tokens: TokenArray, rules: DrawRules | None, count: int
    ) -> list[Draw]:
        """A draft is not worth waiting for memory, or taking it from a session."""
        request = Request(
            slot=slot,
            tokens=tokens,
            prompt=PromptMeter(len(tokens)),
            reply_position=len(tokens),
            rules=rules,
            optional=True,
        )
        await self._model.scheduler.complete(request, len(tokens) + count - 1)
        if request.error is not None and not isinstance(request.error, MemoryBudgetError):
            raise request.error
        return list(request.draws)


class ModelDrafter(_RunsAModel):
    """Proposes what a second, faster model would write. It must have the same vocabulary.

    Load both in one Runtime, so that they share threads. It may serve many sessions at once.
    """

    async def propose(self, tokens: Sequence[int], limit: int) -> Sequence[int]:
        target = current_target.get()
        rules, (ids, count) = self._rules(target), self._context(tokens, limit)
        if count < 1:
            return []
        # Its state is left behind after each draft, and found again as a prefix for the next.
        slot = Slot(priority=target.slot.priority if target else 0)
        try:
            return [draw.token for draw in await self._evaluate(slot, ids, rules, count)]
        finally:
            self._model.scheduler.cache.close(slot)


class HeadDrafter(_RunsAModel):
    """Proposes what the model's draft head predicts: its own, or one that was loaded with it. It
    may serve many sessions at once, and they then share the head's passes.

    A head that rates its own drafts stops at the first whose chance is below `min_confidence`.
    """

    def __init__(self, model: Model | sync.Model, *, min_confidence: float = 0.5) -> None:
        super().__init__(model)
        self._min_confidence = validate.number("min_confidence", min_confidence, 0, 1)
        if model.plan.draft_head is None:
            raise UnsupportedModelError(f"the model has no draft head: {self._model.why_no_head}")

    async def propose(self, tokens: Sequence[int], limit: int) -> Sequence[int]:
        target = current_target.get()
        rules, (ids, count) = self._rules(target), self._context(tokens, limit)
        request = HeadRequest(
            tokens=ids, count=count, rules=rules, least_chance=self._min_confidence
        )
        return [draw.token for draw in await self._draft(request, target)]

    async def _draft(self, request: HeadRequest, target: Target | None) -> list[Draw]:
        model, ids = self._model, request.tokens
        if request.count < 1 or len(ids) < 2:
            return []
        if target is not None and target.model is model:
            return await self._run_head(target.slot, request)
        slot = Slot()
        try:
            await self._evaluate(slot, ids[:-1], None, 1)
            return await self._run_head(slot, request)
        finally:
            model.scheduler.cache.close(slot)

    async def _run_head(self, slot: Slot, request: HeadRequest) -> list[Draw]:
        try:
            return await self._model.head_queue.draft(slot, request)
        except MemoryBudgetError as error:
            _log.debug("the draft head has no memory: %s", error)
            self._model.memory.evict_unused(1, idle_too=False)
            return []

"""A loaded model: the source of sessions and of logits."""

import copy
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_sdk._api.experts import Experts
from moe_sdk._api.session import Overflow, Session
from moe_sdk._base import validate
from moe_sdk._conversation.history import History
from moe_sdk._generation import readouts
from moe_sdk._generation.generator import Generator
from moe_sdk._loader.resources import LoadedModel
from moe_sdk._planner.plan import Plan
from moe_sdk._saved import transfer
from moe_sdk._scheduler.request import Slot
from moe_sdk._text.messages import Reasoning
from moe_sdk._text.tokenizer import Tokenizer
from moe_sdk._text.tools import ToolLike
from moe_sdk._types.sampling import Sampling, checked_sampling


@dataclass(frozen=True, kw_only=True, slots=True)
class ModelStats:
    steps: int
    """Forward passes that were completed, whatever their number of tokens and sessions."""
    expert_hits: int
    """Times that a layer of a step found an Expert in memory, with no read made for it."""
    expert_misses: int
    """Times that it did not. A read that the look-ahead started early is still a miss."""
    prefetches_used: int
    """Experts read ahead of need, by the look-ahead or the application, and then needed."""
    prefetches_wasted: int
    """Experts read ahead that were guessed wrongly, or evicted before any use."""
    bytes_read: int
    """From the model's files, the load included."""
    read_wait_seconds: float
    """How long steps had nothing to do but wait for reads."""
    resident_bytes: int
    """The model's share of the memory budget."""
    cached_expert_bytes: int
    """The part of that which holds Experts."""
    state_bytes: int
    """The part that holds sequence state, that of closed sessions included."""
    device_hits: int
    """Times that a layer of a step ran an Expert on a device. These are neither hits nor misses."""
    device_uploads: int
    """Experts that were copied to a device."""
    device_upload_bytes: int
    device_expert_bytes: int
    """The size of the Experts that devices hold now."""
    device_attention_tokens: int
    """Tokens that attended on a device, counted once for each layer."""
    device_submissions: int
    """Submissions made for steps. Uploads of Experts are not counted."""
    device_waits: int
    device_wait_seconds: float
    """How long steps had nothing to do but wait for a device."""
    device_error: str | None
    """Why a device failed, if one has. The CPU does its work from then on."""


class Model(validate.Sealed):
    """`load` and `Runtime.load` make one. It lives until `aclose` or the end of its Runtime."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._experts = Experts(loaded)
        # This one outlives the model, while sessions that are kept hold no vocabulary.
        self._tokenizer = copy.copy(loaded.assets.tokenizer)
        self._close_runtime: Callable[[], Awaitable[None]] | None = None
        """Set if the Runtime is this model's own."""

    def __repr__(self) -> str:
        plan = self.plan
        facts = ["/".join(plan.formats[:2]), f"context of {plan.context_length}", plan.backend]
        facts += ["closed"] * self.closed
        source = os.fspath(self._loaded.source)
        return f"<moe_sdk.Model {source!r}: {plan.family}, {', '.join(facts)}>"

    @property
    def closed(self) -> bool:
        return not self._loaded.native.is_open

    @property
    def experts(self) -> Experts:
        return self._experts

    @property
    def plan(self) -> Plan:
        return self._loaded.plan

    @property
    def tokenizer(self) -> Tokenizer | None:
        """None for a checkpoint without one, where token ids still work."""
        return self._tokenizer

    def stats(self) -> ModelStats:
        return ModelStats(**self._loaded.native.statistics())

    def session(
        self,
        *,
        system: str | None = None,
        tools: Iterable[ToolLike] | None = (),
        sampling: Sampling | None = None,
        reasoning: Reasoning = None,
        priority: int = 0,
        overflow: Overflow = "error",
        template_variables: Mapping[str, Any] | None = None,
    ) -> Session:
        """A new session. It costs nothing until used, and shares steps and prefixes with others."""
        self._loaded.native.check_open()
        self._loaded.assets.check_has_head()
        generator = Generator(self._loaded, History.empty(self._loaded.assets), Slot())
        session = Session(generator, checked_sampling(sampling, self.plan.vocabulary_size))
        session.tools, session.reasoning, session.priority = tools, reasoning, priority
        session.overflow, session.template_variables = overflow, template_variables
        if system is not None:
            session.add("system", validate.text("system", system))
        return session

    async def restore(self, path: str | os.PathLike[str], *, strict: bool = True) -> Session:
        """Opens what `Session.save` wrote. State that this model cannot use as it is, or has no
        room for, is rebuilt from the tokens when it is next needed.

        Unless `strict`, it also takes the history of another model, or one beyond the context.
        """
        source, slot = validate.path("path", path), Slot()
        self._loaded.native.check_open()
        self._loaded.assets.check_has_head()
        strict = validate.flag("strict", strict)
        record = await transfer.restore(self._loaded, source, slot, strict=strict)
        slot.priority = record.priority
        return Session(Generator(self._loaded, record.history, slot), record.sampling)

    async def logits(self, ids: Iterable[int], *, start: int = 0) -> NDArray[np.float32]:
        """The logits of `ids` from `start` on: the row for token `i` predicts token `i + 1`.

        The array is outside the memory budget. Cancelled, the work is dropped.
        """
        tokens = validate.token_ids("ids", ids, self.plan.vocabulary_size)
        if not tokens:
            raise ValueError("ids must not be empty")
        start = validate.integer("start", start, 0, len(tokens) - 1)
        self._loaded.assets.check_has_head()
        return await readouts.logits(self._loaded, tokens, start)

    async def embed(self, texts: Iterable[str | Iterable[int]]) -> NDArray[np.float32]:
        """A row of length 1 for each text, pooled as the checkpoint says, or else from its last
        token. The texts share steps. Cancelled, the work is dropped."""
        self._loaded.native.check_open()
        return await readouts.embeddings(self._loaded, texts)

    async def aclose(self) -> None:
        """Frees the model; tasks that wait on it get ClosedError. Cancelled, it still closes."""
        if (engine := self._loaded.native.engine).is_open:
            engine.check_open()
        self._loaded.close()
        if self._close_runtime is None and engine.is_open:
            await self._loaded.memory.finish_writes()
        await (self._close_runtime or engine.flush)()

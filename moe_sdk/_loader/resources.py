"""What the sessions of a loaded model share."""

from dataclasses import dataclass
from typing import Any, Protocol

from moe_sdk._base.errors import ClosedError
from moe_sdk._guidance.grammars import Grammars
from moe_sdk._loader.fingerprint import Identity
from moe_sdk._native.model import NativeModel
from moe_sdk._planner.plan import Plan
from moe_sdk._scheduler.expert_prefetch import ExpertPrefetcher
from moe_sdk._scheduler.head_queue import HeadQueue
from moe_sdk._scheduler.memory import Memory
from moe_sdk._scheduler.request import MaskSource
from moe_sdk._scheduler.scheduler import Scheduler
from moe_sdk._text.assets import TextAssets
from moe_sdk._types.load_options import Source


class Script(Protocol):
    """Dictates a model's replies, for tests."""

    def assign(self, reply: Any) -> None:
        """Gives a reply the next line, unless it has one."""

    def give_back(self, reply: Any) -> None:
        """For a reply whose prompt was refused."""

    def guide(self, reply: Any, drawn: list[int], guide: MaskSource | None) -> MaskSource:
        """For a reply that has drawn these tokens, and that `guide` would guide."""


@dataclass(kw_only=True, eq=False)
class LoadedModel:
    native: NativeModel
    memory: Memory
    scheduler: Scheduler
    head_queue: HeadQueue
    prefetcher: ExpertPrefetcher
    assets: TextAssets
    grammars: Grammars
    identity: Identity
    plan: Plan
    context_length_with_q8: int
    why_no_head: str
    experts_by_layer: tuple[int, ...]
    """How many Experts each layer has."""
    hidden_size: int
    source: Source
    script: Script | None = None

    def q8_remedy(self, context_length: int) -> str:
        """Ends the message about a context that the budget has kept shorter than this."""
        fits = context_length <= self.context_length_with_q8
        return f'; with kv_dtype="q8" it would hold {self.context_length_with_q8}' * fits

    def close(self) -> None:
        if self.native.engine.is_inherited:
            return
        error = ClosedError("the model was closed")
        self.scheduler.close(error)
        self.prefetcher.fail_all(error)
        self.native.close()
        self.grammars.close()
        if self.assets.tokenizer is not None:
            self.assets.tokenizer._release()
        self.memory.sync()

"""What the sessions of a loaded model share."""

from dataclasses import dataclass

from moe_sdk._base.errors import ClosedError
from moe_sdk._guidance.grammars import Grammars
from moe_sdk._loader.fingerprint import Identity
from moe_sdk._native.engine import Core
from moe_sdk._native.model import NativeModel
from moe_sdk._planner.plan import Plan
from moe_sdk._scheduler.expert_prefetch import Residency
from moe_sdk._scheduler.memory import Pressure
from moe_sdk._scheduler.scheduler import Scheduler
from moe_sdk._text.assets import TextAssets


@dataclass(frozen=True, kw_only=True, eq=False)
class LoadedModel:
    core: Core
    native: NativeModel
    pressure: Pressure
    scheduler: Scheduler
    residency: Residency
    assets: TextAssets
    grammars: Grammars
    identity: Identity
    plan: Plan
    why_no_head: str
    experts_by_layer: tuple[int, ...]
    """How many each layer has."""

    def close(self) -> None:
        if self.native.is_inherited:
            return
        error = ClosedError("the model was closed")
        self.scheduler.close(error)
        self.residency.fail_all(error)
        self.native.close()
        self.grammars.close()
        self.pressure.on_freed()
        self.pressure.settle()

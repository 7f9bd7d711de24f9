"""What the sessions of a loaded model share."""

from dataclasses import dataclass

from moe_sdk._compiler.plan import Plan
from moe_sdk._engine.core import Core
from moe_sdk._engine.native_model import NativeModel
from moe_sdk._engine.pressure import Pressure
from moe_sdk._engine.residency import Residency
from moe_sdk._engine.scheduler import Scheduler
from moe_sdk._errors import ClosedError
from moe_sdk._guidance.grammars import Grammars
from moe_sdk._identity import Identity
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

"""Loads a model, and holds what its sessions share."""

import os
from dataclasses import dataclass
from pathlib import Path

import anyio.to_thread

from moe_sdk._checkpoints import hub
from moe_sdk._checkpoints.source import HubSource, open_checkpoint, parse_source
from moe_sdk._compiler.adapters import describe
from moe_sdk._compiler.binding import Program, bind
from moe_sdk._compiler.plan import Plan, make_plan
from moe_sdk._engine.core import Core
from moe_sdk._engine.native_model import NativeModel
from moe_sdk._engine.scheduler import Scheduler
from moe_sdk._errors import ClosedError
from moe_sdk._progress import ProgressCallback
from moe_sdk._text.assets import TextAssets, read_assets
from moe_sdk.ir import Adapter


@dataclass(frozen=True, kw_only=True, eq=False)
class LoadedModel:
    core: Core
    native: NativeModel
    scheduler: Scheduler
    assets: TextAssets
    plan: Plan

    def close(self) -> None:
        self.scheduler.fail_all(ClosedError("the model was closed"))
        self.native.close()


def _compile(path: Path, adapter: Adapter | None) -> tuple[Program, TextAssets]:
    checkpoint = open_checkpoint(path)
    model = describe(checkpoint, adapter)
    return bind(model, checkpoint), read_assets(checkpoint, model)


async def load_model(
    core: Core,
    source: str | os.PathLike[str],
    *,
    context_length: int | None,
    kv_dtype: str,
    adapter: Adapter | None,
    on_progress: ProgressCallback | None,
) -> LoadedModel:
    place = await anyio.to_thread.run_sync(parse_source, source, abandon_on_cancel=True)
    path = await hub.download(place, on_progress) if isinstance(place, HubSource) else place
    program, assets = await anyio.to_thread.run_sync(
        _compile, path, adapter, abandon_on_cancel=True
    )
    native = await NativeModel.describe(core, program, kv_dtype)
    try:
        await core.flush()  # memory that is on its way back counts as free
        plan = make_plan(
            program,
            native.footprint,
            core.resources(),
            tokenizer_bytes=assets.tokenizer._memory_bytes if assets.tokenizer else 0,
            kv_dtype=kv_dtype,
            context_length=context_length,
        )
        await native.load(plan.tokenizer_bytes, on_progress)
        core.check_open()
    except BaseException:
        native.close()
        raise
    return LoadedModel(
        core=core, native=native, scheduler=Scheduler(native), assets=assets, plan=plan
    )

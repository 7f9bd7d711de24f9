"""Plans and loads a model, and holds what its sessions share."""

import dataclasses
import functools
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio.abc
import anyio.to_thread

from moe_sdk import _hardware
from moe_sdk._checkpoints import hub
from moe_sdk._checkpoints.checkpoint import Checkpoint
from moe_sdk._checkpoints.source import Place, open_checkpoint
from moe_sdk._compiler.adapters import describe
from moe_sdk._compiler.binding import Program, bind
from moe_sdk._compiler.placement import Placement, Wishes, format_size, place
from moe_sdk._compiler.plan import Plan, Resources, make_plan
from moe_sdk._engine.core import Core, instruction_sets
from moe_sdk._engine.native_model import NativeModel
from moe_sdk._engine.pressure import Pressure
from moe_sdk._engine.residency import Residency
from moe_sdk._engine.scheduler import Scheduler
from moe_sdk._errors import ClosedError, MemoryBudgetError
from moe_sdk._load_options import LoadOptions
from moe_sdk._progress import ProgressCallback
from moe_sdk._saved.identity import Identity, identify
from moe_sdk._sidecar.reader import Sidecar, open_sidecar
from moe_sdk._text.assets import TextAssets, read_assets


@dataclass(frozen=True, kw_only=True, eq=False)
class LoadedModel:
    core: Core
    native: NativeModel
    pressure: Pressure
    scheduler: Scheduler
    residency: Residency
    assets: TextAssets
    identity: Identity
    plan: Plan
    experts_by_layer: tuple[int, ...]
    """How many each layer has."""

    def close(self) -> None:
        error = ClosedError("the model was closed")
        self.scheduler.close(error)
        self.residency.fail_all(error)
        self.native.close()
        self.pressure.on_freed()
        self.pressure.settle()


@dataclass(frozen=True, kw_only=True, slots=True)
class _Planned:
    checkpoint: Checkpoint
    program: Program
    sidecar: Sidecar | None
    assets: TextAssets
    native: NativeModel
    placement: Placement
    plan: Plan


def _compile(
    where: Place, options: LoadOptions
) -> tuple[Checkpoint, Program, Sidecar | None, TextAssets]:
    checkpoint = open_checkpoint(where.path, where.opened)
    model = describe(checkpoint, options.adapter)
    if options.context_length is not None and options.context_length > model.context_length:
        raise ValueError(
            f"context_length is {options.context_length}, but the model was made for at most "
            f"{model.context_length} tokens"
        )
    program = bind(model, checkpoint)
    sidecar = open_sidecar(program, options.sidecar)
    assets = read_assets(checkpoint, model)
    return checkpoint, sidecar.program if sidecar else program, sidecar, assets


async def _free_bytes(core: Core, pressure: Pressure, fit: Callable[[int], Placement]) -> int:
    """Of the budget. Other models' unused state is given up if the plan would be worse for it."""
    await core.flush()  # memory that is on its way back counts as free
    free_bytes = core.free_bytes()
    now, best = fit(free_bytes), fit(free_bytes + pressure.state_bytes())
    is_worse = (now.on_demand, now.context_length) != (best.on_demand, best.context_length)
    if is_worse or now.least_budget_bytes > free_bytes:
        pressure.evict_unused()
        await core.flush()
    return core.free_bytes()


@asynccontextmanager
async def _planned(
    core: Core, pressure: Pressure, where: Place, options: LoadOptions
) -> AsyncIterator[_Planned]:
    """Closes the native model if the body raises."""
    checkpoint, program, sidecar, assets = await anyio.to_thread.run_sync(
        _compile, where, options, abandon_on_cancel=True
    )
    native = await NativeModel.describe(core, program, options.kv_dtype)
    try:
        hardware = await anyio.to_thread.run_sync(_hardware.survey, instruction_sets())
        wishes = Wishes(
            experts=options.experts,
            cache_bytes=options.expert_cache_bytes,
            context_length=options.context_length,
            longest_context=program.model.context_length,
            host_bytes=assets.tokenizer._memory_bytes if assets.tokenizer else 0,
        )
        footprint = native.footprint
        fit = functools.partial(place, footprint, wishes)
        budget_bytes = await _free_bytes(core, pressure, fit)
        resources = Resources(
            hardware=hardware, isa=core.isa, threads=core.threads, budget_bytes=budget_bytes
        )
        placement = fit(budget_bytes)
        plan = make_plan(
            program, footprint, placement, resources, options, tokenizer_bytes=wishes.host_bytes
        )
        yield _Planned(
            checkpoint=checkpoint,
            program=program,
            sidecar=sidecar,
            assets=assets,
            native=native,
            placement=placement,
            plan=plan,
        )
    except BaseException:
        native.close()
        raise


async def plan_model(core: Core, pressure: Pressure, options: LoadOptions) -> Plan:
    where = await hub.locate(options.source, None, headers_only=True)
    async with _planned(core, pressure, where, options) as planned:
        planned.native.close()
        return planned.plan


def _refuse(planned: _Planned, options: LoadOptions) -> MemoryBudgetError:
    plan = planned.plan
    remedies = ["raise memory="]
    if options.experts == "eager" and plan.expert_bytes:
        remedies.append("let experts='auto' read Experts on demand")
    if options.expert_cache is not None:
        remedies.append("lower expert_cache")
    if options.context_length is not None:
        remedies.append("lower context_length")
    return MemoryBudgetError(
        f"{planned.program.config_file}: the model needs at least {plan.least_budget_bytes} bytes "
        f"({format_size(plan.least_budget_bytes)}) for a context of {plan.context_length} tokens, "
        f"and the budget has {format_size(plan.budget_bytes)}; {', '.join(remedies)}, or choose a "
        "smaller quantization"
    )


def _identify(planned: _Planned) -> Identity:
    plan, sidecar = planned.plan, planned.sidecar
    encoding = sidecar.layout.encoding if sidecar else "lossless"
    return identify(planned.checkpoint, planned.program.model, plan.isa, plan.kv_dtype, encoding)


async def load_model(
    core: Core,
    pressure: Pressure,
    tasks: anyio.abc.TaskGroup,
    options: LoadOptions,
    on_progress: ProgressCallback | None,
) -> LoadedModel:
    where = await hub.locate(options.source, on_progress)
    async with _planned(core, pressure, where, options) as planned:
        native, plan = planned.native, planned.plan
        if not plan.fits:
            raise _refuse(planned, options)
        if planned.sidecar is not None:
            await planned.sidecar.verify(on_progress)
        may_borrow = options.expert_cache is None
        io = await native.load(plan, planned.placement, on_progress, may_borrow=may_borrow)
        identity = await anyio.to_thread.run_sync(_identify, planned, abandon_on_cancel=True)
        core.check_open()

    mixtures = planned.program.mixtures()
    counts = tuple(len(mixtures[n].experts) if n in mixtures else 0 for n in range(plan.layers))
    borrowable_bytes = native.footprint.full_cache_bytes - planned.placement.own_cache_bytes
    return LoadedModel(
        core=core,
        native=native,
        pressure=pressure,
        scheduler=Scheduler(
            native,
            pressure,
            step_tokens=plan.step_tokens,
            borrowable_bytes=borrowable_bytes if may_borrow and planned.placement.on_demand else 0,
        ),
        residency=Residency(native, tasks),
        assets=planned.assets,
        identity=identity,
        plan=dataclasses.replace(plan, io=io),
        experts_by_layer=counts,
    )

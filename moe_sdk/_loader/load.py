"""Fits a compiled model to the budget and the devices, and loads it."""

import dataclasses
import functools
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import anyio.abc
import anyio.to_thread

from moe_sdk._base import hardware
from moe_sdk._base.concurrency import Clock, in_daemon_thread
from moe_sdk._base.errors import (
    BackendError,
    MemoryBudgetError,
    ModelFileError,
    UnsupportedModelError,
)
from moe_sdk._base.progress import ProgressCallback
from moe_sdk._compiler import heads
from moe_sdk._compiler.binding import Program
from moe_sdk._guidance.grammars import Grammars, check_can_constrain, table_bytes
from moe_sdk._loader.fingerprint import Identity, file_times, identify, weights_digest
from moe_sdk._loader.fit import make_fitter
from moe_sdk._loader.resolve import Compiled, Places, compile_model, fetch_weights, locate
from moe_sdk._loader.resources import LoadedModel
from moe_sdk._loader.speeds import measure_forecast
from moe_sdk._native.devices import Devices
from moe_sdk._native.engine import Engine, instruction_sets
from moe_sdk._native.model import NativeModel
from moe_sdk._planner.devices import Offload
from moe_sdk._planner.forecast import Forecast
from moe_sdk._planner.placement import Placement, PlacementOptions, format_size, place
from moe_sdk._planner.plan import Plan, Resources, make_plan
from moe_sdk._prefix_cache.folder import Folder
from moe_sdk._prefix_cache.prefixes import Prefixes
from moe_sdk._prefix_cache.transfer import PrefixCache
from moe_sdk._scheduler.admission import Admission
from moe_sdk._scheduler.expert_prefetch import ExpertPrefetcher
from moe_sdk._scheduler.head_queue import HeadQueue
from moe_sdk._scheduler.memory import Memory
from moe_sdk._scheduler.scheduler import Scheduler
from moe_sdk._scheduler.sequence_cache import SequenceCache
from moe_sdk._types.load_options import LoadOptions

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True, slots=True)
class Host:
    """What the models of a Runtime share."""

    engine: Engine
    clock: Clock
    memory: Memory
    devices: Devices
    tasks: anyio.abc.TaskGroup


@dataclass(frozen=True, kw_only=True, slots=True)
class _Planned:
    compiled: Compiled
    native: NativeModel
    placement: Placement
    offload: Offload
    plan: Plan
    context_length_with_q8: int
    """What the budget would hold with that `kv_dtype`, if it does not hold all that is wanted."""


async def _described(
    engine: Engine, places: Places, options: LoadOptions
) -> tuple[Compiled, NativeModel]:
    compiled = await compile_model(places, options)
    try:
        return compiled, await NativeModel.describe(engine, compiled.program, options.kv_dtype)
    except (ModelFileError, UnsupportedModelError) as error:
        if options.draft_head != "auto" or compiled.program.model.draft_head is None:
            raise
        program = heads.leaving_out(compiled.program, error)
    compiled = dataclasses.replace(compiled, program=program, head_checkpoint=None)
    return compiled, await NativeModel.describe(engine, program, options.kv_dtype)


async def _free_bytes(engine: Engine, memory: Memory, fit: Callable[[int], Placement]) -> int:
    """What the budget has left. Unused state is evicted if the plan would be worse for it."""
    await memory.finish_writes()
    await engine.flush()  # memory that is on its way back counts as free
    free_bytes = engine.free_bytes()
    now, best = fit(free_bytes), fit(free_bytes + memory.state_bytes())
    is_worse = (now.on_demand, now.context_length) != (best.on_demand, best.context_length)
    if is_worse or now.least_budget_bytes > free_bytes:
        memory.evict_unused()
        await memory.finish_writes()
        await engine.flush()
    return engine.free_bytes()


async def _context_length_with_q8(
    engine: Engine, program: Program, wanted: PlacementOptions, budget_bytes: int
) -> int:
    try:
        native = await NativeModel.describe(engine, program, "q8")
    except UnsupportedModelError:
        return 0
    native.close()
    placement = place(native.footprint, wanted, budget_bytes)
    return placement.context_length if placement.least_budget_bytes <= budget_bytes else 0


@asynccontextmanager
async def _planned(
    host: Host, options: LoadOptions, described: tuple[Compiled, NativeModel]
) -> AsyncIterator[_Planned]:
    """Closes the native model if the body raises."""
    engine, (compiled, native) = host.engine, described
    program, assets = compiled.program, compiled.assets
    try:
        machine = await anyio.to_thread.run_sync(hardware.survey, instruction_sets())
        if options.structured_output:
            check_can_constrain(assets)
        tokenizer_bytes = assets.tokenizer._memory_bytes if assets.tokenizer else 0
        mixtures = program.mixtures().values()
        wanted = PlacementOptions(
            experts=options.experts,
            cache_bytes=options.expert_cache_bytes,
            context_length=options.context_length,
            longest_context=program.model.context_length,
            host_bytes=tokenizer_bytes + table_bytes(assets) * options.structured_output,
            threads=engine.threads,
            sparsity=max((len(each.experts) / each.top_k for each in mixtures), default=1),
        )
        fitter = await make_fitter(program, native, wanted, host.devices)
        budget_bytes = await _free_bytes(engine, host.memory, fitter.on_host)
        placement, offload = fitter.fit(budget_bytes)
        host.devices.reserve(native, offload)
        resources = Resources(
            hardware=machine,
            isa=engine.isa,
            threads=engine.threads,
            budget_bytes=budget_bytes,
            offload=offload,
        )
        plan = make_plan(
            program,
            native.footprint,
            placement,
            resources,
            options,
            tokenizer_bytes=wanted.host_bytes,
        )
        plan = dataclasses.replace(plan, draft_heads_seen=compiled.heads_seen)
        with_q8 = 0
        is_whole = plan.fits and plan.context_length >= (
            options.context_length or wanted.longest_context
        )
        if not is_whole and options.kv_dtype != "q8":
            with_q8 = await _context_length_with_q8(engine, program, wanted, budget_bytes)
        yield _Planned(
            compiled=compiled,
            native=native,
            placement=placement,
            offload=offload,
            plan=plan,
            context_length_with_q8=with_q8,
        )
    except BaseException:
        native.close()
        raise


async def _planned_only(host: Host, options: LoadOptions) -> _Planned:
    """Its native model is closed again."""
    described = await _described(host.engine, await locate(options, None), options)
    async with _planned(host, options, described) as planned:
        planned.native.close()
        return planned


async def plan_model(host: Host, options: LoadOptions) -> Plan:
    return (await _planned_only(host, options)).plan


async def forecast_model(host: Host, options: LoadOptions) -> tuple[Plan, Forecast | None]:
    planned = await _planned_only(host, options)
    program, state_bytes = planned.compiled.program, planned.native.footprint.snapshot_bytes
    return planned.plan, await measure_forecast(
        host.engine, program, planned.plan, state_bytes=state_bytes
    )


def _refuse(planned: _Planned, options: LoadOptions) -> MemoryBudgetError:
    plan = planned.plan
    remedies = ["raise memory="]
    if planned.context_length_with_q8:
        remedies.append('pass kv_dtype="q8"')
    if options.experts == "eager" and plan.expert_bytes:
        remedies.append("let experts='auto' read Experts on demand")
    if options.expert_cache is not None:
        remedies.append("lower expert_cache")
    if plan.draft_head is not None:
        remedies.append("pass draft_head=None")
    if options.context_length is not None:
        remedies.append("lower context_length")
    file = planned.compiled.program.config_file
    return MemoryBudgetError(
        f"{file}: the model needs at least {plan.least_budget_bytes} bytes "
        f"({format_size(plan.least_budget_bytes)}) for a context of {plan.context_length} tokens, "
        f"and the budget has {format_size(plan.budget_bytes)}; {', '.join(remedies)}, or choose a "
        "smaller quantization"
    )


def _check_can_run(host: Host, planned: _Planned, options: LoadOptions) -> None:
    if not (plan := planned.plan).fits:
        raise _refuse(planned, options)
    if host.devices.required and not plan.devices:
        raise BackendError(
            f"no Vulkan device can take this model ({'; '.join(plan.device_notes)}); "
            "backend='auto' uses the CPU in that case"
        )


def _identify(compiled: Compiled, plan: Plan) -> Identity:
    encoding = compiled.sidecar.layout.encoding if compiled.sidecar else "lossless"
    head = weights_digest(compiled.head_checkpoint) if compiled.head_checkpoint else ""
    choices = (plan.backend, plan.isa, plan.kv_dtype, encoding, head)
    return identify(compiled.checkpoint, compiled.program.model, *choices)


def _admission(planned: _Planned) -> Admission | None:
    if not planned.offload.pools:
        return None
    return Admission(
        planned.offload.pools,
        key_count=planned.native.footprint.expert_count,
        uses_per_token=sum(each.top_k for each in planned.compiled.program.mixtures().values()),
        fills_ahead=not planned.placement.on_demand,
    )


async def _charge_tables(native: NativeModel, memory: Memory, size_bytes: int) -> None:
    await memory.make_room(size_bytes)
    try:
        await native.charge(size_bytes)
    except MemoryBudgetError:
        raise MemoryBudgetError(
            f"the budget has no {format_size(size_bytes)} left for grammar tables; load the "
            "model with structured_output=True, which plans for them, or with more memory"
        ) from None


async def _prefix_folder(options: LoadOptions) -> Folder | None:
    if options.prefix_cache is None:
        return None
    folder = Folder(Path(options.prefix_cache), int(options.prefix_cache_size))
    await in_daemon_thread(folder.open)
    return folder


async def load_model(
    host: Host, options: LoadOptions, on_progress: ProgressCallback | None
) -> LoadedModel:
    places = await locate(options, on_progress)
    if not places.are_local:
        described = await _described(host.engine, places, options)
        async with _planned(host, options, described) as planned:
            _check_can_run(host, planned, options)
            planned.native.close()
        if planned.compiled.head_checkpoint is None:
            places = Places(places.model, None)
        places = await fetch_weights(places, on_progress)
    try:
        return await _load(host, places, options, on_progress)
    except BackendError as error:
        if not host.devices.only_if_faster:
            raise
        _log.warning("the model is loaded on the CPU alone: %s", error)
        none = Devices("cpu", None)
        none.notes.append(str(error))
    # From the start, so that the plan gives the host what the devices would have taken.
    return await _load(dataclasses.replace(host, devices=none), places, options, on_progress)


async def _load(
    host: Host, places: Places, options: LoadOptions, on_progress: ProgressCallback | None
) -> LoadedModel:
    engine, memory = host.engine, host.memory
    folder = await _prefix_folder(options)
    described = await _described(engine, places, options)
    async with _planned(host, options, described) as planned:
        native, plan = planned.native, planned.plan
        _check_can_run(host, planned, options)
        # Before the weights are read, in case their files are replaced meanwhile.
        checkpoint = planned.compiled.checkpoint
        times = await in_daemon_thread(lambda: file_times(checkpoint)) if folder else []
        if planned.compiled.sidecar is not None:
            await planned.compiled.sidecar.verify(on_progress)
        may_borrow = options.expert_cache is None
        io = await native.load(
            plan, planned.placement, planned.offload, on_progress, may_borrow=may_borrow
        )
        plan = dataclasses.replace(plan, io=io)
        identity = await in_daemon_thread(lambda: _identify(planned.compiled, plan))
        disk = None
        if folder is not None:
            key = f"{identity.weights} {identity.state} {times}"
            disk = PrefixCache(Prefixes(folder, key, native.footprint), native, memory, host.tasks)
        charge = functools.partial(_charge_tables, native, memory)
        grammars = Grammars(planned.compiled.assets, None if options.structured_output else charge)
        if options.structured_output:
            await grammars.tables()
        engine.check_open()

    mixtures = planned.compiled.program.mixtures()
    counts = tuple(len(mixtures[n].experts) if n in mixtures else 0 for n in range(plan.layers))
    borrowable_bytes = native.footprint.full_cache_bytes - planned.placement.own_cache_bytes
    prefetcher = ExpertPrefetcher(native, host.tasks, _admission(planned))
    prefetcher.review_soon()
    cache = SequenceCache(
        native,
        step_tokens=plan.step_tokens,
        borrowable_bytes=borrowable_bytes if may_borrow and planned.placement.on_demand else 0,
        disk=disk,
    )
    _log.info("loaded %s\n%s", planned.compiled.program.config_file, plan)
    scheduler = Scheduler(engine, host.clock, memory, cache, prefetcher.review_soon)
    return LoadedModel(
        native=native,
        memory=memory,
        scheduler=scheduler,
        head_queue=HeadQueue(native.draft, host.clock, scheduler),
        prefetcher=prefetcher,
        assets=planned.compiled.assets,
        grammars=grammars,
        identity=identity,
        plan=plan,
        context_length_with_q8=planned.context_length_with_q8,
        why_no_head=planned.compiled.program.why_no_head,
        experts_by_layer=counts,
        source=options.source,
        hidden_size=planned.compiled.program.model.hidden_size,
    )

"""Fits a model to the host and to the devices together."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from moe_sdk._compiler.binding import Program
from moe_sdk._native.devices import Devices
from moe_sdk._native.model import NativeModel
from moe_sdk._planner.devices import ModelNeeds, Offload
from moe_sdk._planner.offload import OffloadOptions, plan_offload, streamed_tokens
from moe_sdk._planner.placement import Footprint, Placement, PlacementOptions, place

# Longer steps may take this much of a device's memory.
_SHARE_FOR_LONGER_STEPS = 1 / 16


def _with_steps(footprint: Footprint, allows: Callable[[int], bool]) -> Footprint:
    shortest = min(footprint.scratch_bytes)
    kept = {n: size for n, size in footprint.scratch_bytes.items() if n == shortest or allows(n)}
    return dataclasses.replace(footprint, scratch_bytes=kept)


@dataclass(frozen=True, kw_only=True, slots=True)
class Fitter:
    footprint: Footprint
    wanted: PlacementOptions
    devices: Devices
    needs: dict[int, ModelNeeds]
    """For each length of step; empty without devices."""
    top_k: int

    def on_host(self, budget_bytes: int) -> Placement:
        return place(self.footprint, self.wanted, budget_bytes)

    def fit(self, budget_bytes: int) -> tuple[Placement, Offload]:
        """Devices take only what the host can spare, so they never make a budget too small."""
        devices, notes = self.devices.available(), self.devices.notes
        alone = self.on_host(budget_bytes)
        if not devices:
            return alone, Offload(notes=notes)
        most_bytes = min(
            min(device.largest_buffer_bytes, device.free_bytes * _SHARE_FOR_LONGER_STEPS)
            for device in devices
        )
        footprint = _with_steps(self.footprint, lambda n: self.needs[n].scratch_bytes <= most_bytes)
        streams = footprint.expert_bytes > 0 and any(map(streamed_tokens, devices))
        wanted = dataclasses.replace(self.wanted, streams_experts=streams)
        first = place(footprint, wanted, budget_bytes)
        options = OffloadOptions(
            only_if_faster=self.devices.only_if_faster,
            cache_bytes=self.devices.free_cache_bytes(),
            host_bytes=first.spare_bytes,
            context_length=first.context_length,
            context_is_given=wanted.context_length is not None,
            page_tokens=footprint.page_tokens,
            on_demand=first.on_demand,
            top_k=self.top_k,
        )
        result = plan_offload(devices, self.needs[first.step_tokens], options)
        result = dataclasses.replace(result, notes=[*notes, *result.notes])
        if not result.shares:
            return alone, result
        wanted = dataclasses.replace(
            wanted,
            experts="on_demand" if first.on_demand else "eager",
            host_bytes=self.wanted.host_bytes + result.host_bytes,
        )
        second = place(
            _with_steps(footprint, lambda n: n <= first.step_tokens), wanted, budget_bytes
        )
        return dataclasses.replace(second, least_budget_bytes=alone.least_budget_bytes), result


async def make_fitter(
    program: Program, native: NativeModel, wanted: PlacementOptions, devices: Devices
) -> Fitter:
    steps = native.footprint.scratch_bytes if devices.available() else ()
    layers = len(program.model.layers)
    streams = any(map(streamed_tokens, devices.available()))
    return Fitter(
        footprint=native.footprint,
        wanted=wanted,
        devices=devices,
        needs={n: await native.measure_device_needs(layers, n, streams=streams) for n in steps},
        top_k=max((mixture.top_k for mixture in program.mixtures().values()), default=0),
    )

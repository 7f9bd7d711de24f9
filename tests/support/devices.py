"""Short ways to run a model on a Vulkan device."""

from contextlib import asynccontextmanager

import anyio

import moe_sdk
from moe_sdk._compiler.devices import Speed
from moe_sdk._engine.devices import Devices

INTEGRATED, DISCRETE = 1, 2  # VkPhysicalDeviceType


async def settle(model):
    """Waits until no Expert is on its way to a device."""
    with anyio.fail_after(60):
        while model._loaded.residency._running:
            await anyio.sleep(0.005)


@asynccontextmanager
async def on_device(source, **options):
    """It fails the test if the CPU has quietly taken over."""
    async with moe_sdk.load(source, **{"backend": "vulkan", "kv_dtype": "f32"} | options) as model:
        assert model.plan.backend == "vulkan"
        await settle(model)
        yield model
        assert model.stats().device_error is None


async def cache_for(source, share, **options):
    """The `device_memory` that holds this share of the Experts."""
    plan = await moe_sdk.inspect(source, backend="vulkan", **options)
    return int(sum(device.expert_cache_bytes for device in plan.devices) * share)


def pretend_speed(monkeypatch, **changes):
    """By default, every device is ten times as fast as the CPU and costs nothing to reach."""
    figures = {"round_trip_seconds": 0, "few": 0.1, "many": 0.1, "cpu_few": 1, "cpu_many": 1}

    async def probe(self, core, number):
        return Speed(**figures | changes)

    monkeypatch.setattr(Devices, "_probe", probe)

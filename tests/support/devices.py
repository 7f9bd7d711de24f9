"""Short ways to run a model on a Vulkan device."""

from contextlib import asynccontextmanager

import numpy as np

import moe_sdk
from moe_sdk._native.devices import Devices
from moe_sdk._planner.devices import Speed
from tests.support import tiny
from tests.support.measures import FLOAT_TOLERANCE, log_softmax
from tests.support.sessions import logits_of
from tests.support.waiting import until

INTEGRATED, DISCRETE = 1, 2  # VkPhysicalDeviceType


async def settle(model):
    """Waits until no Expert is on its way to a device."""
    await until(lambda: not model._loaded.prefetcher._running)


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
    figures["upload"] = 10  # so slow that no Expert is streamed

    async def probe(self, core, number):
        return Speed(**figures | changes)

    monkeypatch.setattr(Devices, "_probe", probe)


def stream_experts(monkeypatch, tokens):
    """Devices get the Experts that have at least this many tokens."""
    for module in ("_planner.offload", "_loader.fit"):
        monkeypatch.setattr(f"moe_sdk.{module}.streamed_tokens", lambda device: tokens)


def limit_state(monkeypatch, *, pages=None, snapshots=None):
    if pages:
        monkeypatch.setattr("moe_sdk._planner.offload.MOST_PAGES", pages)
    if snapshots:
        monkeypatch.setattr("moe_sdk._planner.offload._MOST_SNAPSHOTS", snapshots)


async def reply_of(session, count, **options):
    return await session.generate(max_tokens=count, ignore_eos=True, logprobs=0, **options)


async def assert_as_on_cpu(source, session, reply):
    """The reply ends the session. Its tokens are as likely as the CPU finds them from cold."""
    ids = [token.id for token in reply.tokens]
    start = len(session.tokens) - len(ids) - 1
    logits = await logits_of(source, session.tokens[:-1], kv_dtype="f32")
    expected = log_softmax(logits[start:, : tiny.END + 1])[range(len(ids)), ids]
    logprobs = [token.logprob for token in reply.tokens]
    tolerance = 2 * FLOAT_TOLERANCE * np.abs(logits).max()
    np.testing.assert_allclose(logprobs, expected, rtol=0, atol=tolerance)

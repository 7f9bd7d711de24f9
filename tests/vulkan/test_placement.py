"""What runs where, and what it takes."""

import json

import pytest

import moe_sdk
from tests.support import reference, tiny
from tests.support.caches import Since
from tests.support.commands import cli
from tests.support.devices import DISCRETE, INTEGRATED, cache_for, on_device, pretend_speed, settle
from tests.support.measures import FLOAT_TOLERANCE, relative_error
from tests.support.sessions import logits_of

pytestmark = [pytest.mark.anyio, pytest.mark.vulkan]

IDS = tiny.random_ids(80)


async def test_auto_never_picks_a_software_device(folder, monkeypatch):
    pretend_speed(monkeypatch)
    for options in ({}, {"devices": [0]}):
        plan = await moe_sdk.inspect(folder, backend="auto", **options)
        assert (plan.backend, plan.devices) == ("cpu", ())
        assert "it is a software device" in str(plan)


async def test_auto_measures_and_leaves_a_slow_device_out(folder, driver):
    driver.fake(type=DISCRETE, wait_milliseconds=6)
    submissions = driver.submissions
    plan = await moe_sdk.inspect(folder, backend="auto")
    assert driver.submissions > submissions
    assert plan.backend == "cpu"
    assert "the CPU was measured to be as fast" in str(plan)


@pytest.mark.parametrize("kind", [DISCRETE, INTEGRATED])
async def test_the_plan_holds_what_is_allocated(folder, driver, kind, monkeypatch):
    pretend_speed(monkeypatch)
    driver.fake(type=kind)
    async with moe_sdk.load(folder, kv_dtype="f32") as model:
        alone = model.stats().resident_bytes
    async with on_device(folder) as model:
        (device,) = model.plan.devices
        planned = (
            device.dense_bytes + device.scratch_bytes + device.kv_bytes + device.expert_cache_bytes
        )
        assert 0.95 * planned < driver.device_bytes <= planned
        pinned = device.host_bytes - planned * (kind == INTEGRATED)
        assert 0.95 * pinned < driver.pinned_bytes <= pinned
        assert model.stats().resident_bytes == alone + device.host_bytes
        assert device.name in str(model.plan)
        assert "layers 0 to 1: projections, attention, Experts, head" in str(model.plan)


@pytest.mark.reference
async def test_layers_that_do_not_fit_stay_on_the_cpu(tmp_path, driver, monkeypatch):
    pretend_speed(monkeypatch)
    made = tiny.llama(num_hidden_layers=8, intermediate_size=1024)
    driver.fake(type=DISCRETE, heap_bytes=12 << 20)
    async with on_device(tiny.save(made, tmp_path)) as model:
        count = len(model.plan.devices[0].layers)
        assert 0 < count < 8
        assert f"layers from {count} on stay on the CPU" in str(model.plan)
        assert driver.device_bytes < 12 << 20
        assert (
            relative_error(reference.logits(made, IDS), await model.logits(IDS)) < FLOAT_TOLERANCE
        )


async def test_a_device_takes_only_what_the_budget_can_spare(folder):
    least = (await moe_sdk.inspect(folder, context_length=100)).least_budget_bytes
    options = {"backend": "vulkan", "context_length": 100}
    with pytest.raises(moe_sdk.BackendError, match="the memory budget has no room to feed it"):
        await logits_of(folder, IDS, memory=least, **options)
    for memory in (least + (24 << 20), least + (40 << 20)):
        async with moe_sdk.load(folder, memory=memory, **options) as model:
            await model.logits(IDS)
            assert model.stats().resident_bytes <= memory


async def test_models_share_the_cache_and_give_it_back(folder):
    whole = await cache_for(folder, 1)
    async with moe_sdk.Runtime(backend="vulkan", device_memory=whole * 3 // 2) as runtime:
        first, second = await runtime.load(folder), await runtime.load(folder)
        assert first.plan.devices[0].expert_cache_bytes == whole
        assert second.plan.devices[0].expert_cache_bytes == whole // 2
        assert relative_error(await first.logits(IDS), await second.logits(IDS)) < 1e-2
        await first.aclose()
        assert (await runtime.load(folder)).plan.devices[0].expert_cache_bytes == whole


async def test_an_expert_on_a_device_is_not_read_from_disk(folder):
    expected = await logits_of(folder, IDS, kv_dtype="f32")
    size = (await moe_sdk.inspect(folder)).expert_bytes // 4
    async with on_device(folder, expert_cache=size) as model:
        assert (model.plan.experts, model.stats().device_uploads) == ("on_demand", 0)
        await model.logits(IDS)
        await settle(model)
        since = Since(model)
        assert relative_error(expected, await model.logits(IDS)) < FLOAT_TOLERANCE
        assert await model.experts.prefetch(model.experts.hot()) == 14
        assert (since.device_hits, since.expert_misses, since.bytes_read) == (14, 0, 0)


async def test_admission_follows_use(folder):
    async with on_device(folder, device_memory=await cache_for(folder, 0.5)) as model:
        for token in (5, 90):
            for _ in range(8):
                await model.logits([token] * 256, start=255)
                await settle(model)
            since = Since(model)
            await model.logits([token])
            assert (since.device_hits, since.expert_hits) == (6, 0)


def test_bench_reports_submissions_and_hits(folder):
    arguments = ["bench", "-m", folder, "--backend", "vulkan", "--prefill", 40, "--decode", 8]
    report = json.loads(cli(*arguments, "--repeats", 1, "--json").stdout)
    assert report["plan"]["devices"][0]["layers"] == [0, 1]
    assert report["decode"]["tokens_per_second"] > 0
    assert (report["decode"]["submissions_per_token"], report["decode"]["device_hit_rate"]) == (
        1,
        1,
    )
    text = cli(*arguments, "--devices", "0", "--device-memory", "0").stdout.decode()
    assert "3.00 submissions a token, device hit rate 0.0%" in text

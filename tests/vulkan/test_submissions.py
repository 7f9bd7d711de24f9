"""How work reaches a device: submissions, waits, queues and drivers."""

import os

import pytest

from tests.support import reference, tiny
from tests.support.devices import (
    DISCRETE,
    assert_as_on_cpu,
    cache_for,
    on_device,
    pretend_speed,
    reply_of,
    settle,
    stream_experts,
)
from tests.support.measures import FLOAT_TOLERANCE, relative_error
from tests.support.sessions import logits_of, raw_session

pytestmark = [pytest.mark.anyio, pytest.mark.vulkan]

IDS = tiny.random_ids(200)
LAYERS = 12


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.save(tiny.granite(num_hidden_layers=LAYERS), tmp_path_factory.mktemp("deep"))


async def for_each_token(model):
    """Its submissions and its waits."""
    session = raw_session(model, IDS[:10])
    await reply_of(session, 1)
    await settle(model)
    before = model.stats()
    await reply_of(session, 10)
    after = model.stats()
    names = ("device_submissions", "device_waits")
    steps = after.steps - before.steps
    return [(getattr(after, name) - getattr(before, name)) / steps for name in names]


async def test_decoding_takes_one_submission_a_layer(deep):
    async with on_device(deep, device_memory=await cache_for(deep, 0.3)) as model:
        submissions, waits = await for_each_token(model)
        assert max(submissions, waits) <= 1.1 * LAYERS
        assert min(model.stats().device_hits, model.stats().expert_hits) > 0


async def test_layers_with_all_their_experts_do_not_wait_for_the_host(deep):
    async with on_device(deep) as model:
        submissions, _ = await for_each_token(model)
        assert submissions <= 2


async def test_a_wait_spins_only_at_its_end(folder, driver):
    async with on_device(folder) as model:
        driver.fake(wait_milliseconds=50)
        polls = driver.polls
        await model.logits([1])
        assert driver.polls == polls  # nothing is known of its length yet
        waits = model.stats().device_waits
        await reply_of(raw_session(model, [1]), 10)
        # A poll takes over 20 ns. Spinning through a whole wait would make many times as many.
        assert driver.polls - polls <= 10_000 * (model.stats().device_waits - waits)


@pytest.mark.reference
@pytest.mark.parametrize("from_disk", [False, True])
async def test_a_prompt_streams_only_the_experts_that_pay(tmp_path, monkeypatch, driver, from_disk):
    made = tiny.granite(num_local_experts=40)
    source = tiny.save(made, tmp_path)
    driver.fake(transfer_queue=1)
    stream_experts(monkeypatch, 15)
    options = {"expert_cache": await cache_for(source, 0.1)} if from_disk else {}
    async with on_device(source, device_memory=0, **options) as model:
        assert "streamed Experts in prefill" in str(model.plan)
        transfers = driver.transfer_submissions
        error = relative_error(reference.logits(made, IDS), await model.logits(IDS))
        assert error < FLOAT_TOLERANCE
        tokens = model._loaded.native.expert_tokens()
        assert 0 < model.stats().device_uploads == (tokens >= 15).sum() < (tokens > 0).sum()
        assert driver.transfer_submissions - transfers >= driver.batches_after_transfers > 2
        assert driver.unshared_buffers == 0

        uploads = model.stats().device_uploads
        await model.logits(IDS[:8])
        assert model.stats().device_uploads == uploads


async def test_held_streamed_and_host_experts_share_a_step(deep, monkeypatch, driver):
    driver.fake(transfer_queue=1)
    stream_experts(monkeypatch, 70)
    async with on_device(deep, device_memory=await cache_for(deep, 0.3)) as model:
        session = raw_session(model, IDS)
        await assert_as_on_cpu(deep, session, await reply_of(session, 3))
        assert model.stats().device_hits > 0 < driver.batches_after_transfers


@pytest.mark.parametrize(("upload", "streams"), [(0.5, True), (10, False)])
async def test_streaming_follows_the_measured_upload(folder, monkeypatch, driver, upload, streams):
    driver.fake(type=DISCRETE)
    pretend_speed(monkeypatch, upload=upload)
    async with on_device(folder, device_memory=0) as model:
        await model.logits(IDS)
        assert (model.stats().device_uploads > 0) == streams


async def test_a_driver_like_moltenvk_is_found_and_opened(folder, driver):
    driver.fake(portability=1)
    async with on_device(folder) as model:
        error = relative_error(
            await logits_of(folder, IDS, kv_dtype="f32"), await model.logits(IDS)
        )
        assert error < FLOAT_TOLERANCE


async def test_timestamps_give_each_shaders_time(folder, driver):
    async with on_device(folder) as model:
        native = model._loaded.native
        assert not any(native.time_shaders(on=True).values())
        await model.logits(IDS)
        seconds = native.time_shaders(on=False)
        assert min(seconds[name] for name in ("product_many", "attend", "route")) > 0
        assert seconds["recur"] == 0
        await model.logits(IDS)
        assert native.time_shaders(on=False) == seconds
    # So that a run for one size of subgroup does not quietly get another.
    if bits := os.environ.get("LP_NATIVE_VECTOR_WIDTH"):
        assert driver.subgroup_size == int(bits) // 32

"""Devices that are missing, small, slow or lost."""

import subprocess
import sys
import time

import anyio
import pytest

import moe_sdk
from moe_sdk._native import devices
from tests.support import families, reference, tiny
from tests.support.devices import (
    DISCRETE,
    assert_as_on_cpu,
    on_device,
    pretend_speed,
    reply_of,
    settle,
)
from tests.support.measures import FLOAT_TOLERANCE, relative_error, same_bits
from tests.support.sessions import GREEDY, assert_idle, logits_of, raw_session

pytestmark = [pytest.mark.anyio, pytest.mark.vulkan]

PROMPT = tiny.random_ids(60)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    made = tmp_path_factory.mktemp("hybrid")
    families.save_official("qwen3_5_moe", made)
    return made


class WrongDrafter:
    async def propose(self, tokens, limit):
        return [5] * min(3, limit)


# Whether the device has the only copy of the state depends on the step at which it fails.
@pytest.mark.parametrize("at", [1, 2, 3, 8, 9, 10])
@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("loss_at_wait", "was lost"),
        ("refusal_at_submission", "out of memory"),
        ("silent_loss_at_submission", "was lost"),
    ],
)
async def test_a_reply_goes_on_on_the_cpu(hybrid, driver, failure, at, cause):
    options = {"backend": "vulkan", "kv_dtype": "f32", "device_memory": 0}
    async with moe_sdk.load(hybrid, **options) as model:
        driver.fake(**{failure: at})
        session = raw_session(model, PROMPT)
        await assert_as_on_cpu(hybrid, session, await reply_of(session, 12))
        stats = model.stats()
        assert cause in stats.device_error
        await reply_of(raw_session(model, [1, 2]), 3)
        assert model.stats().device_submissions == stats.device_submissions


async def test_without_recurrent_state_nothing_is_evaluated_again(folder, driver):
    async with moe_sdk.load(folder, backend="vulkan", kv_dtype="f32") as model:
        await settle(model)
        driver.fake(loss_at_wait=8)
        session = raw_session(model, PROMPT)
        await assert_as_on_cpu(folder, session, await reply_of(session, 12))
        stats = model.stats()
        assert min(stats.device_hits, stats.expert_hits) > 0 == stats.device_expert_bytes
        assert session.stats().evaluated_tokens == len(PROMPT)


@pytest.mark.parametrize("at", range(1, 5))
async def test_a_loss_among_drafts_loses_no_token(hybrid, driver, at):
    """Each step waits once for its pass, and once for the replay of what it takes back."""
    async with moe_sdk.load(hybrid, backend="vulkan", kv_dtype="f32") as model:
        await settle(model)
        session = raw_session(model, PROMPT, GREEDY)
        await reply_of(session, 2)
        driver.fake(loss_at_wait=at)
        drafter = WrongDrafter()
        await assert_as_on_cpu(hybrid, session, await reply_of(session, 8, drafter=drafter))
        assert "was lost" in model.stats().device_error


async def test_state_that_is_lost_while_it_is_saved_or_shared_is_rebuilt(hybrid, driver, tmp_path):
    async with moe_sdk.load(hybrid, backend="vulkan", kv_dtype="f32") as model:
        await settle(model)
        session = raw_session(model, PROMPT)
        await reply_of(session, 8)
        driver.fake(loss_at_wait=2)
        await session.save(tmp_path / "session")
        assert "was lost" in model.stats().device_error
        for each in (session.fork(), await model.restore(tmp_path / "session"), session):
            assert each.tokens == session.tokens
            await assert_as_on_cpu(hybrid, each, await reply_of(each, 4))


def test_a_semaphore_that_is_never_signalled_hangs_neither_a_reply_nor_closing(tmp_path, driver):
    """In a process of its own, since such a device is never destroyed."""
    families.save_official("qwen4", tmp_path)
    program = f"""
import anyio, ctypes, moe_sdk
from moe_sdk._native import devices

devices.LOADER = {driver.path!r}

async def main():
    async with moe_sdk.load({str(tmp_path)!r}, backend="vulkan") as model:
        await model.logits([1])
        ctypes.c_int64.in_dll(ctypes.CDLL(devices.LOADER), "fake_dropped_signals").value = 1
        print(len(await model.logits([1, 2])), model.stats().device_error)

devices._PATIENCE_SECONDS["software"] = 10
anyio.run(main)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=100)
    assert (done.returncode, done.stdout) == (0, b"2 the device has stopped answering\n")


async def test_the_other_device_carries_on(folder, driver, monkeypatch):
    pretend_speed(monkeypatch)
    async with moe_sdk.load(folder, backend="vulkan", devices=[0, 0], kv_dtype="f32") as model:
        await settle(model)
        driver.fake(loss_at_wait=1)
        session = raw_session(model, PROMPT)
        await assert_as_on_cpu(folder, session, await reply_of(session, 5))
        assert model.stats().device_attention_tokens == len(PROMPT) + 4


async def test_a_loss_during_an_upload_reaches_no_session(folder, driver):
    async with moe_sdk.load(folder, backend="vulkan", kv_dtype="f32") as model:
        driver.fake(loss_at_wait=1)
        await settle(model)
        assert "was lost" in model.stats().device_error
        assert same_bits(
            await model.logits(PROMPT), await logits_of(folder, PROMPT, kv_dtype="f32")
        )


async def test_a_load_that_the_device_has_no_memory_for(folder, driver, monkeypatch):
    driver.fake(device_bytes=100_000, type=DISCRETE)
    with pytest.raises(moe_sdk.BackendError, match="out of memory"):
        await logits_of(folder, PROMPT, backend="vulkan")
    pretend_speed(monkeypatch)
    async with moe_sdk.load(folder, backend="auto") as model:
        assert (model.plan.backend, model.plan.devices) == ("cpu", ())
        assert "out of memory" in str(model.plan)
        assert model.stats().resident_bytes < 8 << 20  # nothing is charged for pinned memory
        assert same_bits(await model.logits(PROMPT), await logits_of(folder, PROMPT))


@pytest.mark.reference
async def test_less_is_pinned_and_cached_when_the_driver_refuses(tmp_path, driver):
    made = tiny.granite(intermediate_size=512)
    source = tiny.save(made, tmp_path)
    (planned,) = (await moe_sdk.inspect(source, backend="vulkan")).devices
    most_bytes = planned.dense_bytes + planned.scratch_bytes + planned.kv_bytes
    driver.fake(largest_pinned=2 << 20, device_bytes=most_bytes + planned.expert_cache_bytes // 2)
    async with on_device(source) as model:
        error = relative_error(reference.logits(made, PROMPT), await model.logits(PROMPT))
        assert error < FLOAT_TOLERANCE
        assert 0 < model.stats().device_expert_bytes < planned.expert_cache_bytes
        assert driver.pinned_bytes <= 6 << 20


@pytest.mark.reference
async def test_no_buffer_is_larger_than_the_device_allows(tmp_path, driver):
    made = tiny.granite(vocab_size=20_000, hidden_size=192, intermediate_size=256)
    driver.fake(buffer_bytes=8 << 20)  # less than the head, or the Experts
    async with on_device(tiny.save(made, tmp_path)) as model:
        error = relative_error(reference.logits(made, PROMPT), await model.logits(PROMPT))
        assert error < FLOAT_TOLERANCE
        assert "head" in model.plan.devices[0].decode_parts
        assert model.stats().expert_hits == 0
        assert driver.largest_allocation <= 8 << 20


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_waiting_holds_no_core_and_not_the_event_loop(folder, driver):
    async with on_device(folder, threads=2) as model:
        await model.logits([1])
        driver.fake(wait_milliseconds=1000)
        before, started, turns = model.stats(), time.process_time(), 0
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(model.logits, [2])
            while model.stats().steps == before.steps:
                await anyio.sleep(0.02)
                turns += 1
        assert model.stats().device_waits - before.device_waits == 1
        assert model.stats().device_wait_seconds - before.device_wait_seconds >= 1
        assert time.process_time() - started < 0.4
        assert turns > 10
        await assert_idle(model)


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_cancel_at_any_point_frees_the_device(folder, driver):
    driver.fake(wait_milliseconds=10)
    for seconds in (0, 0.01, 0.05, 0.1, 0.15, 0.2, 0.3):
        with anyio.move_on_after(seconds):
            async with moe_sdk.load(folder, backend="vulkan") as model:
                await reply_of(raw_session(model, PROMPT), 1000)
        assert driver.device_bytes == driver.pinned_bytes == 0


@pytest.mark.parametrize(
    ("fakes", "options", "cause"),
    [
        ({"no_addresses": 1}, {}, r"device 0 \(.*\): it lacks buffer device addresses"),
        ({}, {"devices": [0, 9]}, r"device 9 cannot be used \(device 0 .*: usable"),
    ],
)
async def test_without_a_usable_device_the_error_says_why(folder, driver, fakes, options, cause):
    driver.fake(**fakes)
    with pytest.raises(moe_sdk.BackendError, match=cause):
        await logits_of(folder, [1], backend="vulkan", **options)
    assert (await moe_sdk.inspect(folder, backend="auto", **options)).backend == "cpu"


async def test_without_a_driver_the_error_says_so(folder, monkeypatch):
    monkeypatch.setattr(devices, "LOADER", "libvulkan.so.1")
    monkeypatch.setenv("VK_ICD_FILENAMES", "/no/such/driver.json")
    with pytest.raises(moe_sdk.BackendError, match="no driver is installed"):
        await logits_of(folder, [1], backend="vulkan")

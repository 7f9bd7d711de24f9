"""Sessions on a device. Each reply's log-probabilities are held against a cold run on the CPU."""

import functools

import anyio
import numpy as np
import pytest

import moe_sdk
from moe_sdk.drafting import HeadDrafter, PredictionDrafter
from tests.support import families, heads, tiny
from tests.support.devices import (
    DISCRETE,
    assert_as_on_cpu,
    limit_state,
    on_device,
    pretend_speed,
    reply_of,
)
from tests.support.sessions import GREEDY, cold, continuation, raw_session, together

pytestmark = [pytest.mark.anyio, pytest.mark.vulkan]

PROMPT = tiny.random_ids(150)


@pytest.fixture(scope="module", params=["granite", "gpt_oss", "qwen3_5_moe", "granitemoehybrid"])
def kind(request, folder, tmp_path_factory):
    """Plain attention, windows with sinks, delta nets and Mamba-2."""
    if request.param == "granite":
        return folder
    made = tmp_path_factory.mktemp(request.param)
    families.save_official(request.param, made, fp4=False)
    return made


async def test_embeddings_are_the_cpus(kind):
    async with on_device(kind) as model, moe_sdk.load(kind) as on_cpu:
        texts = [PROMPT, PROMPT[:3]]
        np.testing.assert_allclose(await model.embed(texts), await on_cpu.embed(texts), atol=2e-3)


async def test_forks_and_rewinds_in_shared_steps(kind):
    async with on_device(kind) as model:
        parent = raw_session(model, PROMPT)
        await parent.prefill()
        forks = [parent.fork() for _ in range(3)]
        parent.rewind(70)
        sessions = [parent, *forks]
        for _ in range(2):
            for number, session in enumerate(sessions):
                session.append([number, 7])
            replies = await together(*(functools.partial(reply_of, each, 20) for each in sessions))
            for session, reply in zip(sessions, replies, strict=True):
                await assert_as_on_cpu(kind, session, reply)
                session.rewind(len(session.tokens) - 9)
        assert forks[0].stats().reused_tokens >= len(PROMPT)


async def test_saved_state_is_used_on_a_device_and_rebuilt_on_the_cpu(kind, tmp_path):
    path = tmp_path / "session"
    async with on_device(kind) as model:
        session = raw_session(model, PROMPT)
        await reply_of(session, 5)
        await session.save(path)
    async with on_device(kind) as model:
        session = await model.restore(path)
        before = session.stats().evaluated_tokens
        session.append([3])
        await assert_as_on_cpu(kind, session, await reply_of(session, 10))
        assert session.stats().evaluated_tokens - before <= 2
    # The CPU's results are exact, so it must not build on a device's.
    async with moe_sdk.load(kind, kv_dtype="f32") as model:
        session = await model.restore(path)
        session.append([3])
        await reply_of(session, 1)
        assert session.stats().evaluated_tokens - before > len(PROMPT)


async def test_drafts_are_verified_and_taken_back(kind):
    async with on_device(kind) as model:
        expected = await continuation(model, PROMPT, 40, GREEDY)
        guess = [token if at % 6 else 5 for at, token in enumerate(expected, 1)]
        session = cold(raw_session(model, PROMPT, GREEDY))
        reply = await reply_of(session, 40, drafter=PredictionDrafter(guess), draft_length=4)
        await assert_as_on_cpu(kind, session, reply)
        assert 0 < session.stats().accepted_tokens < session.stats().drafted_tokens
        assert model.stats().expert_hits == 0


async def test_a_head_drafts_on_the_cpu_from_what_the_device_worked_out(tmp_path):
    heads.save_qwen("qwen3_5_moe", tmp_path)
    on_cpu = await heads.draft_logits_of(tmp_path, PROMPT, 3)
    async with on_device(tmp_path) as model:
        drafted = await heads.draft_logits(model, PROMPT, 3)
        np.testing.assert_allclose(drafted.logits, on_cpu.logits, atol=1e-3)
        session = raw_session(model, PROMPT)
        reply = await reply_of(session, 12, drafter=HeadDrafter(model, min_confidence=0))
        await assert_as_on_cpu(tmp_path, session, reply)


async def test_a_cancelled_prompt_leaves_no_stale_page(kind, driver):
    async with on_device(kind) as model:
        session = raw_session(model, tiny.random_ids(400))
        driver.fake(wait_milliseconds=30)
        with anyio.move_on_after(0.04) as scope:
            await session.prefill()
        driver.fake(wait_milliseconds=0)
        assert scope.cancelled_caught
        session.rewind(20)
        session.append(PROMPT)
        await assert_as_on_cpu(kind, session, await reply_of(session, 5))


async def test_sessions_that_outgrow_the_devices_room_still_mix_there(kind, monkeypatch):
    limit_state(monkeypatch, pages=6, snapshots=2)
    async with on_device(kind) as model:
        assert model.plan.devices[0].kv_tokens == 192
        sessions = [raw_session(model, tiny.random_ids(140, seed)) for seed in range(3)]
        for session in sessions:
            await session.prefill()
        counts = []
        # Alone they evict each other, and together they do not fit.
        for group in ([0], [1], [0], [0, 1, 2], [2], [0]):
            before = model.stats().device_attention_tokens
            chosen = [sessions[at] for at in group]
            replies = await together(*(functools.partial(reply_of, each, 8) for each in chosen))
            counts.append(model.stats().device_attention_tokens - before)
            for session, reply in zip(chosen, replies, strict=True):
                await assert_as_on_cpu(kind, session, reply)
                session.append([1])
        assert counts[3] >= 3 * counts[1]
        assert counts[2] == counts[4] == counts[5] > 0
        assert all(each.stats().evaluated_tokens < 150 for each in sessions)


@pytest.mark.parametrize("loser", ["few", "many"])
async def test_prefill_and_decode_may_run_on_different_sides(kind, loser, monkeypatch, driver):
    driver.fake(type=DISCRETE)
    pretend_speed(monkeypatch, **{loser: 2})
    async with on_device(kind, backend="auto") as model:
        (device,) = model.plan.devices
        assert not (device.decode_parts if loser == "few" else device.prefill_parts)
        session = raw_session(model, PROMPT[:50])
        for _ in range(3):
            await assert_as_on_cpu(kind, session, await reply_of(session, 6))
            session.append(PROMPT[:13])
        assert min(model.stats().device_hits, model.stats().expert_hits) > 0

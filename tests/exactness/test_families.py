"""Every family gives the same bits however they come to be computed."""

import anyio
import pytest

import moe_sdk
from moe_sdk._native.engine import instruction_sets
from tests.support import families, tiny
from tests.support.caches import cached
from tests.support.measures import same_bits
from tests.support.sessions import (
    assert_idle,
    cold,
    continuation,
    ids_of,
    logits_of,
    raw_session,
    settled,
    use_chunks,
)
from tests.support.sidecars import pack

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

IDS = families.text_ids(560)


@pytest.fixture(scope="module", params=[*families.SETTINGS, "latent Experts"])
def source(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "latent Experts":
        families.save_official("nemotron_h", folder, moe_latent_size=64)
    else:
        families.save_official(request.param, folder)
    return folder


@pytest.fixture(scope="module")
def expected(source):
    return anyio.run(lambda: logits_of(source, IDS, threads=1))


@pytest.mark.parametrize(("chunk", "threads"), [(1, 3), (2, 7), (3, 1), (37, 2), (255, 32)])
async def test_chunks_and_threads_change_nothing(source, expected, chunk, threads, monkeypatch):
    async with moe_sdk.load(source, threads=threads) as model:
        use_chunks(monkeypatch, chunk)
        assert same_bits(await model.logits(IDS), expected)


@pytest.mark.parametrize("isa", instruction_sets()[1:])
async def test_the_instruction_set_changes_nothing(source, expected, isa):
    assert same_bits(await logits_of(source, IDS[:140], isa=isa), expected[:140])


async def test_the_smallest_cache_and_a_sidecar_change_nothing(source, expected, tmp_path):
    if not (await moe_sdk.inspect(source)).expert_bytes:
        pytest.skip("a dense model")
    for sidecar in (None, pack(source, path=tmp_path / "sidecar.safetensors")):
        async with cached(source, 1, sidecar=sidecar) as model:
            assert same_bits(await model.logits(IDS, start=500), expected[500:])


async def test_batch_mates_and_their_cancels_change_nothing(source, expected):
    async def check(length):
        assert same_bits(await model.logits(IDS[:length]), expected[:length])

    async def give_up():
        for delay in range(8):
            with anyio.move_on_after(delay / 500):
                await model.logits(IDS[::-1])

    async with moe_sdk.load(source) as model, anyio.create_task_group() as tasks:
        tasks.start_soon(continuation, model, [5], 50)
        tasks.start_soon(give_up)
        for length in (1, 3, 45, 300, 560):
            tasks.start_soon(check, length)


async def test_a_pass_dropped_at_any_layer_leaves_nothing_behind(source):
    async with moe_sdk.load(source) as model:
        unbroken = await continuation(model, IDS[:200], 120)
        session = raw_session(model, IDS[:200])
        for attempt in range(10**6):
            with anyio.move_on_after(attempt % 40 * attempt / 2e5):
                reply = await session.generate(
                    **{"max_tokens": 120} if attempt == 0 else {}, ignore_eos=True
                )
                break
        assert attempt > 10
        assert ids_of(reply)[:120] == unbroken
        assert session.stats().evaluated_tokens == 200


async def turn(session, text):
    """The reply to one user message, and how many tokens had to be evaluated for it."""
    before = session.stats().evaluated_tokens
    session.set_messages([{"role": "user", "content": text}])
    sampling = moe_sdk.Sampling(seed=1)
    reply = await session.generate(max_tokens=20, ignore_eos=True, logprobs=3, sampling=sampling)
    return [token.top_logprobs for token in reply.tokens], session.stats().evaluated_tokens - before


async def test_going_back_to_any_length_equals_a_cold_run(source):
    text = bytes(ord("0") + token % 10 for token in tiny.random_ids(2400)).decode()
    async with moe_sdk.load(source) as model:
        session = model.session()
        await turn(session, text)
        for length in (2399, 2380, 2300, 2049, 1100, 1024, 700, 130, 63, 1):
            reply, evaluated = await turn(session, text[:length])
            assert reply == (await turn(cold(model.session()), text[:length]))[0]
            # The markup after the cut, and the way from a checkpoint.
            assert evaluated <= 20 + (80 if length > 2390 else 1024)


async def test_the_end_of_the_prompt_stays_a_checkpoint_through_a_replay(source):
    text = "7" * 600
    async with moe_sdk.load(source) as model:
        session = model.session()
        stream = session.stream(text, ignore_eos=True)
        for _ in range(300):
            await anext(stream)
        await assert_idle(model)  # it has run ahead, and other sampling takes that back
        await session.generate(max_tokens=100, sampling=moe_sdk.Sampling(temperature=2))
        assert (await turn(session, text + "8"))[1] <= 20 + 80


async def test_a_prefill_is_not_evaluated_again(source):
    async with moe_sdk.load(source) as model:
        session = raw_session(model, IDS[:333])
        await session.prefill()
        before = model.experts.usage().sum()
        reply = await session.generate(max_tokens=1, ignore_eos=True)
        plan = model.plan
        assert model.experts.usage().sum() - before <= plan.layers * plan.experts_per_token
        assert ids_of(reply) == await continuation(model, IDS[:333], 1)


@pytest.mark.parametrize("length", [40, 2000])
async def test_state_stays_within_the_plan(source, length):
    least = (await moe_sdk.inspect(source, context_length=length)).least_budget_bytes
    async with moe_sdk.load(source, context_length=length, memory=least) as model:
        session = raw_session(model, tiny.random_ids(length * 3 // 4))
        assert (await session.generate(ignore_eos=True)).finish_reason == "context"
        await settled(model)
        model._loaded.memory.evict_unused()
        await settled(model)
        assert model.stats().state_bytes == 0


async def test_a_window_lets_old_pages_go(tmp_path):
    tiny.save(families.build("gpt_oss", layer_types=["sliding_attention"] * 2), tmp_path)
    async with moe_sdk.load(tmp_path) as model:
        session = raw_session(model, tiny.random_ids(8000))
        await session.prefill()
        every_position = 8000 * 2 * (2 * 2 * 32) * 2
        assert 0 < model.stats().state_bytes < every_position / 20

"""Nothing fails while one session fits."""

import functools

import anyio
import pytest

import moe_sdk
from tests.support import tiny
from tests.support.caches import Since
from tests.support.pressure import CONTEXT, room_for
from tests.support.sessions import raw_session, settled, together
from tests.support.turns import answer, assert_as_if_cold, digits
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


async def fill(model, count):
    sessions = [raw_session(model, tiny.random_ids(300, seed)) for seed in range(count)]
    for session in sessions:
        await answer(session)
    return sessions


@pytest.mark.parametrize("room", [1, 1.5, 3])
async def test_many_sessions_at_once_take_their_turns(source, room, caplog):
    caplog.set_level("DEBUG", "moe_sdk")
    async with room_for(source, room) as model:
        prompts = [[270 + n, *tiny.random_ids(40 * n, n)] for n in range(8)]
        sessions = [raw_session(model, prompt) for prompt in prompts]
        replies = await together(*(functools.partial(answer, s, count=110) for s in sessions))
        for session, tokens in zip(sessions, replies, strict=True):
            await assert_as_if_cold(model, session, tokens)
    assert "refused" not in caplog.text  # since memory was reserved before each step


@pytest.mark.parametrize("draft_length", [0, 7])
async def test_a_sequence_never_takes_more_than_was_reserved(any_model, draft_length, monkeypatch):
    """Each growth is compared with what the core holds after it. A pass frees some as it ends."""
    native, growths = any_model._loaded.native, []
    measure = native.measure_growth
    monkeypatch.setattr(
        native, "measure_growth", lambda g: growths.append(measure(g)) or growths[-1]
    )
    session, forks = raw_session(any_model, tiny.random_ids(70)), []
    for number in range(60):
        await settled(any_model)
        before = native.used_state_bytes()
        growths.clear()
        await session.verify([1] * draft_length)
        await settled(any_model)
        assert native.used_state_bytes() - before <= sum(each.total for each in growths)
        if number % 9 == 0:
            forks.append(session.fork())
        elif number % 13 == 0:
            session.append(tiny.random_ids(11 * number, number))


async def test_prompts_that_wait_their_turn_waste_no_work(folder):
    async with room_for(folder, 1.5, context_length=1600) as model:
        sessions = [raw_session(model, [270 + n, *tiny.random_ids(1499, n)]) for n in range(6)]
        await together(*(functools.partial(answer, each, count=50) for each in sessions))
        assert [session.stats().evaluated_tokens for session in sessions] == [1500] * 6


async def test_the_longest_idle_give_their_state_up_and_get_it_back(folder):
    async with room_for(folder, 3) as model:
        sessions = await fill(model, 6)
        for session, cost in ((sessions[-1], 0), (sessions[0], 311)):
            tokens = await answer(session)
            assert session.stats().evaluated_tokens == 300 + cost
            assert len(session.reply.tokens) == 24
        await assert_as_if_cold(model, session, tokens)


async def test_prefill_brings_state_back_and_reports_it(folder):
    async with room_for(folder, 1) as model:
        session, reports = (await fill(model, 2))[0], []
        await session.prefill(on_progress=reports.append)
        assert reports[-1] == moe_sdk.Progress(stage="prefill", done=311, total=311)
        since = Since(model)
        await answer(session, count=1)
        assert (since.steps, session.stats().evaluated_tokens) == (1, 611)


async def test_closed_sessions_give_way_before_idle_ones(folder):
    async with room_for(folder, 3) as model:
        (idle,) = await fill(model, 1)
        for seed in range(1, 10):
            await raw_session(model, tiny.random_ids(300, seed)).prefill()
        await answer(idle)
        assert idle.stats().evaluated_tokens == 300


async def test_a_shared_prefix_survives_the_sessions_that_are_evicted(source):
    system = digits(300)
    async with room_for(source, 2) as model:
        sessions = [model.session(system=system) for _ in range(60)]
        await together(*(functools.partial(answer, s, f"{n}?") for n, s in enumerate(sessions)))
        assert sum(session.stats().evaluated_tokens > 200 for session in sessions) == 1


async def test_a_reader_that_has_gone_away_gives_way(folder):
    async with room_for(folder, 1) as model:
        absent = raw_session(model, tiny.random_ids(300))
        stream = absent.stream(ignore_eos=True, logprobs=2)
        tokens = [await anext(stream)]
        with anyio.fail_after(20):
            await answer(raw_session(model, tiny.random_ids(300, 1)))
        tokens += [await anext(stream) for _ in range(20)]
        await assert_as_if_cold(model, absent, tokens)


async def test_a_higher_priority_takes_the_memory_of_an_active_session(folder, monkeypatch):
    monkeypatch.setattr("moe_sdk._scheduler.request.IDLE_AFTER_SECONDS", 1000)
    async with room_for(folder, 1) as model:
        low, high = (raw_session(model, tiny.random_ids(250, seed)) for seed in (0, 1))
        high.priority = 1
        stream = low.stream(max_tokens=140, ignore_eos=True, logprobs=2)
        tokens = [await anext(stream)]
        with anyio.fail_after(20):
            await answer(high, count=3)
        tokens += [token async for token in stream]
        assert high.stats().evaluated_tokens == 250 < low.stats().evaluated_tokens
        await assert_as_if_cold(model, low, tokens)


async def test_a_session_that_waits_for_memory_can_be_cancelled(folder, monkeypatch):
    monkeypatch.setattr("moe_sdk._scheduler.request.IDLE_AFTER_SECONDS", 1000)
    async with room_for(folder, 1) as model:
        first, second = (raw_session(model, tiny.random_ids(300, seed)) for seed in (0, 1))
        stream = first.stream(ignore_eos=True)
        await anext(stream)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(answer, second)
            await until(lambda: model._loaded.memory._blocked)
            tasks.cancel_scope.cancel()
        assert second.stats().evaluated_tokens == 0
        await stream.aclose()
        await assert_as_if_cold(model, second, await answer(second))


async def test_saving_and_restoring_need_no_room_of_their_own(source, tmp_path):
    async with room_for(source, 1) as model:
        session = raw_session(model, tiny.random_ids(300))
        stream, tokens = session.stream(max_tokens=90, ignore_eos=True, logprobs=2), []

        async def read():
            tokens.extend([token async for token in stream])

        tokens.append(await anext(stream))
        await together(read, lambda: session.save(tmp_path / "saved"))
        restored = await model.restore(tmp_path / "saved")
        assert await restored.generate() == session.reply
        await assert_as_if_cold(model, session, tokens)


async def test_another_model_takes_the_memory_of_unused_state(folder):
    plan = await moe_sdk.inspect(folder, context_length=CONTEXT, experts="eager")
    async with moe_sdk.Runtime(memory=2 * plan.least_budget_bytes) as runtime:
        first = await runtime.load(folder, experts="eager")
        sessions = await fill(first, 40)
        second = await runtime.load(folder, context_length=CONTEXT, experts="eager")
        await together(lambda: fill(first, 4), lambda: fill(second, 4))
        await assert_as_if_cold(first, sessions[9], await answer(sessions[9]))

        # The first model's context was planned when it had the budget to itself.
        too_long = raw_session(first, tiny.random_ids(3 * CONTEXT))
        with pytest.raises(moe_sdk.MemoryBudgetError, match="sequence state"):
            await too_long.prefill()
        await second.aclose()
        await assert_as_if_cold(first, too_long, await answer(too_long))


async def test_closed_sessions_do_not_crowd_out_the_expert_cache(tmp_path):
    source = tiny.save(tiny.granite(num_local_experts=64, intermediate_size=128), tmp_path)
    plan = await moe_sdk.inspect(source, experts="on_demand")
    memory = plan.least_budget_bytes + plan.expert_bytes // 2
    async with moe_sdk.load(source, memory=memory, experts="on_demand") as model:
        for seed in range(80):
            await raw_session(model, tiny.random_ids(300, seed)).generate(max_tokens=9)
        assert model._loaded.native.used_state_bytes() < 0.35 * model.plan.expert_cache_bytes
        assert model.stats().cached_expert_bytes > 0.6 * model.plan.expert_cache_bytes

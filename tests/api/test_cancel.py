"""Cancelling loses nothing, and stops the engine's work."""

import asyncio
import contextlib
import random
import time

import anyio
import pytest

import moe_sdk
from tests.support import tiny
from tests.support.sessions import SEEDED, assert_idle, cold, continuation, ids_of, raw_session

pytestmark = pytest.mark.anyio

PROMPT = tiny.random_ids(20)


async def test_a_cancelled_prefill_goes_idle_and_keeps_its_chunks(model):
    prompt = tiny.random_ids(12 * model.plan.step_tokens)
    session = raw_session(model, prompt)
    with anyio.CancelScope() as scope:
        await session.generate(
            max_tokens=5,
            ignore_eos=True,
            on_progress=lambda progress: 2 * progress.done >= progress.total and scope.cancel(),
        )
    await assert_idle(model)
    assert len(prompt) / 2 <= session.stats().evaluated_tokens < len(prompt)

    reply = await session.generate(on_progress=None)
    assert session.stats().evaluated_tokens == len(prompt)
    assert model.stats().steps == 12 + 4
    assert ids_of(reply) == await continuation(model, prompt, 5)


async def test_a_cancelled_load_stops_reading_and_frees_its_memory(large_folder):
    async with moe_sdk.Runtime(memory="400MiB") as runtime:
        with anyio.CancelScope() as scope:
            await runtime.load(large_folder, on_progress=lambda _: scope.cancel())
        assert scope.cancelled_caught
        model = await runtime.load(large_folder)
        assert model.plan.budget_bytes == 400 << 20
        assert model.stats().resident_bytes > 200 << 20


async def by_scope(read, seconds):
    with anyio.move_on_after(seconds):
        await read()


async def by_task_group(read, seconds):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(read)
        await anyio.sleep(seconds)
        tasks.cancel_scope.cancel()


async def by_task_cancel(read, seconds):
    task = asyncio.create_task(read())
    await asyncio.sleep(seconds)
    task.cancel()  # and the session is reused before the task has even woken up


async def by_wait_for(read, seconds):
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(read(), seconds)


async def cancel_a_thousand_times(model, cancel):
    chance = random.Random(0)
    prompt = tiny.random_ids(700)
    expected = await continuation(model, prompt, 600)
    rounds = 0
    while rounds < 1000:
        session, seen = cold(raw_session(model, prompt)), []
        session.stream(max_tokens=len(expected), ignore_eos=True)

        async def read(session=session, seen=seen):
            async for token in session.stream():
                seen.append(token.id)

        while len(seen) < len(expected):
            await cancel(read, chance.choice([0, 1e-5, 1e-4, 1e-3, 3e-3]) * chance.random())
            rounds += 1
        assert seen == expected
        assert session.tokens == prompt + expected
        assert session.stats().evaluated_tokens == len(prompt)


@pytest.mark.slow
@pytest.mark.parametrize("cancel", [by_scope, by_task_group])
async def test_a_thousand_cancels_by_scope_lose_nothing(model, cancel):
    await cancel_a_thousand_times(model, cancel)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("cancel", [by_task_cancel, by_wait_for])
async def test_a_thousand_cancels_by_asyncio_lose_nothing(model, cancel, anyio_backend):
    await cancel_a_thousand_times(model, cancel)


async def test_a_chat_cancelled_while_tokenizing_still_has_its_prompt(model):
    session = model.session(sampling=SEEDED)
    with anyio.CancelScope() as scope:
        scope.cancel()
        await session.generate("Hello", max_tokens=9)
    assert session.messages == [{"role": "user", "content": "Hello"}]
    expected = await model.session(sampling=SEEDED).generate("Hello", max_tokens=9)
    assert await session.generate() == expected


async def test_one_stream_can_be_read_again_after_a_cancel(model):
    stream = raw_session(model, PROMPT).stream(max_tokens=30, ignore_eos=True)
    seen = [(await anext(stream)).id]
    with anyio.CancelScope() as scope:
        scope.cancel()
        await anext(stream)
    seen += [token.id async for token in stream]
    assert seen == await continuation(model, PROMPT, 30)


async def test_the_engine_pauses_when_nobody_reads(model):
    session = raw_session(model, PROMPT)
    await anext(session.stream(ignore_eos=True))
    await assert_idle(model)
    assert model.stats().steps <= 10
    assert len(session.tokens) == len(PROMPT) + 1


async def test_the_engine_runs_ahead_while_the_loop_is_blocked(model):
    stream = raw_session(model, PROMPT).stream(ignore_eos=True)
    await anext(stream)
    deadline = time.monotonic() + 10
    while model.stats().steps < 8 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert model.stats().steps >= 8


async def test_stop_ends_the_stream_normally_and_frees_the_session(model):
    session, replies = raw_session(model, PROMPT), []

    async def read():
        replies.append(await session.generate(ignore_eos=True))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(read)
        while len(session.tokens) < len(PROMPT) + 5:
            await anyio.lowlevel.checkpoint()
        session.stop()
        assert session.reply.finish_reason is None
        resumed = await session.generate(max_tokens=20)
    assert len(replies) == 1
    assert ids_of(resumed) == await continuation(model, PROMPT, len(resumed.tokens))


async def test_a_callback_that_raises_leaves_the_session_whole(model):
    def fail(progress):
        raise KeyError(progress.stage)

    session = raw_session(model, PROMPT)
    with pytest.raises(KeyError, match="prefill"):
        await session.generate(max_tokens=4, ignore_eos=True, on_progress=fail)
    reply = await session.generate(on_progress=None)
    assert ids_of(reply) == await continuation(model, PROMPT, 4)

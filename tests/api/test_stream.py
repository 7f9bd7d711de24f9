"""Who may read a stream, and what a resume keeps."""

import gc
import json
import subprocess
import sys

import anyio
import pytest

import moe_sdk
from moe_sdk import Sampling
from tests.support import tiny
from tests.support.sessions import GREEDY, SEEDED, continuation, ids_of, raw_session
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

PROMPT = tiny.random_ids(20)


async def in_another_task(work):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(work)


async def test_three_tasks_can_make_read_and_close_one_stream(model):
    session, streams, seen = raw_session(model, PROMPT), [], []

    async def make():
        streams.append(await session.stream(max_tokens=12, ignore_eos=True).__aenter__())

    async def read():
        seen.extend([(await anext(streams[0])).id for _ in range(5)])

    await in_another_task(make)
    await in_another_task(read)
    await in_another_task(streams[0].aclose)
    assert [token async for token in streams.pop()] == []
    seen += [token.id async for token in session.stream()]
    assert seen == await continuation(model, PROMPT, 12)


async def test_a_bare_break_leaves_nothing_behind(model):
    session = raw_session(model, PROMPT)
    for _ in range(12):
        async for _ in session.stream(ignore_eos=True):
            break
        gc.collect(1)
    assert session.reply.finish_reason is None
    assert ids_of(session.reply) == await continuation(model, PROMPT, 12)


async def test_a_change_takes_the_session_over_from_an_idle_stream(model):
    session = raw_session(model, PROMPT)
    stream = session.stream(ignore_eos=True)
    first = await anext(stream)
    session.append([1, 2])
    with pytest.raises(moe_sdk.SessionBusyError, match="taken"):
        await anext(stream)
    reply = await session.generate(max_tokens=6, ignore_eos=True)
    assert ids_of(reply) == await continuation(model, [*PROMPT, first.id, 1, 2], 6)


async def test_a_second_task_cannot_take_a_session_that_is_awaited(model):
    session = raw_session(model, PROMPT)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: session.generate(max_tokens=200, ignore_eos=True))
        while len(session.tokens) <= len(PROMPT):
            await anyio.lowlevel.checkpoint()
        for call in (session.stream, lambda: session.append([1])):
            with pytest.raises(moe_sdk.SessionBusyError, match="another task"):
                call()
    assert ids_of(session.reply) == await continuation(model, PROMPT, 200)


async def test_sixteen_sessions_share_steps_and_equal_their_solo_runs(model):
    prompts = [tiny.random_ids(3 + 7 * seed, seed) for seed in range(16)]
    replies = {}

    async def run(index):
        replies[index] = await continuation(model, prompts[index], 60)

    async with anyio.create_task_group() as tasks:
        for index in range(16):
            tasks.start_soon(run, index)
    assert model.stats().steps < 16 * 60 / 2
    for index, prompt in enumerate(prompts):
        assert replies[index] == await continuation(model, prompt, 60)


async def test_max_tokens_counts_down_is_granted_again_or_starts_anew(model):
    session = raw_session(model, PROMPT)
    await anext(session.stream(max_tokens=5, ignore_eos=True))
    assert len((await session.generate()).tokens) == 5
    assert len((await session.generate()).tokens) == 10
    reply = await session.generate(max_tokens=2)
    assert ids_of(reply) == await continuation(model, PROMPT, 12)
    reasons = [token.finish_reason for token in reply.tokens]
    assert [index for index, reason in enumerate(reasons) if reason == "length"] == [4, 9, 11]


async def test_a_resume_keeps_omitted_keywords_and_none_clears_them(model):
    session = raw_session(model, PROMPT)
    await session.generate(max_tokens=1, ignore_eos=True, logprobs=1)
    await session.generate()
    reply = await session.generate(logprobs=None)
    assert [token.logprob is None for token in reply.tokens] == [False, False, True]


async def test_new_sampling_discards_the_tokens_that_ran_ahead(model):
    session = raw_session(model, PROMPT)
    first = await anext(session.stream(max_tokens=9, ignore_eos=True))
    await until(lambda: model.stats().steps >= 3)
    reply = await session.generate(sampling=GREEDY)
    assert ids_of(reply)[1:] == await continuation(model, [*PROMPT, first.id], 8, GREEDY)


async def test_a_finished_reply_yields_nothing_more(model, script):
    script(b"ok")
    session = model.session()
    reply = await session.generate("Hi")
    assert (reply.text, reply.finish_reason, ids_of(reply)) == ("ok", "stop", [*b"ok", tiny.END])
    assert [token async for token in session.stream()] == []
    assert await session.generate() == reply


async def test_replies_without_a_seed_differ_and_report_theirs(model):
    first, second = [
        await raw_session(model, PROMPT, None).generate(max_tokens=30, ignore_eos=True)
        for _ in range(2)
    ]
    assert first.seed != second.seed
    assert ids_of(first) != ids_of(second)
    assert await continuation(model, PROMPT, 30, Sampling(seed=first.seed)) == ids_of(first)


async def test_a_drawn_seed_lasts_through_a_resume(model):
    session = raw_session(model, PROMPT, None)
    seed = (await session.generate(max_tokens=10, ignore_eos=True)).seed
    reply = await session.generate(sampling=Sampling(top_k=0))
    assert ids_of(reply) == await continuation(model, PROMPT, 20, Sampling(seed=seed))


async def test_one_seed_gives_one_reply_cold_warm_and_beside_others(model):
    session = model.session(sampling=SEEDED)
    cold = await session.generate("Hello there", max_tokens=40, ignore_eos=True)
    session.set_messages([])
    warm = await session.generate("Hello there", max_tokens=40, ignore_eos=True)
    assert session.stats().reused_tokens > 0
    async with anyio.create_task_group() as tasks:
        for seed in range(3):
            tasks.start_soon(continuation, model, tiny.random_ids(200, seed), 40)
        crowded = await model.session(sampling=SEEDED).generate(
            "Hello there", max_tokens=40, ignore_eos=True
        )
    assert cold == warm == crowded


def test_two_processes_draw_different_seeds(folder, anyio_backend):
    program = (
        "import sys, anyio, moe_sdk\n"
        "async def main():\n"
        "    async with moe_sdk.load(sys.argv[1]) as model:\n"
        "        reply = await model.session().generate('Hi', max_tokens=30, ignore_eos=True)\n"
        "        print([reply.seed, [token.id for token in reply.tokens]])\n"
        "anyio.run(main, backend=sys.argv[2])"
    )
    command = [sys.executable, "-W", "error", "-c", program, folder, anyio_backend]
    first, second = (json.loads(subprocess.check_output(command)) for _ in range(2))
    assert first[0] != second[0]
    assert first[1] != second[1]

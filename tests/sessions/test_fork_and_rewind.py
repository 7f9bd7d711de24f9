"""Branches share their state, and going back is as if nothing had come after."""

import functools

import anyio
import pytest

import moe_sdk
from moe_sdk import Sampling
from tests.support import tiny
from tests.support.sessions import SEEDED, ids_of, raw_session, settled, together
from tests.support.turns import DIGITS, Work, answer, assert_as_if_cold, bits
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

PROMPT = tiny.random_ids(333)


async def used_bytes(model):
    await settled(model)
    return model._loaded.native.used_state_bytes()


async def test_forks_share_state_until_they_write_and_equal_cold_runs(any_model):
    parent = raw_session(any_model, PROMPT)
    await parent.prefill()
    before, work = await used_bytes(any_model), Work(any_model)
    forks = [parent.fork() for _ in range(5)]
    assert await used_bytes(any_model) == before
    parent.rewind(10)  # which takes nothing from the forks
    for number, fork in enumerate(forks):
        fork.append([number])
    replies = await together(*(functools.partial(answer, fork, count=40) for fork in forks))
    assert work.tokens == 5 * 40
    for fork, tokens in zip(forks, replies, strict=True):
        assert (fork.stats().evaluated_tokens, fork.stats().reused_tokens) == (1, len(PROMPT))
        await assert_as_if_cold(any_model, fork, tokens)


async def test_a_fork_in_mid_stream_goes_on_as_its_parent_does(any_model):
    parent, reports = raw_session(any_model, PROMPT, Sampling(temperature=1)), []
    stream = parent.stream(max_tokens=60, ignore_eos=True, logprobs=2, on_progress=reports.append)
    for _ in range(20):
        await anext(stream)
    fork, reported = parent.fork(), len(reports)
    assert (fork.tokens, fork.reply) == (parent.tokens, parent.reply)
    async for _ in stream:
        pass
    assert await fork.generate() == parent.reply
    assert fork.stats().evaluated_tokens <= (80 if any_model.plan.checkpoint_tokens else 0)
    assert len(reports) == reported


async def test_forks_of_a_question_draw_their_own_seeds(model):
    parent = model.session(system="Be brief.", priority=3)
    parent.add("user", "Hi")
    forks = [parent.fork() for _ in range(3)]
    seeds = {(await fork.generate(max_tokens=3)).seed for fork in forks}
    assert (len(seeds), forks[0].priority) == (3, 3)
    assert (parent.reply, len(parent.messages)) == (None, 2)


async def test_a_closed_session_has_no_forks(model):
    session = raw_session(model, PROMPT)
    session.close()
    for call in (session.fork, lambda: session.rewind(0)):
        with pytest.raises(moe_sdk.ClosedError):
            call()


async def test_rewinding_past_a_window_equals_an_unbroken_run(any_model):
    session = raw_session(any_model, PROMPT, Sampling(temperature=1, presence_penalty=0.5))
    unbroken = await answer(session, count=400)
    reply = session.reply
    for kept in (399, 390, 300, 200, 41, 1):
        session.rewind(len(PROMPT) + kept)
        assert (session.reply.tokens, session.reply.finish_reason) == (reply.tokens[:kept], None)
        before = session.stats().evaluated_tokens
        assert bits([token async for token in session.stream()]) == bits(unbroken[kept:])
        assert session.reply == reply
        assert session.stats().evaluated_tokens - before <= min(
            any_model.plan.checkpoint_tokens, kept
        )


async def test_a_raw_session_can_go_back_into_its_prompt_or_to_nothing(any_model):
    session = raw_session(any_model, PROMPT)
    await answer(session)
    session.append([1, 2, 3])
    session.rewind(100)
    assert (session.tokens, session.reply) == (PROMPT[:100], None)
    await assert_as_if_cold(any_model, session, await answer(session))
    session.rewind(0)
    with pytest.raises(ValueError, match="empty"):
        session.stream()
    session.append([5])
    await assert_as_if_cold(any_model, session, await answer(session))


async def test_going_back_to_a_replys_start_tries_again_at_no_cost(any_model):
    session = any_model.session()
    first = await session.generate("x" * 300, max_tokens=150, ignore_eos=True)
    before = session.stats().evaluated_tokens
    session.rewind(first.tokens[0].position)
    assert session.messages == [{"role": "user", "content": "x" * 300}]
    second = await session.generate()
    assert (len(second.tokens), session.stats().evaluated_tokens) == (150, before)
    assert second.seed != first.seed


TEXT = "añ日本🙂 STO STOP"


@pytest.mark.parametrize("kept", range(1, len(TEXT.encode())))
@pytest.mark.parametrize("way", ["rewind", "fork", "restore"])
async def test_resuming_inside_a_character_or_a_stop_string_loses_nothing(
    agent, tmp_path, way, kept
):
    model = await agent(TEXT, TEXT)
    session = model.session(sampling=SEEDED)
    unbroken = await session.fork().generate("Hi", stop="STOP")
    assert unbroken.text == "añ日本🙂 STO "
    if way == "rewind":
        await session.generate("Hi", stop="STOP")
        session.rewind(unbroken.tokens[kept].position)
    else:
        stream = session.stream("Hi", stop="STOP")
        for _ in range(kept):
            await anext(stream)
        await session.save(tmp_path / "saved")
        session = session.fork() if way == "fork" else await model.restore(tmp_path / "saved")
    assert session.reply.text == "".join(token.text for token in unbroken.tokens[:kept])
    assert await session.generate() == unbroken


async def test_rewinding_through_appended_text_keeps_the_message_true(model, script):
    script(b"ST" + bytes(5) + b"yz")
    session = model.session(sampling=DIGITS)
    start = (await session.generate("Hi", stop="STOP", max_tokens=2)).tokens[0].position
    session.append("ab日")
    assert (await session.generate()).text == "STab日yz"
    for kept, text in ((8, "STab日y"), (7, "STab日"), (6, "STab"), (3, "STa"), (2, "")):
        session.rewind(start + kept)
        assert session.messages[-1] == {"role": "assistant", "content": text}


async def test_a_character_that_appended_ids_begin_is_completed(model, script):
    script("日".encode())
    session = model.session()
    session.add("user", "Hi")
    session.append(list("日".encode()[:2]))
    assert (await session.generate()).text == "日"


async def test_a_rewind_that_cannot_be_made_changes_nothing(model):
    session = model.session(sampling=SEEDED)
    stream = session.stream("Hi", max_tokens=9, ignore_eos=True)
    start = (await anext(stream)).position
    for length, error in ((start - 1, "set_messages"), (start + 2, "has"), (-1, "from 0")):
        with pytest.raises(ValueError, match=error):
            session.rewind(length)
    with pytest.raises(TypeError):
        session.rewind(1.5)
    assert len([token async for token in stream]) == 8
    session.add("user", "More")
    with pytest.raises(ValueError, match="added since"):
        session.rewind(start)
    assert len(session.messages) == 3


async def test_a_rewind_takes_the_session_over(model):
    session = raw_session(model, PROMPT)
    stream = session.stream(ignore_eos=True)
    first = await anext(stream)
    session.rewind(len(PROMPT))
    with pytest.raises(moe_sdk.SessionBusyError):
        await anext(stream)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: session.generate(ignore_eos=True))
        await until(lambda: len(session.tokens) > len(PROMPT))
        with pytest.raises(moe_sdk.SessionBusyError):
            session.rewind(1)
        assert ids_of(session.fork().reply)[0] == first.id
        session.stop()

"""No token is evaluated twice because it belongs to another session, or to one that has gone."""

import functools
import gc
import shutil

import anyio
import psutil
import pytest

import moe_sdk
from moe_sdk._scheduler.sequence_cache import MOST_CLOSED_SEQUENCES
from tests.support import tiny
from tests.support.sessions import cold, raw_session, settled, together
from tests.support.turns import DIGITS, Work, answer, assert_as_if_cold, bits, digits

pytestmark = pytest.mark.anyio

SYSTEM = digits(700)


def evaluated(*sessions):
    return sum(session.stats().evaluated_tokens for session in sessions)


@pytest.mark.parametrize("fate", ["open", "closed", "dropped"])
async def test_a_system_prompt_is_evaluated_once(any_model, fate):
    first = any_model.session(system=SYSTEM, sampling=DIGITS)
    await answer(first, "a" * 150, 100)
    if fate == "closed":
        first.close()
    elif fate == "dropped":
        del first
    second, work = any_model.session(system=SYSTEM, sampling=DIGITS), Work(any_model)
    tokens = await answer(second, "b" * 20)
    stats, prompt = second.stats(), tokens[0].position
    assert stats.reused_tokens > len(SYSTEM)
    assert stats.evaluated_tokens == prompt - stats.reused_tokens == work.tokens - 11
    await assert_as_if_cold(any_model, second, tokens)


async def test_a_history_resent_in_a_new_session_costs_only_its_new_turn(any_model):
    messages = [{"role": "system", "content": SYSTEM}]
    for turn in range(4):
        session = any_model.session(sampling=DIGITS)
        session.set_messages([*messages, {"role": "user", "content": digits(30, turn)}])
        tokens = await answer(session, count=90)
        assert turn == 0 or evaluated(session) == 1 + len("E\nSuser\n") + 30 + len(
            "E\nSassistant\n"
        )
        messages = session.messages
        session.close()
        await settled(any_model)  # state that a step holds is shared, not taken
    assert len(any_model._loaded.scheduler.cache) == 1
    await assert_as_if_cold(any_model, session, tokens)


@pytest.mark.parametrize("length", [9, 60, 1300])
async def test_identical_prompts_at_once_are_evaluated_once(any_model, length):
    prompt, work = tiny.random_ids(length), Work(any_model)
    sessions = [raw_session(any_model, prompt, moe_sdk.Sampling(seed=seed)) for seed in range(6)]
    replies = await together(*(functools.partial(answer, session) for session in sessions))
    assert evaluated(*sessions) == length
    assert work.tokens == length - 1 + 6 * 12
    for session, tokens in zip(sessions, replies, strict=True):
        await assert_as_if_cold(any_model, session, tokens)


async def test_prompts_at_once_evaluate_what_they_share_once(any_model):
    start, document = tiny.random_ids(301), [290, *tiny.random_ids(650, 1)]
    prompts = [start + document * (n % 2) + [270 + n] * 40 for n in range(6)]
    sessions = [raw_session(any_model, prompt) for prompt in prompts]
    replies = await together(*(functools.partial(answer, session) for session in sessions))
    assert evaluated(*sessions) == len(start) + len(document) + 6 * 40
    for session, tokens in zip(sessions, replies, strict=True):
        await assert_as_if_cold(any_model, session, tokens)


async def test_a_prompt_that_waits_for_another_reports_progress_and_outlives_it(any_model):
    prompt, reports = tiny.random_ids(2600), []
    leader, follower = raw_session(any_model, prompt), raw_session(any_model, prompt)
    leader.priority = 1

    async def lead():
        with pytest.raises(moe_sdk.ClosedError):
            await leader.prefill(on_progress=lambda progress: progress.done and leader.close())

    _, tokens = await together(lead, lambda: answer(follower, on_progress=reports.append))
    assert evaluated(leader, follower) == len(prompt)
    assert 0 < evaluated(leader) < len(prompt)
    done = [report.done for report in reports]
    assert (done, done[-1], len(done) > 3) == (sorted(set(done)), len(prompt), True)
    await assert_as_if_cold(any_model, follower, tokens)


async def test_a_branch_point_without_a_checkpoint_gets_one(any_model):
    start = tiny.random_ids(333)
    sessions = [raw_session(any_model, start + [270 + n] * 200) for n in range(4)]
    for session in sessions:
        tokens = await answer(session)
    assert [evaluated(session) for session in sessions[2:]] == [200, 200]
    await assert_as_if_cold(any_model, sessions[-1], tokens)


@pytest.mark.parametrize("order", [1, -1])
async def test_every_prefix_of_cached_tokens_equals_a_cold_run(any_model, order):
    ids = tiny.random_ids(140)
    await raw_session(any_model, ids).prefill()
    interval = any_model.plan.checkpoint_tokens
    for length in range(1, len(ids) + 1)[::order]:
        session = raw_session(any_model, ids[:length])
        tokens = await answer(session, count=2)
        assert evaluated(session) <= max(1, min(interval, length))
        await assert_as_if_cold(any_model, session, tokens)


DROPS_REASONING = tiny.TEMPLATE.replace("message.content", "message.content.split('|')[-1]")


async def test_a_template_that_drops_old_reasoning_costs_only_what_changed(source, tmp_path):
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    tiny.write_tokenizer(tmp_path, DROPS_REASONING)

    async def turn(prompt):
        """The tokens that were evaluated beyond those that changed."""
        before, counted = session.tokens, evaluated(session)
        if prompt is not None:
            session.add("user", prompt)
        await session.prefill()
        same = next((n for n, (a, b) in enumerate(zip(before, session.tokens)) if a != b), 0)  # noqa: B905
        extra = evaluated(session) - counted - (len(session.tokens) - same)
        await answer(session, count=100)
        session.append("|")
        return extra, await answer(session)

    async with moe_sdk.load(tmp_path) as model:
        session = model.session(sampling=DIGITS)
        for number in range(10):
            extra, tokens = await turn(digits(80, number))
            assert 0 <= extra <= 13  # from just before the last reply, whose start may be the same
        await assert_as_if_cold(model, session, tokens)

        messages = session.messages[:-1]
        messages[14]["content"] = "edited"
        session.set_messages(messages)
        extra, tokens = await turn(None)
        assert 0 <= extra <= model.plan.checkpoint_tokens
        await assert_as_if_cold(model, session, tokens)


async def test_one_session_can_take_turns_between_conversations(any_model):
    session = any_model.session(sampling=DIGITS)
    chats = [[{"role": "user", "content": letter * 200}] for letter in "ab"]
    replies = []
    for messages in chats * 2:
        session.set_messages(messages)
        replies.append((bits(await answer(session)), evaluated(session)))
    assert replies[2:] == [(replies[0][0], replies[1][1]), replies[1]]


async def test_a_templates_date_is_fixed_for_a_session(spare_folder, tmp_path):
    tiny.write_tokenizer(spare_folder, "{{ strftime_now('%S%f') }}" + tiny.TEMPLATE)
    async with moe_sdk.load(spare_folder) as model:
        session = model.session(sampling=DIGITS)
        await answer(session, "Hi")
        first_turn = session.tokens
        await session.save(tmp_path / "saved")
        for later in (session.fork(), await model.restore(tmp_path / "saved"), session):
            await answer(later, "Again")
            assert later.tokens[: len(first_turn)] == first_turn


async def test_logits_neither_use_state_nor_leave_any(model):
    ids = tiny.random_ids(100)
    await model.logits(ids)
    await settled(model)
    assert model.stats().state_bytes == 0


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_memory_is_flat_over_five_thousand_sessions(model, anyio_backend):
    async def open_and_drop(numbers):
        for number in numbers:
            session = model.session(system=SYSTEM)
            # Of few words, since the tokenizer's library caches up to 10,000 different ones.
            await session.generate(" ".join(f"{number:04}" * 6), max_tokens=2)
            assert number == 0 or session.stats().reused_tokens > len(SYSTEM)
        gc.collect()
        return psutil.Process().memory_info().rss, model.stats().state_bytes

    early = await open_and_drop(range(1000))
    late = await open_and_drop(range(1000, 5000))
    assert late[1] == early[1]
    assert late[0] - early[0] < 2 << 20
    assert len(model._loaded.scheduler.cache) <= MOST_CLOSED_SEQUENCES + 1


async def test_a_cold_session_is_really_cold(model):
    prompt = tiny.random_ids(100)
    await raw_session(model, prompt).prefill()
    session = cold(raw_session(model, prompt))
    await session.prefill()
    assert evaluated(session) == 100


async def test_forks_that_are_dropped_do_not_pile_up(model):
    session = raw_session(model, tiny.random_ids(100))
    await session.prefill()
    for _ in range(3 * MOST_CLOSED_SEQUENCES):
        session.fork()
    assert len(model._loaded.scheduler.cache) <= MOST_CLOSED_SEQUENCES + 2


async def test_a_prompt_does_not_wait_for_one_that_was_stopped(model):
    talker = raw_session(model, [1])
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: talker.generate(ignore_eos=True))
        for attempt in range(60):
            prompt = tiny.random_ids(60, attempt)
            with anyio.move_on_after(attempt / 1e5):
                await answer(raw_session(model, prompt))
            assert len(await answer(raw_session(model, prompt), count=1)) == 1
        assert not talker.reply.finish_reason
        talker.stop()

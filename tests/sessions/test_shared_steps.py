"""Sessions share steps and Experts, and none holds another up for long."""

import functools

import anyio
import pytest

import moe_sdk
from moe_sdk._scheduler.scheduler import MOST_ENTRIES
from tests.support import tiny
from tests.support.caches import Since, cached
from tests.support.sessions import continuation, raw_session, settled, together
from tests.support.turns import Work, answer, assert_as_if_cold
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


async def test_sixteen_sessions_at_once_share_steps_and_equal_their_solo_runs(any_model):
    prompts = [[270 + n, *tiny.random_ids(3 + 19 * n, n)] for n in range(16)]
    sessions = [raw_session(any_model, prompt) for prompt in prompts]
    await together(*(session.prefill for session in sessions))
    await settled(any_model)
    since = Since(any_model)
    first = await together(*(functools.partial(answer, each, count=8) for each in sessions))
    assert since.steps == 8
    rest = await together(*(functools.partial(answer, each, count=40) for each in sessions))
    replies = map(list.__add__, first, rest)
    for session, prompt, tokens in zip(sessions, prompts, replies, strict=True):
        assert session.stats().evaluated_tokens == len(prompt)
        await assert_as_if_cold(any_model, session, tokens)


async def test_more_sessions_than_a_step_holds_take_turns(model):
    count, order = MOST_ENTRIES + 50, []

    async def read(number):
        async for _ in raw_session(model, [number, 1]).stream(max_tokens=30, ignore_eos=True):
            order.append(number)

    await together(*(functools.partial(read, number) for number in range(count)))
    assert len(order) == 30 * count
    assert len(set(order[: len(order) // 3])) == count


async def test_an_expert_is_read_once_a_step_for_all_its_sessions(folder):
    async with cached(folder, 1) as model:
        sessions = [raw_session(model, [number]) for number in range(30)]
        since = Since(model)
        await together(*(functools.partial(answer, each, count=1) for each in sessions))
        assert (since.steps, since.expert_misses) == (1, 2 * 7)


async def decode_beside(model, prompt):
    """For each token of a reply, how many tokens had gone through each layer's Experts by then."""
    talker, reader, seen = raw_session(model, [1]), raw_session(model, prompt), []

    async def talk():
        async for _ in talker.stream(ignore_eos=True):
            seen.append(model.experts.usage().sum(axis=1) // model.plan.experts_per_token)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(talk)
        await until(lambda: seen)
        seen.clear()
        tokens = await answer(reader, count=2)
        talker.stop()
    assert reader.stats().evaluated_tokens == len(prompt)
    return seen, reader, tokens, talker


@pytest.fixture(scope="module")
def deep_folder(tmp_path_factory):
    """A layer of a chunk takes far longer than the event loop needs for a token."""
    shape = {"hidden_size": 192, "num_hidden_layers": 6, "intermediate_size": 256}
    return tiny.save(tiny.granite(**shape), tmp_path_factory.mktemp("deep"))


@pytest.mark.slow
async def test_a_reply_goes_on_between_the_layers_of_a_long_prompt(deep_folder):
    async with moe_sdk.load(deep_folder) as model:
        seen, *_ = await decode_beside(model, tiny.random_ids(8000))
        chunk = model.plan.step_tokens
        # Replies go through every layer. So do prompts, but for the last, which keeps no state.
        passed = {(int(counts[0] - counts[5]), int(counts[4] - counts[5])) for counts in seen}
        paused_in = {first // chunk for first, fifth in passed if first - fifth > chunk // 2}
        assert len(paused_in) >= 12


async def test_a_prompt_that_pauses_for_a_reply_gives_the_same_bits(any_model):
    _, reader, tokens, talker = await decode_beside(any_model, tiny.random_ids(1500))
    await assert_as_if_cold(any_model, reader, tokens)
    assert talker.tokens[1:] == await continuation(any_model, [1], len(talker.tokens) - 1)


async def test_from_disk_a_prompt_beside_a_reply_does_not_reread_the_model(deep_folder):
    prompt = tiny.random_ids(1024)
    async with cached(deep_folder, 2, context_length=4096, memory="60MiB") as model:
        plan, since = model.plan, Since(model)
        seen, _, _, talker = await decode_beside(model, prompt)
        reply_steps = len(talker.tokens) + 8 + 2
        chunks = -(-len(prompt) // plan.step_tokens)
        most = plan.layers * (
            chunks * plan.experts_per_layer + reply_steps * plan.experts_per_token
        )
        assert len(seen) > chunks
        assert since.expert_misses <= most


async def test_a_reader_that_stops_holds_nobody_up(any_model):
    stalled = raw_session(any_model, [1])
    stream = stalled.stream(ignore_eos=True, logprobs=2)
    tokens, work = [await anext(stream)], Work(any_model)
    assert len(await answer(raw_session(any_model, [2]), count=100)) == 100
    assert work.tokens <= 100 + 8
    tokens += [await anext(stream) for _ in range(20)]
    await assert_as_if_cold(any_model, stalled, tokens)


@pytest.mark.parametrize("priority", [0, 1])
async def test_long_prompts_take_turns_unless_one_has_priority(model, priority):
    chunks = []

    async def prefill(number):
        session = raw_session(model, tiny.random_ids(4 * model.plan.step_tokens, number))
        session.priority = priority * number
        await session.prefill(on_progress=lambda progress: progress.done and chunks.append(number))

    await together(*(functools.partial(prefill, number) for number in (0, 1)))
    first_half = chunks[: len(chunks) // 2]
    assert set(first_half) == ({1} if priority else {0, 1})


@pytest.mark.slow
async def test_a_cancelled_prompt_is_free_at_once_though_its_step_goes_on(deep_folder):
    # The fast kernels end the step within a stall of a busy machine.
    async with moe_sdk.load(deep_folder, threads=1, isa="scalar") as model:
        other, session = (raw_session(model, tiny.random_ids(250, seed)) for seed in (1, 2))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(other.prefill)
            tasks.start_soon(session.prefill)
            await until(lambda: model.experts.usage().any())
            session.stop()
            session.rewind(3)
            tokens = await answer(session, count=1)
            assert other.stats().evaluated_tokens == 0
        await assert_as_if_cold(model, session, tokens)

"""No drafter changes a reply, and a good one saves steps."""

import collections
import functools
import math
import random

import anyio
import pytest

import moe_sdk
from moe_sdk import Sampling
from moe_sdk.drafting import ModelDrafter, NGramDrafter, PredictionDrafter
from tests.support import tiny
from tests.support.caches import Since
from tests.support.sessions import GREEDY, cold, ids_of, raw_session, together
from tests.support.turns import answer, assert_as_if_cold, bits

pytestmark = pytest.mark.anyio

PROMPT = tiny.random_ids(50)
WARM = Sampling(temperature=0.8, seed=3, repetition_penalty=1.2, presence_penalty=0.3)
COUNT = 90


class Knowing:
    """Knows the reply, and passes its next tokens through `change`."""

    def __init__(self, tokens, change=lambda ids: ids, start=PROMPT):
        self.text = start + [token.id for token in tokens]
        self.change = change

    async def propose(self, tokens, limit):
        assert list(tokens) == self.text[: len(tokens)]
        assert limit > 0
        return self.change(self.text[len(tokens) :][:limit])


async def plain(model, sampling=WARM, count=COUNT, **keywords):
    return await answer(cold(raw_session(model, PROMPT, sampling)), count=count, **keywords)


def partly(ids, chance=random.Random(0)):  # noqa: B008
    return [token if chance.random() < 0.75 else chance.randrange(300) for token in ids]


CHANGES = {
    "perfect": lambda ids: ids,
    "wrong": lambda ids: [(token + 1) % 300 for token in ids],
    "partly right": partly,
    "out of range": lambda ids: [*ids[:2], 300, -1, 2**70],
    "too long": lambda ids: ids + [1] * 100,
    "empty": lambda ids: (),
}


@pytest.mark.parametrize("sampling", [GREEDY, WARM], ids=["greedy", "sampled"])
async def test_no_drafter_changes_a_reply(any_model, sampling):
    expected = await plain(any_model, sampling)
    for name, change in CHANGES.items():
        for length in (1, 5, 32, "auto") if name == "partly right" else (7,):
            session, steps = cold(raw_session(any_model, PROMPT, sampling)), []
            since = Since(any_model)
            keywords = {"drafter": Knowing(expected, change), "draft_length": length}
            tokens = await answer(session, count=COUNT, on_verify=steps.append, **keywords)
            assert bits(tokens) == bits(expected)

            stats = session.stats()
            assert stats.evaluated_tokens == len(PROMPT)
            assert stats.drafted_tokens == sum(len(step.proposed) for step in steps)
            accepted = sum(step.accepted for step in steps)
            assert stats.accepted_tokens == accepted == sum(token.drafted for token in tokens)
            assert since.steps == COUNT - accepted
            for step in steps:
                assert [t.id for t in step.tokens[:-1]] == list(step.proposed[: step.accepted])
            if name in ("perfect", "too long"):
                assert (since.steps, stats.drafted_tokens) == (2 + COUNT // 8, accepted)
            elif name in ("wrong", "empty"):
                assert accepted == 0


async def test_state_after_drafts_serves_rewinds_forks_and_other_sessions(any_model):
    expected = await plain(any_model, count=200)
    session = raw_session(any_model, PROMPT, WARM)
    stream = session.stream(
        max_tokens=200,
        ignore_eos=True,
        logprobs=2,
        drafter=Knowing(expected, partly),
        draft_length=9,
    )
    async for token in stream:
        if token.position % 23 == 0:
            fork, done = session.fork(), token.position + 1 - len(PROMPT)
            assert bits(await answer(fork, count=3)) == bits(expected[done : done + 3])
            assert fork.stats().drafted_tokens == 0
            assert fork.stats().evaluated_tokens <= 80
    session.rewind(len(PROMPT) + 170)
    assert bits(await answer(session, count=30)) == bits(expected[170:])
    assert session.stats().accepted_tokens > 100


async def test_a_draft_stops_at_the_end_token_a_stop_string_and_the_contexts_end(source):
    async with moe_sdk.load(source, context_length=len(PROMPT) + 40) as model:
        sampling = Sampling(temperature=1, seed=1, logit_bias=dict.fromkeys(b"abcdefghij", 30))
        whole = await plain(model, sampling, count=None)
        assert whole[-1].finish_reason == "context"
        text = "".join(token.text for token in whole)
        for stop in (None, [whole[6].id], text[20:23]):
            expected = await plain(model, sampling, count=None, stop=stop)
            session, drafter = raw_session(model, PROMPT, sampling), Knowing(whole)
            tokens = await answer(session, count=None, stop=stop, drafter=drafter, draft_length=32)
            assert (tokens, session.tokens) == (expected, PROMPT + [t.id for t in expected])
            if stop:
                session.append([1])
                await assert_as_if_cold(model, session, await answer(session, count=3))

        ending = Sampling(temperature=1, seed=2, logit_bias={tiny.END: 5})
        whole = await plain(model, ending, count=None)
        expected = await raw_session(model, PROMPT, ending).generate()
        session = raw_session(model, PROMPT, ending)
        assert await session.generate(drafter=Knowing(whole), draft_length=30) == expected
        assert expected.tokens[-1].id == tiny.END


@pytest.mark.parametrize("fault", [KeyError("own"), StopAsyncIteration(), "text", [1.5], None])
async def test_a_drafters_error_leaves_the_session_whole(any_model, fault):
    def change(ids):
        if len(session.tokens) < len(PROMPT) + 20:
            return ids
        if isinstance(fault, Exception):
            raise fault
        return fault

    expected, session = await plain(any_model), raw_session(any_model, PROMPT, WARM)
    with pytest.raises(
        {KeyError: KeyError, StopAsyncIteration: RuntimeError}.get(type(fault), TypeError)
    ):
        await answer(session, count=COUNT, drafter=Knowing(expected, change), draft_length=4)
    assert bits((await session.generate(drafter=None)).tokens) == bits(expected)


async def test_a_callbacks_error_loses_no_token(model):
    def fail(_):
        raise KeyError

    expected, seen, session = await plain(model), [], raw_session(model, PROMPT, WARM)
    keywords = {"drafter": Knowing(expected), "draft_length": 4, "on_verify": fail}
    session.stream(max_tokens=COUNT, ignore_eos=True, logprobs=2, **keywords)
    while len(seen) < COUNT:
        try:
            async for token in session.stream():
                seen.append(token)
        except KeyError:
            pass
    assert bits(seen) == bits(expected)


async def test_a_slow_drafter_delays_only_its_own_session(any_model):
    class Slow(Knowing):
        async def propose(self, tokens, limit):
            await other_is_done.wait()
            return await super().propose(tokens, limit)

    async def other():
        await plain(any_model, GREEDY)
        other_is_done.set()

    expected, other_is_done = await plain(any_model), anyio.Event()
    session = raw_session(any_model, PROMPT, WARM)
    with anyio.fail_after(30):
        tokens, _ = await together(
            lambda: answer(session, count=COUNT, drafter=Slow(expected)), other
        )
    assert bits(tokens) == bits(expected)


async def test_cancels_in_drafters_and_in_steps_lose_nothing(any_model):
    class Dawdling(Knowing):
        async def propose(self, tokens, limit):
            await anyio.sleep(chance.choice([0, 1e-3]))
            return await super().propose(tokens, limit)

    chance, seen = random.Random(0), []
    expected, session = await plain(any_model, count=300), raw_session(any_model, PROMPT, WARM)
    session.stream(max_tokens=300, ignore_eos=True, logprobs=2)
    while len(seen) < 300:
        drafter = chance.choice([None, *[Dawdling(expected, partly)] * 4])
        with anyio.move_on_after(chance.random() / 100):
            async for token in session.stream(drafter=drafter, draft_length=chance.randint(0, 12)):
                seen.append(token)
    assert bits(seen) == bits(expected)


async def test_drafts_share_their_steps_with_other_sessions(any_model):
    samplings = [Sampling(temperature=1, seed=seed) for seed in range(5)]
    expected = [await plain(any_model, sampling) for sampling in samplings]
    sessions = [raw_session(any_model, PROMPT, sampling) for sampling in samplings]
    asked, all_asked = collections.Counter(), collections.defaultdict(anyio.Event)

    class Punctual(Knowing):
        """Drafts when the others do, or the count of steps would depend on the machine's pace."""

        async def propose(self, tokens, limit):
            asked[len(tokens)] += 1
            if asked[len(tokens)] == len(sessions):
                all_asked[len(tokens)].set()
            await all_asked[len(tokens)].wait()
            return await super().propose(tokens, limit)

    async def steps_with(drafters):
        forks, since = [session.fork() for session in sessions], Since(any_model)
        read = functools.partial(answer, count=COUNT, draft_length=16)
        calls = [
            functools.partial(read, fork, drafter=drafter)
            for fork, drafter in zip(forks, drafters, strict=True)
        ]
        assert list(map(bits, await together(*calls))) == list(map(bits, expected))
        return since.steps

    # One for each round of drafts, and at most one for each session's first token.
    assert await steps_with(map(Punctual, expected)) <= math.ceil(COUNT / 17) + len(sessions)
    assert await steps_with([*(Knowing(tokens, partly) for tokens in expected[:4]), None]) <= 200


async def test_drafts_give_way_when_memory_is_short(source):
    length = len(PROMPT) + COUNT + 1
    least = (await moe_sdk.inspect(source, context_length=length)).least_budget_bytes
    async with moe_sdk.load(source, context_length=length, memory=least) as model:
        expected = await plain(model)
        sessions = [raw_session(model, PROMPT, WARM) for _ in range(2)]
        keywords = {"count": COUNT, "drafter": Knowing(expected, partly), "draft_length": 32}
        for tokens in await together(*(functools.partial(answer, s, **keywords) for s in sessions)):
            assert bits(tokens) == bits(expected)


async def test_verify_commits_the_accepted_tokens_and_the_next_in_one_step(any_model):
    ids = [token.id for token in await plain(any_model, count=70)]
    session = raw_session(any_model, PROMPT, GREEDY)
    session.stream(ignore_eos=True)
    await session.prefill()
    at = 0
    for right, wrong in ((3, [299, 1]), (0, []), (0, [299]), (5, []), (40, [299])):
        since, draft = Since(any_model), ids[at : at + right] + wrong
        step = await session.verify(draft, sampling=WARM)
        assert (step.proposed, step.accepted) == (tuple(draft), right)
        assert [token.id for token in step.tokens] == ids[at : at + right + 1]
        assert [token.drafted for token in step.tokens] == [True] * right + [False]
        assert since.steps == 1 + right // 33
        at += right + 1
    assert (session.stats().drafted_tokens, session.stats().accepted_tokens) == (52, 48)
    assert ids_of(await session.generate(max_tokens=70 - at)) == ids


async def test_verify_starts_a_reply_ends_with_it_and_commits_nothing_if_cancelled(model):
    sampling = Sampling(seed=2, temperature=1, logit_bias={tiny.END: 4})
    expected = await model.session(sampling=sampling).generate("Hi")
    session = model.session(sampling=sampling)
    session.add("user", "Hi")
    for attempt in range(10**6):
        with anyio.move_on_after(attempt / 2e4):
            step = await session.verify([*ids_of(expected), 1, 2])
            break
        assert not session.reply.tokens
    assert (step.accepted, step.tokens) == (len(expected.tokens), expected.tokens)
    assert session.messages[-1]["content"] == expected.text
    assert (await session.verify([1])).tokens == ()


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda session: session.generate(drafter=NGramDrafter), TypeError),
        (lambda session: session.generate(drafter=[1]), TypeError),
        (lambda session: session.generate(draft_length="long"), ValueError),
        (lambda session: session.generate(draft_length=-1), ValueError),
        (lambda session: session.generate(on_verify=1), TypeError),
        (lambda session: session.verify([300]), ValueError),
        (lambda session: session.verify("ab"), TypeError),
    ],
)
async def test_a_wrong_argument_raises_at_the_call(model, call, error):
    session = raw_session(model, PROMPT)
    with pytest.raises(error):
        await call(session)
    assert session.reply is None


async def test_a_second_model_shares_the_targets_draws(source):
    async with moe_sdk.Runtime() as runtime:
        model, twin = await runtime.load(source), await runtime.load(source, context_length=120)
        expected, drafter = await plain(model), ModelDrafter(twin)

        class Wrapper:
            async def propose(self, tokens, limit):
                return await drafter.propose(list(tokens), limit)

        for each in (drafter, Wrapper()):
            session = raw_session(model, PROMPT, WARM)
            tokens = await answer(session, count=COUNT, drafter=each, draft_length=6)
            assert bits(tokens) == bits(expected)
            assert session.stats().accepted_tokens == session.stats().drafted_tokens > 50
            assert each is not drafter or len(twin._loaded.scheduler.cache) == 1


async def test_a_model_with_another_vocabulary_is_refused(model, spare_folder, monkeypatch):
    monkeypatch.setattr(tiny, "MERGES", [("a", "b"), *tiny.MERGES[:-1]])
    tiny.write_tokenizer(spare_folder)
    async with moe_sdk.load(spare_folder) as other:
        with pytest.raises(ValueError, match="another vocabulary"):
            raw_session(model, PROMPT).stream(drafter=ModelDrafter(other))
    with pytest.raises(TypeError):
        ModelDrafter(spare_folder)


async def test_auto_stops_verifying_a_wrong_drafter_and_notices_when_it_mends(model, monkeypatch):
    # Time is left out: a step costs a tenth more for each drafted token, and a drafter nothing.
    tuner = "moe_sdk._generation.draft_length.Tuner"
    on_step = moe_sdk._generation.draft_length.Tuner.on_step
    monkeypatch.setattr(
        f"{tuner}.on_step", lambda t, n, _: on_step(t, n, t.plain_seconds * (1 + n / 10))
    )
    monkeypatch.setattr(f"{tuner}.on_proposal", lambda *_: None)
    monkeypatch.setattr("moe_sdk._generation.speculation._SHARE_OF_TIME_FOR_TRIALS", 1e9)

    def change(ids):
        return CHANGES["wrong" if len(session.tokens) < len(PROMPT) + 150 else "perfect"](ids)

    expected, session = await plain(model, count=300), raw_session(model, PROMPT, WARM)
    await answer(session, count=150, drafter=Knowing(expected, change))
    assert 0 < session.stats().drafted_tokens < 30
    await answer(session, count=150)
    assert bits(session.reply.tokens) == bits(expected)
    assert session.stats().accepted_tokens > 100


async def test_a_prediction_with_edits_is_mostly_accepted(model):
    expected = await plain(model, count=200)
    ids = [token.id for token in expected]
    old = [*ids[:40], 1, 2, 3, *ids[40:90], *ids[97:150], 4, *ids[151:]]
    session = raw_session(model, PROMPT, WARM)
    tokens = await answer(session, count=200, drafter=PredictionDrafter(old), draft_length=16)
    assert bits(tokens) == bits(expected)
    assert session.stats().accepted_tokens >= 165

"""`logits_processor`, and functions in `stop`."""

import re
import threading

import anyio
import numpy as np
import pytest

import moe_sdk
from moe_sdk.testing import scripted
from tests.support import tiny
from tests.support.loops import anyio_backend  # noqa: F401
from tests.support.sessions import GREEDY, cold, continuation, ids_of, raw_session

pytestmark = pytest.mark.anyio

START = [5, 6, 7, 8]
LONG = {"max_tokens": 24, "ignore_eos": True}


def unchanged(tokens, logits):
    return logits


class Oracle:
    """Proposes the right tokens, but for every fifth."""

    def __init__(self, whole):
        self.whole = [token + (at % 5 == 0) for at, token in enumerate(whole)]

    async def propose(self, tokens, limit):
        return self.whole[len(tokens) : len(tokens) + limit]


@pytest.mark.parametrize("drafts", [False, True])
async def test_a_processor_that_changes_nothing_gives_the_same_reply(any_model, drafts):
    sampling = moe_sdk.Sampling(
        temperature=0.9, top_p=0.9, seed=3, repetition_penalty=1.2, logit_bias={9: 2}
    )
    plain = await cold(raw_session(any_model, START, sampling)).generate(**LONG, logprobs=2)
    whole, seen = START + ids_of(plain), []

    def watch(tokens, logits):
        seen.append((tokens, logits))
        return logits

    session = cold(raw_session(any_model, START, sampling))
    more = {"drafter": Oracle(whole), "draft_length": 3} if drafts else {}
    assert await session.generate(**LONG, logprobs=2, logits_processor=watch, **more) == plain
    assert [tokens for tokens, _ in seen] == [whole[:end] for end in range(len(START), len(whole))]
    rows = await any_model.logits(whole[:-1], start=len(START) - 1)
    assert np.array_equal([logits for _, logits in seen], rows)
    assert (session.stats().accepted_tokens > 5) == drafts


async def test_the_reply_follows_the_returned_logits_and_logprobs_do_not(model):
    async def count(tokens, logits):
        await anyio.sleep(0)
        logits[len(tokens)] = np.inf
        return logits.astype(np.float64)

    session = raw_session(model, START)
    reply = await session.generate(max_tokens=3, logprobs=0, logits_processor=count)
    assert ids_of(reply) == [4, 5, 6]
    row = (await model.logits(START))[-1, : tiny.END + 1]
    assert reply.tokens[0].logprob == pytest.approx(row[4] - np.logaddexp.reduce(row), abs=1e-5)
    assert ids_of(await session.fork().generate(max_tokens=1))[-1] == 7
    freed = await session.generate(max_tokens=4, ignore_eos=True, logits_processor=None)
    assert ids_of(freed)[3:] != [7, 8, 9, 10]


async def test_it_works_with_a_format_and_with_verify(model):
    def no_a(tokens, logits):
        logits[ord("a")] = -np.inf
        return logits

    reply = await raw_session(model, START).generate(
        response_format="[abc]{12}", logits_processor=no_a
    )
    assert re.fullmatch("[bc]{12}", reply.text)
    expected, session = await continuation(model, START, 6), raw_session(model, START)
    await session.generate(max_tokens=1, ignore_eos=True, logits_processor=unchanged)
    session.stream(max_tokens=None)
    step = await session.verify([*expected[1:4], expected[4] + 1])
    assert (step.accepted, session.tokens) == (3, START + expected[:5])


def fail(logits):
    raise KeyError("mine")


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (fail, KeyError, "mine"),
        (lambda logits: logits[:-1], ValueError, r"300 logits .* \(299,\)"),
        (lambda logits: logits[None], ValueError, r"\(1, 300\)"),
        (lambda logits: None, TypeError, "must return the logits"),
        (lambda logits: logits * np.nan, ValueError, "NaN"),
        (lambda logits: logits - np.inf, ValueError, "rules out every token"),
    ],
)
async def test_a_fault_comes_out_of_its_own_stream_which_resumes(model, spoil, error, message):
    faults = [spoil]

    def process(tokens, logits):
        return faults.pop()(logits) if faults and len(tokens) == 9 else logits

    session, other = raw_session(model, START), raw_session(model, START)
    beside = other.stream(**LONG)
    await anext(beside)
    with pytest.raises(error, match=message):
        await session.generate(**LONG, logits_processor=process)
    assert len(session.tokens) == 9
    expected = await continuation(model, START, 24)
    assert ids_of(await session.generate()) == ids_of(await other.generate()) == expected


async def test_a_slow_processor_holds_up_nobody_and_a_cancel_does_not_repeat_it(model):
    entered, release, calls = threading.Event(), threading.Event(), []

    def slow(tokens, logits):
        calls.append(len(tokens))
        entered.set()
        assert release.wait(30)
        return logits

    session = raw_session(model, START)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: session.generate(**LONG, logits_processor=slow))
        await anyio.to_thread.run_sync(entered.wait)
        expected = await continuation(model, START, 24)
        tasks.cancel_scope.cancel()
    release.set()
    assert ids_of(await session.generate()) == expected
    assert calls == list(range(4, 28))


async def test_a_stop_function_sees_the_answer_so_far_and_may_raise():
    seen, faults = [], [KeyError("mine")]

    def is_enough(text):
        if text == "é b" and faults:
            raise faults.pop()
        seen.append(text)
        return text.endswith(".")

    async with scripted(["<think>So.</think>é b. More."]) as model:
        session = model.session(sampling=GREEDY)
        with pytest.raises(KeyError, match="mine"):
            await session.generate("Hi", stop=["x", is_enough])
        assert session.reply.text == "é "
        reply = await session.generate()
        assert (reply.text, reply.finish_reason) == ("é b.", "stop")
        assert seen == ["é", "é ", "é b", "é b."]
        with pytest.raises(TypeError, match="not async"):
            session.stream("Hi", stop=anyio.sleep)

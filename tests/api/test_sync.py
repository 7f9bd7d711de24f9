"""`moe_sdk.sync`, from plain code, threads and running loops."""

import asyncio
import gc
import inspect
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import moe_sdk
from moe_sdk import sync
from moe_sdk._base.loops import Loop
from moe_sdk.drafting import ModelDrafter
from tests.support.sessions import continuation, ids_of, raw_session

START = [1, 2, 3]
LONG = {"max_tokens": 30, "ignore_eos": True}


@pytest.fixture(scope="module")
def expected(folder):
    async def run():
        async with moe_sdk.load(folder, threads=1) as model:
            return await continuation(model, START, 30)

    return asyncio.run(run())


@pytest.fixture
def model(folder):
    with sync.load(folder, threads=1) as loaded:
        yield loaded


def background_threads():
    return [each for each in threading.enumerate() if each.name == "moe_sdk runtime"]


@pytest.mark.parametrize("name", ["Model", "Session", "Stream"])
def test_every_member_is_mirrored_with_its_signature(name):
    mirror = getattr(sync, name)
    for member, value in vars(getattr(moe_sdk, name)).items():
        if isinstance(value, property):
            assert bool(getattr(mirror, member).fset) == bool(value.fset)
        elif not member.startswith("_"):
            method = getattr(mirror, member.replace("aclose", "close"))
            assert inspect.signature(method).parameters == inspect.signature(value).parameters
            assert not inspect.iscoroutinefunction(method)


def test_threads_get_the_async_reply(model, expected):
    def read(_):
        return [token.id for token in raw_session(model, START).stream(**LONG)]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(read, range(12))) == [expected] * 12


@pytest.mark.anyio
async def test_it_works_under_a_running_loop(folder, expected):
    with sync.load(folder, threads=1) as model:
        assert ids_of(raw_session(model, START).generate(**LONG)) == expected


def test_forks_files_drafters_and_the_rest(model, expected, tmp_path):
    session = raw_session(model, START)
    session.generate(max_tokens=10, ignore_eos=True)
    session.fork().save(tmp_path / "saved")
    restored = model.restore(tmp_path / "saved")
    reply = restored.generate(max_tokens=20, drafter=ModelDrafter(model), draft_length=3)
    assert (ids_of(reply), restored.stats().accepted_tokens > 0) == (expected, True)
    assert model.tokenizer.decode(model.tokenizer.encode("é")) == "é"
    assert model.experts.prefetch(model.experts.hot(2)) == 2
    assert model.logits(START).shape == (3, model.plan.vocabulary_size)
    with pytest.raises(AttributeError, match="temperature"):
        session.temperature = 0


def test_ctrl_c_while_waiting_pauses_the_reply(model, expected):
    session, ids, release = raw_session(model, START), [], threading.Event()

    def hold(tokens, logits):
        if len(tokens) == len(START) + 5 and not release.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            release.wait(10)
        return logits

    with pytest.raises(KeyboardInterrupt):
        ids.extend(token.id for token in session.stream(**LONG, logits_processor=hold))
    assert (len(ids), session.reply.finish_reason) == (5, None)
    release.set()
    assert ids + [token.id for token in session.stream()] == expected


@pytest.mark.parametrize("at", [1, 30])
def test_ctrl_c_after_a_token_was_fetched_loses_none(model, expected, monkeypatch, at):
    session, ids, call = raw_session(model, START), [], Loop.call
    stream, calls = session.stream(**LONG, resumable=False), iter(range(1, 100))

    def interrupted(loop, function):
        result = call(loop, function)
        if next(calls) == at:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(Loop, "call", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ids.extend(token.id for token in stream)
    assert ids + [token.id for token in session.stream()] == expected


def test_closing_ends_the_thread_and_leaves_the_history_readable(folder):
    model = sync.load(folder, threads=1)
    session = model.session()
    stream = session.stream("Hi", **LONG)
    next(stream)
    model.close()
    model.close()
    assert background_threads() == []
    assert session.messages[0] == {"role": "user", "content": "Hi"}
    for call in (lambda: next(stream), session.generate, model.session, session.fork):
        with pytest.raises(moe_sdk.ClosedError):
            call()
    stream.close()
    session.close()


def test_a_model_closes_when_it_and_its_sessions_are_dropped(folder, expected):
    session = raw_session(sync.load(folder, threads=1), START)
    gc.collect()
    assert ids_of(session.generate(**LONG)) == expected
    (thread,) = background_threads()
    del session
    gc.collect()
    thread.join(10)
    assert not thread.is_alive()


def test_a_failed_load_raises_its_own_error(tmp_path):
    with pytest.raises(moe_sdk.ModelFileError, match="is missing"):
        sync.load(tmp_path / "absent")
    with pytest.raises(ValueError, match="threads"):
        sync.load(tmp_path, threads=0)

"""Awaited loads, and calls from other tasks, loops and threads."""

import asyncio
import gc
import importlib.metadata
import threading

import anyio
import pytest

import moe_sdk
from tests.support.sessions import SEEDED, continuation, ids_of, raw_session

START = [1, 2, 3]


@pytest.mark.anyio
async def test_a_model_outlives_its_openers_task_and_scope_and_any_task_closes_it(folder):
    models = []

    async def open_model():
        with anyio.CancelScope() as scope:
            models.append(await moe_sdk.load(folder, threads=1))
            scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(open_model)
    (model,) = models
    assert len(await continuation(model, START, 5)) == 5
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(model.aclose)
        tasks.start_soon(model.aclose)
    assert not model._loaded.native.engine.is_open
    with pytest.raises(moe_sdk.ClosedError):
        model.session()


@pytest.mark.anyio
async def test_a_dropped_model_ends_its_runtime_but_not_while_a_session_lives(folder):
    model = await moe_sdk.load(folder, threads=1)
    engine, session = model._loaded.native.engine, raw_session(model, START)
    del model
    gc.collect()
    assert len((await session.generate(max_tokens=3, ignore_eos=True)).tokens) == 3
    del session
    gc.collect()
    with anyio.fail_after(10):
        while engine.is_open:
            await anyio.sleep(0.01)


def test_a_model_closes_with_its_loop(folder):
    model = asyncio.run(moe_sdk.load(folder, threads=1))
    with pytest.raises(moe_sdk.ClosedError):
        model.session()
    asyncio.run(model.aclose())


@pytest.mark.anyio
async def test_another_loop_is_refused_at_once_and_harms_nothing(model, tmp_path):
    session = raw_session(model, START)
    stream = session.stream(max_tokens=20, ignore_eos=True)
    first = await anext(stream)

    async def intrude():
        for call in (
            *(lambda: anext(stream), session.generate, session.prefill, session.count_tokens),
            *(model.session, session.fork, model.aclose, lambda: model.logits(START)),
            *(lambda: session.score(["a"]), lambda: model.embed(["a"]), lambda: session.verify([])),
            *(lambda: session.save(tmp_path / "a"), lambda: model.restore(tmp_path / "a")),
            lambda: model.experts.prefetch([(0, 0)]),
        ):
            with pytest.raises(RuntimeError, match="another event loop"):
                await call()

    await anyio.to_thread.run_sync(lambda: asyncio.run(intrude()))
    ids = [first.id, *[token.id async for token in stream]]
    assert ids == await continuation(model, START, 20)


@pytest.mark.anyio
async def test_stop_works_from_a_thread(model):
    session, count = raw_session(model, START, SEEDED), 0
    async for _ in session.stream(ignore_eos=True):
        if (count := count + 1) == 3:
            thread = threading.Thread(target=session.stop)
            thread.start()
    thread.join()
    assert session.reply.finish_reason is None
    reply = await session.generate(max_tokens=2)
    assert ids_of(reply) == await continuation(model, START, count + 2)


@pytest.mark.anyio
async def test_reprs_tell_the_state_and_no_content(model, folder):
    session = model.session()
    assert repr(session) == f"<moe_sdk.Session of {model.plan.family}: empty, 0 of 8192 tokens>"
    await session.generate("secret", max_tokens=2, ignore_eos=True)
    assert f"chat, {len(session.tokens)} of 8192 tokens, reply unfinished>" in repr(session)
    assert str(folder) in repr(model)
    await model.aclose()
    assert repr(model).endswith("closed>")
    assert repr(session).endswith("closed>")


def test_the_version_is_the_packages():
    assert moe_sdk.__version__ == importlib.metadata.version("moe-sdk")

"""Applications that end abruptly or fork. test_process.py runs each in a process of its own.

python hosts.py NAME FOLDER LOOP
"""

import inspect
import os
import signal
import sys
import threading
import time
from pathlib import Path

import anyio
import anyio.from_thread

import moe_sdk
from moe_sdk._loader import resolve
from moe_sdk._native import engine
from moe_sdk.drafting import ModelDrafter

INTERRUPTED = 130


def ready(*_):
    """Tells the test that the moment has come."""
    os.write(1, b".")


async def talk_for_ever(model, on_token=lambda: None):
    while True:
        async for _ in model.session().stream("Hi", max_tokens=500, ignore_eos=True):
            on_token()


async def streaming(folder):
    async with moe_sdk.load(folder) as model:
        await model.session().generate("Hi", max_tokens=1)
        ready()
        await talk_for_ever(model)


async def prefilling(folder):
    async with moe_sdk.load(folder, threads=1, isa="scalar") as model:
        session = model.session()
        session.append([1] * 8000)
        await session.prefill(on_progress=ready)


async def reading_weights(folder):
    async with moe_sdk.Runtime() as runtime:
        while True:
            await (await runtime.load(folder, on_progress=ready)).aclose()


async def reading_headers(folder):
    def slowly(*_):
        ready()
        time.sleep(60)

    resolve.open_checkpoint = slowly
    async with moe_sdk.load(folder):
        pass


async def in_the_runtimes_own_task(folder):
    """Where trio may raise KeyboardInterrupt too."""
    async with moe_sdk.load(folder) as model:
        model._loaded.scheduler._on_pass = lambda: signal.raise_signal(signal.SIGINT)
        ready()
        await talk_for_ever(model)


async def just_after_a_submit(folder):
    def create_and_interrupt(*arguments):
        handle = create(*arguments)
        if arguments[0] == "step":
            engine.create = create
            signal.raise_signal(signal.SIGINT)
        return handle

    async with moe_sdk.load(folder) as model:
        create, engine.create = engine.create, create_and_interrupt
        ready()
        await talk_for_ever(model)


def interrupted(work, folder, loop):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        anyio.run(work, folder, backend=loop)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def exit_in_a_stream(folder, loop):
    async def main():
        async with moe_sdk.load(folder) as model:
            await talk_for_ever(model, lambda: (ready(), sys.exit(7)))

    anyio.run(main, backend=loop)


def exit_in_a_load(folder, loop):
    async def main():
        async with moe_sdk.load(folder, on_progress=lambda _: (ready(), sys.exit(7))):
            pass

    anyio.run(main, backend=loop)


def exit_beside_a_stream(folder, loop):
    """The Runtime is never left, since its loop is on a daemon thread."""
    has_begun = threading.Event()

    async def main():
        async with moe_sdk.load(folder) as model:
            await talk_for_ever(model, has_begun.set)

    threading.Thread(target=lambda: anyio.run(main, backend=loop), daemon=True).start()
    has_begun.wait()
    ready()
    sys.exit(7)


async def use_what_was_inherited(runtime, model, session, stream, folder):
    file = Path(folder, "never written")
    for call in (
        lambda: runtime.load(folder),
        model.session,
        model.stats,
        lambda: model.logits([1]),
        lambda: model.restore(file),
        lambda: model.experts.prefetch([(0, 0)]),
        lambda: model.experts.warm([(0, 0)]),
        model.experts.hot,
        lambda: ModelDrafter(model).propose([1], 1),
        lambda: anext(stream),
        stream.__aenter__,
        session.stream,
        lambda: session.generate("Hi"),
        lambda: session.add("user", "Hi"),
        lambda: session.append("Hi"),
        lambda: session.verify([1]),
        session.prefill,
        session.fork,
        lambda: session.rewind(1),
        lambda: session.save(file),
        model.aclose,
    ):
        try:
            if inspect.isawaitable(result := call()):
                await result
        except moe_sdk.ClosedError as error:
            assert "fork()" in str(error), error  # noqa: PT017
        else:
            raise AssertionError(f"{inspect.getsource(call)} did not raise")
    # Cleaning up is harmless.
    session.stop()
    await stream.aclose()
    session.close()
    assert model.tokenizer.decode(await model.tokenizer.encode("Hi")) == "Hi"
    async with moe_sdk.load(folder) as own:
        assert len((await own.session().generate("Hi", max_tokens=3, ignore_eos=True)).tokens) == 3


def fork_beside_a_stream(folder, loop):
    """As a server does that loads its application before it starts its workers."""

    def begin():
        session = model.session(sampling=moe_sdk.Sampling(seed=1))
        return session, session.stream("Hi", max_tokens=400, ignore_eos=True)

    async def read(stream):
        return [token async for token in stream]

    async def serve():
        async with moe_sdk.Runtime() as runtime, anyio.from_thread.BlockingPortal() as portal:
            served.extend([portal, runtime, await runtime.load(folder, experts="on_demand")])
            is_served.set()
            await portal.sleep_until_stopped()

    served, is_served = [], threading.Event()
    server = threading.Thread(target=lambda: anyio.run(serve, backend=loop), daemon=True)
    server.start()
    is_served.wait()
    portal, runtime, model = served
    expected = portal.call(read, portal.call(begin)[1])
    session, stream = portal.call(begin)
    reading = portal.start_task_soon(read, stream)
    while len(session.tokens) < 50:
        time.sleep(0.001)
    if not (child := os.fork()):
        anyio.run(use_what_was_inherited, runtime, model, session, stream, folder, backend=loop)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    assert reading.result() == portal.call(read, portal.call(begin)[1]) == expected
    portal.call(portal.stop)
    server.join()


if __name__ == "__main__":
    host = globals()[sys.argv[1]]
    if inspect.iscoroutinefunction(host):
        interrupted(host, *sys.argv[2:])
    else:
        host(*sys.argv[2:])

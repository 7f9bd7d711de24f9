"""Short ways to load a model and to run a session."""

import time

import anyio

import moe_sdk
from moe_sdk._scheduler import scheduler

GREEDY = moe_sdk.Sampling(temperature=0)
SEEDED = moe_sdk.Sampling(temperature=1, seed=7)


async def logits_of(source, ids, **options):
    async with moe_sdk.load(source, **options) as model:
        return await model.logits(ids)


def raw_session(model, start, sampling=SEEDED):
    session = model.session(sampling=sampling)
    session.append(start)
    return session


def ids_of(reply):
    return [token.id for token in reply.tokens]


def cold(session):
    """Makes a new session use no state but its own, and leave none for others."""
    session._generator.slot.shares_prefixes = False
    return session


async def continuation(model, start, count, sampling=SEEDED):
    """The ids of a cold, unbroken run."""
    session = cold(raw_session(model, start, sampling))
    return ids_of(await session.generate(max_tokens=count, ignore_eos=True))


def use_chunks(monkeypatch, tokens):
    """Makes every step evaluate at most that many tokens of prompts."""
    beside_replies = min(tokens, scheduler.PROMPT_TOKENS_BESIDE_REPLIES)
    monkeypatch.setattr(scheduler, "PROMPT_TOKENS_BESIDE_REPLIES", beside_replies)
    ignore_plan = property(lambda _: tokens, lambda *_: None)
    monkeypatch.setattr(scheduler.SequenceCache, "step_tokens", ignore_plan, raising=False)


async def together(*calls):
    """The results of calls that run at once."""
    results = [None] * len(calls)

    async def run(index):
        results[index] = await calls[index]()

    async with anyio.create_task_group() as tasks:
        for index in range(len(calls)):
            tasks.start_soon(run, index)
    return results


async def settled(model):
    """Waits until no step is in flight, and the core has freed what was released."""
    loaded = model._loaded
    await loaded.native.engine.flush()
    while loaded.scheduler.batches:
        await loaded.native.engine.flush()
    await loaded.native.engine.flush()


async def assert_idle(model):
    """Once its steps have ended, the engine uses no CPU. The sleep is the time that is measured."""
    await settled(model)
    stats, seconds = model.stats(), time.process_time()
    await anyio.sleep(0.2)
    assert model.stats() == stats
    assert time.process_time() - seconds < 0.05

"""Short ways to load a model and to run a session."""

import time

import anyio

import moe_sdk
from moe_sdk._scheduler import lanes, scheduler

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
    session._driver.tenant.shares = False
    return session


async def continuation(model, start, count, sampling=SEEDED):
    """The ids of a cold, unbroken run."""
    session = cold(raw_session(model, start, sampling))
    return ids_of(await session.generate(max_tokens=count, ignore_eos=True))


def use_chunks(monkeypatch, tokens):
    """Makes every step evaluate at most that many tokens of prompts."""

    def room(long_tokens):
        beside_replies = min(tokens, lanes.PROMPT_TOKENS_BESIDE_REPLIES)
        return lanes.Room(long_tokens=min(long_tokens, tokens), prompt_tokens=beside_replies)

    monkeypatch.setattr(scheduler, "Room", room)


async def together(*calls):
    """The results of calls that run at once."""
    results = [None] * len(calls)

    async def run(index):
        results[index] = await calls[index]()

    async with anyio.create_task_group() as tasks:
        for index in range(len(calls)):
            tasks.start_soon(run, index)
    return results


async def assert_idle(model):
    """The engine has at most one layer to finish, and then uses no CPU."""
    await anyio.sleep(0.1)
    stats, seconds = model.stats(), time.process_time()
    await anyio.sleep(0.2)
    assert model.stats() == stats
    assert time.process_time() - seconds < 0.05

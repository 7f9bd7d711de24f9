"""Short ways to load a model and to run a session."""

import time

import anyio

import moe_sdk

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


async def continuation(model, start, count, sampling=SEEDED):
    """The ids of an unbroken run."""
    session = raw_session(model, start, sampling)
    return ids_of(await session.generate(max_tokens=count, ignore_eos=True))


async def assert_idle(model):
    """The engine has at most one layer to finish, and then uses no CPU."""
    await anyio.sleep(0.1)
    stats, seconds = model.stats(), time.process_time()
    await anyio.sleep(0.2)
    assert model.stats() == stats
    assert time.process_time() - seconds < 0.05

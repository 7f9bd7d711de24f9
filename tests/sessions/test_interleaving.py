"""Whatever is done to several sessions, in whatever order, each equals a cold run of its tokens."""

import random

import anyio
import pytest

import moe_sdk
from tests.support import tiny
from tests.support.sessions import settled
from tests.support.turns import assert_cold_run_gives, digits

pytestmark = pytest.mark.anyio

CONTEXT = 1200
STARTS = [tiny.random_ids(600, seed) for seed in (0, 1)]
SYSTEMS = [None, digits(40), digits(300)]


class Actor:
    """Does one thing after another to a few sessions, while other actors do the same."""

    def __init__(self, model, seed, folder, runs):
        self.model, self.chance, self.runs = model, random.Random(seed), runs
        self.file = folder / f"{seed}.safetensors"
        self.sessions, self.saved = [], None

    async def open(self, _=None):
        chance = self.chance
        sampling = moe_sdk.Sampling(temperature=1, seed=chance.randrange(3))
        if chance.random() < 0.5:
            session = self.model.session(sampling=sampling)
            session.append(chance.choice(STARTS)[: chance.randint(1, 600)])
        else:
            session = self.model.session(system=chance.choice(SYSTEMS), sampling=sampling)
            session.add("user", "Hi")
        self.sessions.append(session)

    async def add(self, session):
        text = digits(self.chance.choice([1, 9, 70, 150]), self.chance.randrange(3))
        if session.messages and self.chance.random() < 0.8:
            session.add("user", text)
        else:
            session.append(text)

    async def edit(self, session):
        if messages := session.messages:
            self.chance.choice(messages)["content"] += "?"
            session.set_messages(messages[: self.chance.randint(1, len(messages))])

    async def stream(self, session):
        chance, tokens = self.chance, []
        stop_after = chance.choice([None, chance.randint(1, 30)])
        with anyio.move_on_after(chance.choice([None, None, 0, chance.random() / 100])):
            async for token in session.stream(
                max_tokens=chance.randint(1, 70), ignore_eos=True, logprobs=2
            ):
                tokens.append(token)
                if len(tokens) == stop_after:
                    break
        if tokens:
            assert session.tokens[tokens[0].position :] == [token.id for token in tokens]
            self.runs.append((session.tokens[: tokens[0].position], session._sampling, tokens))

    async def prefill(self, session):
        with anyio.move_on_after(self.chance.choice([None, self.chance.random() / 200])):
            await session.prefill()

    async def fork(self, session):
        self.sessions.append(session.fork())
        assert snapshot(self.sessions[-1]) == snapshot(session)

    async def rewind(self, session):
        await session.prefill()
        tokens = session.tokens
        first = session._history.reply.first_position if session.messages else 1
        length = max(first, len(tokens) - self.chance.choice([0, 1, 2, 10, 50, 400]))
        session.rewind(length)
        assert session.tokens == tokens[:length]

    async def save(self, session):
        await session.save(self.file)
        self.saved = snapshot(session)

    async def restore(self, _):
        if self.saved:
            self.sessions.append(await self.model.restore(self.file))
            assert snapshot(self.sessions[-1]) == self.saved

    async def close(self, session):
        self.sessions.remove(session)
        if self.chance.random() < 0.5:
            session.close()

    async def act(self, count):
        actions = [self.stream] * 5 + [self.add, self.rewind] * 2
        actions += [self.open, self.edit, self.prefill, self.fork, self.save, self.restore]
        for _ in range(count):
            if not self.sessions:
                await self.open()
            session = self.chance.choice(self.sessions)
            crowded = (
                len(self.sessions) > 3 or len(str(session.messages)) + len(session.tokens) > 1500
            )
            try:
                await (self.close if crowded else self.chance.choice(actions))(session)
            except moe_sdk.ContextOverflowError:
                await self.close(session)
        for session in self.sessions:
            session.stop()


def snapshot(session):
    return session.tokens, session.messages, session.reply


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))]
)
@pytest.mark.parametrize("tight", [False, True])
async def test_any_interleaving_equals_cold_runs(source, tight, seed, tmp_path, monkeypatch):
    monkeypatch.setattr("moe_sdk._scheduler.request.IDLE_AFTER_SECONDS", 0.02)
    options, runs = {"context_length": CONTEXT, "experts": "eager"}, []
    if tight:
        options["memory"] = (await moe_sdk.inspect(source, **options)).least_budget_bytes
    async with moe_sdk.load(source, **options) as model:
        with anyio.fail_after(120):
            async with anyio.create_task_group() as tasks:
                for number in range(3):
                    tasks.start_soon(Actor(model, 3 * seed + number, tmp_path, runs).act, 45)
        assert len(runs) > 15
        for run in runs:
            await assert_cold_run_gives(model, *run)
        await settled(model)
        model._loaded.memory.evict_unused()
        await settled(model)
        assert model.stats().state_bytes == 0

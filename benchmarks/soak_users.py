"""The users of the soak, who do everything to a reply that must not change it."""

import asyncio
import contextlib
import random
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio

import moe_sdk
from moe_sdk import drafting

CONTEXT_TOKENS = 1024
_LONGEST_REPLY = 96
_LONGEST_ABSENCE_SECONDS = 20  # in mid-reply, and long enough for the state to be evicted
_WORDS = ("the", "thing", "in", "north", "naïve", "日本語", "🙂", "12", "<|end|>", "and", "\n")

Work = Callable[[], Coroutine[Any, Any, object]]


def _words(chance: random.Random, count: int) -> str:
    return " ".join(chance.choices(_WORDS, k=count))


class Solo:
    """Runs one reply at a time, on a model with all the memory that it wants."""

    def __init__(self, model: moe_sdk.Model) -> None:
        self._model = model
        self._turn = anyio.Lock()

    async def run(
        self, prompt: list[int] | list[dict[str, Any]], keywords: dict[str, Any]
    ) -> moe_sdk.Session:
        session = self._model.session()
        session._generator.slot.shares_prefixes = False  # since reuse is under test
        if messages := [each for each in prompt if isinstance(each, dict)]:
            session.set_messages(messages)
        else:
            session.append(each for each in prompt if isinstance(each, int))
        async with self._turn:
            await session.generate(**keywords)
        session.close()
        return session


class DrafterError(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Informed:
    """A drafter that knows the tokens to come, and passes them through `change`."""

    ids: list[int]
    change: Callable[[list[int]], list[int]] = list
    seconds: float = 0

    async def propose(self, tokens: Sequence[int], limit: int) -> Sequence[int]:
        await anyio.sleep(self.seconds)
        return self.change(self.ids[len(tokens) :][:limit])


def _fail(_: list[int]) -> list[int]:
    raise DrafterError


async def _by_scope(work: Work, seconds: float) -> None:
    with anyio.move_on_after(seconds):
        await work()


async def _by_task_group(work: Work, seconds: float) -> None:
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(work)
        await anyio.sleep(seconds)
        tasks.cancel_scope.cancel()


async def _by_task_cancel(work: Work, seconds: float) -> None:
    task = asyncio.ensure_future(work())
    await asyncio.sleep(seconds)
    if not task.cancel():
        task.result()


async def _by_wait_for(work: Work, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(work(), seconds)


@dataclass(kw_only=True, slots=True)
class Crowd:
    """What the users share."""

    model: moe_sdk.Model
    solo: Solo
    folder: Path
    floor: anyio.Semaphore
    """Only a few read at once. The others are idle in mid-reply, with state to lose."""
    counts: Counter[str] = field(default_factory=Counter)
    leaving: bool = False


class User:
    def __init__(self, crowd: Crowd, name: str) -> None:
        self._crowd, self._model, self._counts = crowd, crowd.model, crowd.counts
        self._file = crowd.folder / name
        self._chance = random.Random(name)
        self._cancels = [_by_scope, _by_task_group]
        if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
            self._cancels += [_by_task_cancel, _by_wait_for]
        self._session = self._model.session()
        self._expected: list[int] = []
        self._prompt_length = self._position = 0
        # Nothing but eviction can then make the session evaluate a token again.
        self._has_state = False

    async def run(self) -> None:
        while not self._crowd.leaving:
            await self._converse(is_chat=self._chance.random() < 0.6)

    async def _converse(self, *, is_chat: bool) -> None:
        chance, shared = self._chance, random.Random(self._chance.randrange(3))
        self._change_to(self._model.session(priority=chance.choice([0, 0, 0, 1])))
        ids = range(min(self._model.plan.vocabulary_size, 1000))
        if is_chat:
            self._session.add("system", _words(shared, shared.choice([5, 30, 60])))
        else:
            self._session.append(start := shared.choices(ids, k=chance.randint(1, 400)))
        while not self._crowd.leaving and len(self._session.tokens) < CONTEXT_TOKENS / 2:
            try:
                if is_chat:
                    self._session.add("user", _words(chance, chance.randint(1, 12)))
                    await self._reply(self._session.messages, self._keywords(is_chat=True))
                else:
                    self._session.append(more := chance.choices(ids, k=chance.randint(1, 40)))
                    await self._reply(start + more, self._keywords(is_chat=False))
                    start = self._session.tokens
            except moe_sdk.ContextOverflowError:
                return
            if chance.random() < 0.3:
                return

    def _keywords(self, *, is_chat: bool) -> dict[str, Any]:
        chance = self._chance
        sampling = moe_sdk.Sampling(
            temperature=chance.choice([0, 0.8, 1]),
            seed=chance.randrange(2**32),
            presence_penalty=chance.choice([0, 0.5]),
        )
        keywords = {"sampling": sampling, "max_tokens": chance.randint(1, _LONGEST_REPLY)}
        guided = {"response_format": r"[a-z ]{10,60}\.", "max_reasoning_tokens": 8}
        kinds: list[dict[str, Any]] = [{}, {"ignore_eos": True}]
        kinds += [{"stop": ["th", "é"]}, guided] if is_chat else []
        return keywords | {"logprobs": 2} | chance.choice(kinds)

    async def _reply(
        self, prompt: list[int] | list[dict[str, Any]], keywords: dict[str, Any]
    ) -> None:
        solo = await self._crowd.solo.run(prompt, keywords)
        assert solo.reply is not None
        self._expected, self._has_state = solo.tokens, False
        self._prompt_length = self._position = solo.reply.tokens[0].position
        self._session.stream(**keywords)
        ways_on = [self._cancel, self._cancel, self._break, self._stop, self._verify]
        detours = [self._fork, self._rewind, self._restore, self._prefill]
        while (reply := self._session.reply) is None or reply.finish_reason is None:
            async with self._crowd.floor:
                await self._go_on(self._chance.choice(ways_on))
                if self._chance.random() < 0.3:
                    await self._chance.choice(detours)()
            if self._chance.random() < 0.1 and not self._crowd.leaving:
                await anyio.sleep(_LONGEST_ABSENCE_SECONDS * self._chance.random())
        for name in ("tokens", "reply", "messages"):
            if (got := getattr(self._session, name)) != getattr(solo, name):
                raise AssertionError(f"{name}: {got}\nalone: {getattr(solo, name)}\n{keywords}")
        self._counts["replies"] += 1

    async def _go_on(self, way: Work) -> None:
        before = self._session.stats()
        await way()
        after, counts = self._session.stats(), self._counts
        counts["tokens streamed"] += after.generated_tokens - before.generated_tokens
        counts["tokens reused"] += after.reused_tokens - before.reused_tokens
        counts["draft tokens accepted"] += after.accepted_tokens - before.accepted_tokens
        if self._has_state:
            again = after.evaluated_tokens - before.evaluated_tokens
            counts["tokens evaluated again after eviction"] += again
        self._has_state |= after.generated_tokens > before.generated_tokens

    def _drafter(self) -> drafting.Drafter | None:
        chance, model, ids = self._chance, self._model, self._expected
        size = model.plan.vocabulary_size
        makers: dict[str, Callable[[], drafting.Drafter]] = {
            "perfect": lambda: Informed(ids),
            "slow": lambda: Informed(ids, seconds=0.005),
            "wrong": lambda: Informed(ids, lambda draft: [(each + 1) % size for each in draft]),
            "random": lambda: Informed(ids, lambda draft: chance.sample(draft, len(draft))),
            "out-of-range": lambda: Informed(ids, lambda draft: [*draft[:2], size, -1]),
            "over-long": lambda: Informed(ids, lambda draft: draft * 40),
            "raising": lambda: Informed(ids, _fail),
            "n-gram": drafting.NGramDrafter,
            "prediction": lambda: drafting.PredictionDrafter(ids[self._prompt_length :]),
            "model": lambda: drafting.ModelDrafter(model),
        }
        if model.plan.draft_head is not None:
            makers["head"] = lambda: drafting.HeadDrafter(model, min_confidence=0)
        if chance.random() < 0.4:
            return None
        self._counts[f"drafter: {(kind := chance.choice(list(makers)))}"] += 1
        return makers[kind]()

    def _stream(self) -> moe_sdk.Stream:
        length = self._chance.choice([None, 1, 4, 12])
        return self._session.stream(drafter=self._drafter(), draft_length=length)

    def _hear(self, token: moe_sdk.Token) -> None:
        if (token.position, token.id) != (self._position, self._expected[self._position]):
            raise AssertionError(f"{token} is not token {self._position} of {self._expected}")
        self._position += 1

    async def _read(self, stream: moe_sdk.Stream, most: int = _LONGEST_REPLY) -> None:
        end = self._position + most
        with contextlib.suppress(DrafterError):
            async for token in stream:
                self._hear(token)
                if self._position == end:
                    break

    def _moment(self) -> float:
        return self._chance.choice([0, 1e-3, 0.02, 0.3]) * self._chance.random()

    async def _interrupt(self, work: Work) -> None:
        cancel = self._chance.choice(self._cancels)
        self._counts[f"cancels{cancel.__name__.replace('_', ' ')}"] += 1
        await cancel(work, self._moment())

    async def _cancel(self) -> None:
        await self._interrupt(lambda: self._read(self._stream()))

    async def _break(self) -> None:
        self._counts["breaks"] += 1
        await self._read(self._stream(), self._chance.randint(1, 30))

    async def _stop(self) -> None:
        self._counts["stops"] += 1
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._read, self._stream())
            await anyio.sleep(self._moment())
            self._session.stop()

    async def _verify(self) -> None:
        async def verify() -> None:
            draft = [*self._expected[self._position :][: self._chance.randrange(12)], 0]
            for token in (await self._session.verify(draft)).tokens:
                self._hear(token)

        self._counts["drafts verified by hand"] += 1
        await self._interrupt(verify)

    def _change_to(self, session: moe_sdk.Session) -> None:
        closes = self._chance.random() < 0.5
        self._counts["sessions closed" if closes else "sessions dropped"] += 1
        if closes:
            self._session.close()
        self._session, self._has_state = session, False

    async def _fork(self) -> None:
        self._counts["forks"] += 1
        self._change_to(self._session.fork())

    async def _rewind(self) -> None:
        if (reply := self._session.reply) is not None and reply.tokens:
            self._counts["rewinds"] += 1
            self._position = self._chance.choice(reply.tokens).position
            self._session.rewind(self._position)
            self._has_state = False

    async def _restore(self) -> None:
        self._counts["saves and restores"] += 1
        await self._interrupt(lambda: self._session.save(self._file.with_suffix(".cancelled")))
        await self._session.save(self._file)
        await self._interrupt(lambda: self._model.restore(self._file))
        self._change_to(await self._model.restore(self._file))

    async def _prefill(self) -> None:
        self._counts["prefills"] += 1
        await self._interrupt(self._session.prefill)

"""`moe_sdk.testing`, and through it `reply.parsed`, `call.run()` and `reply.usage`."""

import dataclasses
import datetime
import enum
import functools
import pickle
import threading
from typing import Literal

import pydantic
import pytest
from typing_extensions import TypedDict

import moe_sdk
from moe_sdk.testing import call, scripted

pytestmark = pytest.mark.anyio


class City(pydantic.BaseModel):
    name: str


@dataclasses.dataclass
class Trip:
    to: City
    on: datetime.date


class Point(TypedDict):
    x: int


class Unit(enum.Enum):
    CELSIUS = "C"


def weather(city: str, unit: Unit = Unit.CELSIUS) -> dict[str, object]:
    return {"city": city, "unit": unit, "main": threading.current_thread().name == "MainThread"}


async def test_the_replies_are_the_scripts_in_the_order_of_asking():
    texts = ["Hello!", "", " zwölf <|im_end|> 🙂\n", "last"]
    async with scripted(texts) as model:
        assert type(model) is moe_sdk.Model
        streams = [model.session().stream("Hi") for _ in texts]
        said = [[token.text async for token in each] for each in reversed(streams)]
        assert ["".join(each) for each in reversed(said)] == texts
        session = model.session()
        for prompt in ("Hi", None):
            with pytest.raises(moe_sdk.MoeError, match="all 4 of the script"):
                await session.generate(prompt)


async def test_a_reply_keeps_its_line_through_resume_fork_rewind_and_restore(tmp_path):
    model = await scripted(["<think>Hm.</think>One two.", "Retry."])
    session = model.session()
    await session.generate("Hi", max_tokens=8)
    await session.save(tmp_path / "saved")
    for each in (session.fork(), await model.restore(tmp_path / "saved"), session):
        reply = await each.generate(max_tokens=None)
        assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "One two.", "stop")
    session.rewind(reply.tokens[7].position)
    assert (await session.generate()).text == "One two."
    session.rewind(reply.tokens[0].position)
    assert (await session.generate()).text == "Retry."
    await model.aclose()


async def test_a_refused_prompt_takes_no_line_and_caps_and_drafts_apply():
    class Parrot:
        async def propose(self, tokens, limit):
            return list(b"aaaa")

    async with scripted(["<think>Long.</think>\n\nShort.", "a" * 9], context_length=128) as model:
        session = model.session()
        with pytest.raises(moe_sdk.ContextOverflowError):
            await session.generate("x" * 200)
        reply = await session.generate("Hi", max_reasoning_tokens=2)
        assert (reply.reasoning, reply.text) == ("Lo", "Short.")
        reply = await session.generate("Hi", drafter=Parrot(), draft_length=3)
        assert (reply.text, session.stats().accepted_tokens) == ("a" * 9, 6)


def test_a_plain_with_gives_a_sync_model():
    with scripted(["Hello!"]) as model:
        assert model.session().generate("Hi").text == "Hello!"


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (City, '{"name": "Oslo"}', City(name="Oslo")),
        (list[City], '[{"name": "Oslo"}]', [City(name="Oslo")]),
        (
            Trip,
            '{"to": {"name": "A"}, "on": "2020-01-02"}',
            Trip(City(name="A"), datetime.date(2020, 1, 2)),
        ),
        (Point, '{"x": 1}', {"x": 1}),
        (Literal["yes", "no"], '"no"', "no"),
        (Unit, '"C"', Unit.CELSIUS),
        (int | None, "12", 12),
        (tuple[int, bool], "[1, true]", (1, True)),
        ({"type": "integer"}, "12", None),
    ],
)
async def test_parsed_is_an_instance_of_the_format(kind, text, value):
    async with scripted([text, "not that"]) as model:
        session = model.session()
        reply = await session.generate("Hi", response_format=kind)
        assert (reply.parsed, type(reply.parsed)) == (value, type(value))
        assert pickle.loads(pickle.dumps(reply)) == reply
        with pytest.raises(ValueError, match="scripted reply 2 does not fit"):
            await session.generate("Hi", response_format=kind)


async def test_a_reply_without_a_whole_answer_is_not_parsed():
    async with scripted([call("weather", city="Oslo"), "123"]) as model:
        session = model.session(tools=[weather])
        with pytest.raises(ValueError, match="calls tools"):
            _ = (await session.generate("Hi", response_format=int)).parsed
        with pytest.raises(ValueError, match="cut short"):
            _ = (await session.generate("Hi", response_format=int, max_tokens=2)).parsed
        assert (await session.generate()).parsed == 123
        with pytest.raises(TypeError, match="cannot be a response_format"):
            session.stream("Hi", response_format=threading.Thread)


async def test_calls_run_with_their_declared_types_and_results_are_json(tmp_path):
    async def book(trip: Trip, seats: set[int], price: int) -> Trip:
        assert (seats, price) == ({1}, 5)
        return trip

    trip = {"to": {"name": "Å"}, "on": "2020-01-02"}
    calls = [call("weather", city="Oslo", unit="C"), call("book", trip=trip, seats=[1])]
    async with scripted([["Wait.", *calls, call("City", name="A")], "Done."]) as model:
        session = model.session(tools=[weather, functools.partial(book, price=5), City])
        reply = await session.generate("Hi")
        results = [await each.run() for each in reply.tool_calls]
        assert results == [
            {"city": "Oslo", "unit": Unit.CELSIUS, "main": False},
            Trip(City(name="Å"), datetime.date(2020, 1, 2)),
            City(name="A"),
        ]
        await session.save(tmp_path / "saved")
        for result in [*results[:2], [], [{"text": "a", "id": 1}], None, 1.5, "plain"]:
            session.add("tool", result, tool_call_id=reply.tool_calls[0].id)
        assert [message["content"] for message in session.messages[2:]] == [
            '{"city": "Oslo", "unit": "C", "main": false}',
            '{"to": {"name": "Å"}, "on": "2020-01-02"}',
            *("[]", '[{"text": "a", "id": 1}]', "null", "1.5", "plain"),
        ]
        with pytest.raises(TypeError, match="must be a JSON value"):
            session.add("tool", object())
        assert (await session.generate()).text == "Done."
        restored = await model.restore(tmp_path / "saved")
        with pytest.raises(moe_sdk.MoeError, match="given as a schema"):
            await restored.reply.tool_calls[0].run()
        restored.tools = [weather]
        assert await restored.reply.tool_calls[0].run() == results[0]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (call("act"), "count: Missing required argument"),
        (call("act", count=0), "count: Input should be greater than 0"),
        (call("act", count="many"), "wrong type"),
        (call("act", count=1, other=2), "other: Unexpected keyword"),
        (call("other"), "no tool named 'other'"),
    ],
)
async def test_a_call_that_does_not_validate_runs_nothing(wrong, message):
    def act(count: pydantic.PositiveInt) -> None:
        pytest.fail("it ran")

    async with scripted([wrong]) as model:
        (made,) = (await model.session(tools=[act]).generate("Hi")).tool_calls
        with pytest.raises(moe_sdk.MoeError, match=message):
            await made.run()


async def test_usage_counts_one_reply(tmp_path):
    async with scripted(["One.", "Second."]) as model:
        session = model.session()
        session.add("user", "Hi")
        count, first = await session.count_tokens(), (await session.generate()).usage
        assert (first.prompt_tokens, first.cached_tokens, first.generated_tokens) == (count, 0, 5)
        await session.generate("More", max_tokens=3)
        usage = (await session.generate(max_tokens=None)).usage
        assert (usage.cached_tokens, usage.generated_tokens) == (count + 4, 8)
        assert usage.prompt_tokens == len(session.tokens) - 8
        assert min(usage.first_token_seconds, usage.tokens_per_second) > 0
        await session.save(tmp_path / "saved")
        assert (await model.restore(tmp_path / "saved")).reply.usage == usage

"""The default model from end to end, as the README uses it."""

import json

import anyio
import pydantic
import pytest

import moe_sdk
from tests.support.commands import cli
from tests.support.sessions import GREEDY, continuation, ids_of

# The first test's time includes the download.
pytestmark = [pytest.mark.default_model, pytest.mark.anyio, pytest.mark.timeout(900)]

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "Why is the sky blue?"


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def model(granite):
    async with moe_sdk.load(NAME, memory="4GiB") as loaded:
        yield loaded


def test_the_readmes_first_command_gives_an_answer(granite):
    done = cli("run", QUESTION, "--temperature", 0, "--max-tokens", 40)
    assert done.returncode == 0, done.stderr
    assert b"scatter" in done.stdout


async def test_a_reply_streams_and_ends_by_itself(model):
    session = model.session(system="Be brief.", sampling=GREEDY)
    stream = session.stream("What is the capital of France?", max_tokens=100)
    pieces = [token.text async for token in stream]
    assert len(pieces) > 1
    assert "".join(pieces) == session.reply.text
    assert "Paris" in session.reply.text
    assert session.reply.finish_reason == "stop"


async def test_a_cancelled_reply_resumes_as_if_unbroken(model):
    session, seen = model.session(sampling=GREEDY), []
    with anyio.CancelScope() as scope:
        async for token in session.stream(QUESTION, max_tokens=20):
            seen.append(token.id)
            if len(seen) == 5:
                scope.cancel()
    assert len(seen) == 5
    seen += [token.id async for token in session.stream()]
    assert seen == ids_of(session.reply)
    assert seen == await continuation(model, session.tokens[:-20], 20, GREEDY)


async def test_it_calls_a_tool_and_uses_the_result(model):
    def get_temperature(city: str) -> int:
        """Gives a city's temperature now, in degrees Celsius."""

    session = model.session(tools=[get_temperature], sampling=GREEDY)
    (call,) = (await session.generate("How warm is it in Lisbon?", max_tokens=100)).tool_calls
    assert (call.name, call.arguments) == ("get_temperature", {"city": "Lisbon"})
    session.add("tool", "19", tool_call_id=call.id)
    assert "19" in (await session.generate(max_tokens=100)).text


async def test_it_answers_in_a_schema(model):
    class Capital(pydantic.BaseModel):
        country: str
        city: str

    reply = await model.session(sampling=GREEDY).generate(
        "Give the capital of Italy in JSON.", response_format=Capital, max_tokens=60
    )
    assert json.loads(reply.text) == {"country": "Italy", "city": "Rome"}

"""Tools as arguments, and calls and results in the history."""

import functools
from typing import Annotated, Literal

import pydantic
import pytest

import moe_sdk
from tests.support.tools import NOW, RUN

pytestmark = pytest.mark.anyio

CALL = '<tool_call>\n{"name": "run", "arguments": {"command": "ls"}}\n</tool_call>'


class Place(pydantic.BaseModel):
    city: str


async def forecast(
    place: Place,
    days: Annotated[int, pydantic.Field(ge=1, description="How far ahead.")] = 1,
    *,
    title: Literal["short", "long"] | None = None,
) -> str:
    """Tells the weather.

    Args:
        place: Where.
    """


async def test_a_typed_function_becomes_a_schema(agent_model):
    (schema,) = agent_model.session(tools=[forecast]).tools
    function = schema["function"]
    assert (function["name"], function["description"]) == ("forecast", "Tells the weather.")
    parameters = function["parameters"]
    assert parameters["required"] == ["place"]
    assert parameters["properties"] == {
        "place": {"$ref": "#/$defs/Place", "description": "Where."},
        "days": {"default": 1, "description": "How far ahead.", "minimum": 1, "type": "integer"},
        "title": {
            "anyOf": [{"enum": ["short", "long"], "type": "string"}, {"type": "null"}],
            "default": None,
        },
    }
    assert list(parameters["properties"]) == ["place", "days", "title"]


async def test_methods_partials_models_and_flat_dicts_are_tools(agent_model):
    class Shop:
        def price(self, item: str) -> float: ...

    def look_up(shop: int, item: str): ...

    tools = [Shop().price, functools.partial(look_up, 1), Place, RUN["function"]]
    functions = [each["function"] for each in agent_model.session(tools=tools).tools]
    assert [each["name"] for each in functions] == ["price", "look_up", "Place", "run"]
    keys = [list(each["parameters"]["properties"]) for each in functions[:3]]
    assert (keys, functions[3]) == ([["item"], ["item"], ["city"]], RUN["function"])


def by_place(first: int, /): ...


def of_no_json(value: pytest.Config): ...


@pytest.mark.parametrize(
    ("tools", "error", "cause"),
    [
        (RUN, TypeError, "must be a list"),
        (["run"], TypeError, "a dict or a function"),
        ([RUN, RUN], ValueError, "two tools are named run"),
        ([{"name": "a b"}], ValueError, "needs a name"),
        ([lambda: 1], ValueError, "needs a name"),
        ([{"type": "web_search"}], ValueError, "type 'function'"),
        ([{"name": "a", "parameters": [1]}], TypeError, "JSON schema of an object"),
        ([{"name": "a", "parameters": {1}}], TypeError, "only JSON values"),
        ([by_place], TypeError, "by name"),
        ([of_no_json], TypeError, "of_no_json cannot be a tool"),
    ],
)
async def test_a_wrong_tool_changes_nothing(agent_model, tools, error, cause):
    session = agent_model.session(tools=[NOW])
    with pytest.raises(error, match=cause):
        session.tools = tools
    assert session.tools == [NOW]


async def test_a_model_that_cannot_call_tools_says_so(model):
    with pytest.raises(moe_sdk.UnsupportedModelError, match="no known way to call tools"):
        model.session(tools=[NOW])


async def test_an_appended_call_keeps_its_id(agent):
    agent_model = await agent("Done.")
    session = agent_model.session(tools=[RUN])
    session.add("user", "Go")
    await session.prefill()
    session.append(CALL)
    (call,) = session.messages[-1]["tool_calls"]
    session.add("tool", "ok", tool_call_id=call["id"])
    await session.generate()
    assert session.messages[1]["tool_calls"] == [call]


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_call_and_its_result_join_the_chat(agent, tmp_path):
    agent_model = await agent(f"<think>Hm.</think>{CALL}", "Done.")
    session = agent_model.session(tools=[RUN], reasoning="high")
    (call,) = (await session.generate("List")).tool_calls
    assert call.arguments.pop("command") == "ls"
    session.add("tool", "a.txt", tool_call_id=call.id)
    await session.save(tmp_path / "chat")
    session = await agent_model.restore(tmp_path / "chat")
    assert (session.tools, session.reasoning) == ([RUN], "high")
    await session.generate()
    function = {"name": "run", "arguments": '{"command": "ls"}'}
    assert session.messages[1:] == [
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": "Hm.",
            "tool_calls": [{"id": call.id, "type": "function", "function": function}],
        },
        {"role": "tool", "content": "a.txt", "tool_call_id": call.id},
        {"role": "assistant", "content": "Done."},
    ]
    assert CALL in agent_model.tokenizer.decode(session.tokens)


async def test_new_tools_apply_from_the_next_reply_that_has_not_begun(agent):
    agent_model = await agent(CALL, CALL, CALL)
    session = agent_model.session(tools=[NOW])
    session.add("user", "Go")
    await session.prefill()
    session.tools = [RUN]
    await session.generate(max_tokens=3)
    assert "Does run." in agent_model.tokenizer.decode(session.tokens)
    session.tools = []
    assert (await session.generate(max_tokens=None)).finish_reason == "tool_calls"
    fork = session.fork()
    assert (await session.generate("Again")).text == CALL
    fork.rewind(fork.reply.tokens[0].position)
    assert (await fork.generate()).text == CALL


@pytest.mark.parametrize("calls", ["run", [{"function": {}}], [{"name": "a", "arguments": 1}]])
async def test_malformed_calls_in_a_message_are_refused(agent_model, calls):
    with pytest.raises(ValueError, match="tool_calls must be"):
        agent_model.session().add("assistant", None, tool_calls=calls)

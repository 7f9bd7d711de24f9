"""The default model as an agent, through each framework."""

import json
import runpy
from pathlib import Path

import pytest

import moe_sdk

pytestmark = [pytest.mark.granite, pytest.mark.anyio, pytest.mark.timeout(900)]

EXAMPLES = Path(__file__).parents[2] / "examples"
QUESTION = "What is the temperature in Lisbon?"


@pytest.fixture
async def model(granite):
    async with moe_sdk.load(granite, memory="4GiB") as loaded:
        yield loaded


async def test_a_pydantic_ai_agent_calls_a_tool_and_returns_a_validated_object(model):
    import pydantic_ai

    example = runpy.run_path(EXAMPLES / "pydantic_ai_agent.py")
    local = example["MoeModel"](model, settings={"temperature": 0, "max_tokens": 200})
    agent = pydantic_ai.Agent(
        local, tools=[example["get_temperature"]], output_type=example["Report"]
    )
    result = await agent.run(QUESTION)

    assert result.output == example["Report"](city="Lisbon", celsius=19)
    first = result.all_messages()[1]
    (call,) = first.tool_calls
    assert (call.tool_name, call.args_as_dict()) == ("get_temperature", {"city": "Lisbon"})
    assert result.response.usage.cache_read_tokens >= first.usage.input_tokens


async def test_langchain_calls_a_tool_and_answers_from_its_result(model):
    example = runpy.run_path(EXAMPLES / "langchain_agent.py")
    tool = example["get_temperature"]
    chat = example["ChatMoe"](model, temperature=0, max_tokens=200).bind_tools([tool])

    first = await chat.ainvoke(QUESTION)
    (call,) = first.tool_calls
    assert (call["name"], call["args"]) == ("get_temperature", {"city": "Lisbon"})
    second = await chat.ainvoke([QUESTION, first, tool.invoke(call)])
    assert "19" in second.text
    cached = second.usage_metadata["input_token_details"]["cache_read"]
    assert cached >= first.usage_metadata["input_tokens"]


@pytest.mark.parametrize("by_tool", [False, True])
async def test_a_langchain_agent_calls_its_tool_before_it_reports(model, by_tool):
    from langchain.agents import create_agent
    from langchain.agents.structured_output import ToolStrategy

    example = runpy.run_path(EXAMPLES / "langchain_agent.py")
    report = runpy.run_path(EXAMPLES / "pydantic_ai_agent.py")["Report"]
    chat = example["ChatMoe"](model, temperature=0, max_tokens=200)
    form = ToolStrategy(report) if by_tool else report
    agent = create_agent(chat, [example["get_temperature"]], response_format=form)
    result = await agent.ainvoke({"messages": [QUESTION]})
    assert result["structured_response"] == report(city="Lisbon", celsius=19)


async def test_an_escaped_accent_survives_a_schema(model):
    prompt = "Repeat exactly: " + json.dumps({"name": "Zoë"})
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    session = model.session(sampling=moe_sdk.Sampling(temperature=0))
    reply = await session.generate(prompt, response_format=schema)
    assert json.loads(reply.text) == {"name": "Zoë"}

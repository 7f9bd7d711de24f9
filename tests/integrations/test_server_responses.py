"""The Responses API through the official client, and both APIs through the Agents SDK."""

import json

import pytest

pytest.importorskip("uvicorn")
pytest.importorskip("openai")

pytest.importorskip("agents")

import agents
import openai
from openai.types.responses import Response, ResponseStreamEvent

from tests.integrations.servers import (
    ADD,
    HELLO,
    Verdict,
    call,
    recorded_prompts,
    serving,
    strictly,
    thought,
)

pytestmark = [pytest.mark.integrations, pytest.mark.anyio]

TOOLS = [{"type": "function", "strict": True, **ADD}]


@pytest.fixture
async def client(agent_model):
    async with serving(agent_model) as made:
        yield made


@pytest.fixture
def prompts(monkeypatch):
    return recorded_prompts(monkeypatch)


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    async def response(given="Hello", **keywords):
        keywords |= {"model": "x", "input": given}
        if request.param == "whole":
            return strictly(Response, await client.responses.create(**keywords))
        stream = await client.responses.create(stream=True, **keywords)
        events = [strictly(ResponseStreamEvent, event) async for event in stream]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        done = [event.item for event in events if event.type == "response.output_item.done"]
        assert done == events[-1].response.output
        return events[-1].response

    return response


async def test_the_streaming_helper_gets_every_event_in_order(client, say):
    say(thought("hm", f"Ok\n{call(1, 2)}"))
    async with client.responses.stream(model="x", input="Hello", tools=TOOLS) as stream:
        kinds = [event.type.removeprefix("response.") async for event in stream]
        response = await stream.get_final_response()

    def text_item(part):
        told = ["content_part.added", f"{part}.delta", f"{part}.delta", f"{part}.done"]
        return ["output_item.added", *told, "content_part.done", "output_item.done"]

    arguments = [*["function_call_arguments.delta"] * 4, "function_call_arguments.done"]
    assert kinds == [
        *("created", "in_progress"),
        *text_item("reasoning_text"),
        *text_item("output_text"),
        *("output_item.added", *arguments, "output_item.done", "completed"),
    ]
    reasoning, _, called = response.output
    assert (reasoning.content[0].text, response.output_text) == ("hm", "Ok")
    assert called.parsed_arguments == {"a": 1, "b": 2}
    assert response.usage.output_tokens_details.reasoning_tokens >= 2


async def test_resent_items_and_a_previous_id_make_the_same_prompt(ask, say, prompts):
    say(thought("Sum them.", f"{call(1, 2)}\n{call(3, 3)}"), "3 and 6")
    first = await ask(tools=TOOLS)
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": "<sum>"}
        for item in first.output[1:]
    ]
    chained = await ask(results, tools=TOOLS, previous_response_id=first.id)
    await ask([*HELLO, *(item.to_dict() for item in first.output), *results], tools=TOOLS)
    assert chained.output_text == "3 and 6"
    assert prompts[1] == prompts[2]
    assert (prompts[1].count("<sum>"), prompts[1].count("Sum them.")) == (2, 1)
    assert chained.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


async def test_instructions_are_not_inherited(ask, say, prompts):
    say("Hi")
    first = await ask(instructions="Be terse.")
    await ask("More", previous_response_id=first.id)
    assert [("Be terse." in prompt, "Hello" in prompt) for prompt in prompts] == [
        (True, True),
        (False, True),
    ]


async def test_a_cut_response_is_incomplete_and_an_empty_one_has_a_message(ask, say):
    say("one two", "")
    cut = await ask(max_output_tokens=3, include=["message.output_text.logprobs"])
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [entry.token for entry in cut.output[0].content[0].logprobs] == list("one")
    empty = await ask()
    assert (empty.status, [item.type for item in empty.output]) == ("completed", ["message"])


async def test_schemas_and_forced_calls_hold_for_a_random_model(client):
    keywords = {"model": "x", "input": "Hello", "reasoning": {"effort": "none"}}
    keywords["extra_body"] = {"seed": 1}
    parsed = await client.responses.parse(text_format=Verdict, **keywords)
    assert isinstance(parsed.output_parsed, Verdict)
    forced = await client.responses.create(
        tools=TOOLS, tool_choice="required", parallel_tool_calls=False, **keywords
    )
    assert [json.loads(item.arguments).keys() for item in forced.output] == [{"a", "b"}]


async def test_a_stored_response_can_be_fetched_and_deleted(client, say):
    say("Hi")
    kept = await client.responses.create(model="x", input="Hello", metadata={"a": "b"})
    assert await client.responses.retrieve(kept.id) == kept
    await client.responses.delete(kept.id)
    unkept = await client.responses.create(model="x", input="Hello", store=False)
    for response in (kept, unkept):
        with pytest.raises(openai.NotFoundError):
            await client.responses.retrieve(response.id)


async def test_the_store_drops_the_longest_unused(agent_model, say):
    say("Hi")
    async with serving(agent_model, store_size=8000) as client:

        async def create(**keywords):
            return await client.responses.create(model="x", input="x" * 2000, **keywords)

        first, second = await create(), await create()
        await client.responses.retrieve(first.id)
        await create()
        with pytest.raises(openai.BadRequestError, match="resend") as caught:
            await create(previous_response_id=second.id)
        assert caught.value.code == "previous_response_not_found"
        assert (await create(previous_response_id=first.id)).output_text == "Hi"


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("api", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
async def test_an_agent_calls_its_tool_and_gives_typed_output(client, say, prompts, api, streams):
    agents.set_tracing_disabled(True)
    say(thought("Sum them.", call(1, 2)), '{"guilty": true}')

    @agents.function_tool
    def add(a: int, b: int) -> str:
        """Adds two numbers."""
        return f"<{a + b}>"

    agent = agents.Agent(
        "Judge", instructions="Judge.", model=api("x", client), tools=[add], output_type=Verdict
    )
    if streams:
        result = agents.Runner.run_streamed(agent, "Hello")
        raw = [e.data async for e in result.stream_events() if e.type == "raw_response_event"]
        deltas = [event.delta for event in raw if event.type == "response.output_text.delta"]
        assert list(filter(None, deltas)) == list('{"guilty": true}')
    else:
        result = await agents.Runner.run(agent, "Hello")
    assert result.final_output == Verdict(guilty=True)
    assert "<3>" in prompts[-1]

"""The official client and the Agents SDK, against the default model on loopback."""

import pytest

import moe_sdk

pytestmark = [pytest.mark.granite, pytest.mark.anyio, pytest.mark.timeout(900)]

QUESTION = "What is the capital of France? Answer in one word."


@pytest.fixture
async def client(granite):
    from tests.integrations.servers import serving

    async with moe_sdk.load(granite, context_length=2048) as model, serving(model) as made:
        yield made


async def test_the_client_streams_and_a_resent_history_is_not_evaluated_again(client):
    async def turn(messages):
        async with client.chat.completions.stream(
            model="x",
            messages=messages,
            temperature=0,
            max_tokens=20,
            stream_options={"include_usage": True},
        ) as stream:
            deltas = [event.delta async for event in stream if event.type == "content.delta"]
            return "".join(deltas), (await stream.get_final_completion()).usage

    messages = [{"role": "user", "content": QUESTION}]
    answer, first = await turn(messages)
    assert "Paris" in answer
    assert first.prompt_tokens_details.cached_tokens == 0
    messages += [
        {"role": "assistant", "content": answer},
        {"role": "user", "content": QUESTION.replace("France", "Italy")},
    ]
    answer, second = await turn(messages)
    assert "Rome" in answer
    # The token that ended the first reply was drawn, but never evaluated.
    assert second.prompt_tokens_details.cached_tokens >= first.total_tokens - 1


async def test_an_agent_streams_a_tool_call_and_its_answer(client):
    import agents

    agents.set_tracing_disabled(True)
    cities = []

    @agents.function_tool
    def get_temperature(city: str) -> str:
        """Gives the current temperature in a city."""
        cities.append(city)
        return "23 degrees Celsius"

    agent = agents.Agent(
        "Forecaster",
        model=agents.OpenAIResponsesModel("x", client),
        model_settings=agents.ModelSettings(temperature=0, max_tokens=60, tool_choice="required"),
        tools=[get_temperature],
    )
    result = agents.Runner.run_streamed(agent, "What is the temperature in Oslo?", max_turns=3)
    raw = [e.data async for e in result.stream_events() if e.type == "raw_response_event"]
    deltas = [event.delta for event in raw if event.type == "response.output_text.delta"]
    assert cities == ["Oslo"]
    assert len(deltas) > 1
    assert "".join(deltas) == result.final_output
    assert "23" in result.final_output
    first, second = (response.usage for response in result.raw_responses)
    assert second.input_tokens_details.cached_tokens >= first.input_tokens

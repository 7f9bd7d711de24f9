"""pydantic-ai agents on a scripted model. Threads and lifetimes are in test_langchain.py."""

import asyncio
import json
import runpy
from functools import partial
from pathlib import Path

import pytest

pytest.importorskip("pydantic_ai")

import anyio
import anyio.to_thread
from pydantic import BaseModel, Field
from pydantic_ai import Agent, BinaryContent, ImageUrl, ModelRetry, NativeOutput, PromptedOutput
from pydantic_ai import messages as ai
from pydantic_ai.direct import model_request
from pydantic_ai.exceptions import (
    ModelContextWindowExceededError,
    ModelFeatureUnsupportedError,
    UserError,
)
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.settings import ToolOrOutput
from pydantic_ai.tools import Tool, ToolDefinition

import moe_sdk
from moe_sdk import testing
from moe_sdk.integrations.pydantic_ai import MoeModel, MoeModelSettings
from tests.support.sessions import assert_idle
from tests.support.waiting import until

pytestmark = [pytest.mark.integrations, pytest.mark.anyio]

EXAMPLE = Path(__file__).parents[2] / "examples/pydantic_ai_agent.py"
PLAIN = {"thinking": False, "max_tokens": 400, "seed": 1}


class Verdict(BaseModel):
    guilty: bool
    years: int = Field(ge=0, le=9)


def add(a: int, b: int = 0) -> int:
    """Adds two numbers."""
    return a + b


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture
async def local(agent_model):
    return MoeModel(agent_model)


@pytest.fixture
def saying(agent):
    async def make(*replies):
        return MoeModel(await agent(*replies))

    return make


async def test_an_agent_runs_its_tools_and_answers(saying, sessions):
    local = await saying(
        f"<think>\nhm\n</think>\n\n{call('add', a=1, b=2)}\n{call('add', a=4)}", "3 and 4."
    )
    agent = Agent(local, system_prompt="Count.", instructions="Be brief.", tools=[add])
    result = await agent.run("Add.")

    assert result.output == "3 and 4."
    first, last = result.all_messages()[1::2]
    assert [part.part_kind for part in first.parts] == ["thinking", "tool-call", "tool-call"]
    assert (first.finish_reason, last.finish_reason) == ("tool_call", "stop")
    system, user, assistant, *results, _ = sessions[1].messages
    assert system == {"role": "system", "content": "Count.\n\nBe brief."}
    assert user == {"role": "user", "content": "Add."}
    assert assistant["reasoning_content"] == "hm"
    ids = [each["id"] for each in assistant["tool_calls"]]
    assert [(each["tool_call_id"], each["content"]) for each in results] == [
        (ids[0], "3"),
        (ids[1], "4"),
    ]
    assert sessions[1].tools[0]["function"]["description"] == "Adds two numbers."


async def test_usage_counts_the_history_that_was_not_evaluated_again(saying, sessions):
    local = await saying("One.", "Two.")
    agent = Agent(local, instructions="Be brief. " * 30)
    first = await agent.run("First?")
    second = await agent.run("Second?", message_history=first.all_messages())

    before, after = first.response.usage, second.response.usage
    assert (before.cache_read_tokens, before.output_tokens) == (0, len("One.") + 1)
    assert after.input_tokens + after.output_tokens == len(sessions[1].tokens)
    assert before.input_tokens <= after.cache_read_tokens < after.input_tokens


async def test_thinking_and_text_stream_as_parts_of_their_own(saying):
    local = await saying("<think>\nhm\n</think>\n\nYes é.")
    async with Agent(local).run_stream("Well?") as stream:
        pieces = [text async for text in stream.stream_text(delta=True, debounce_by=None)]
    assert pieces[0] == "Y"
    assert "".join(pieces) == "Yes é."
    assert [(part.part_kind, part.content) for part in stream.response.parts] == [
        ("thinking", "hm"),
        ("text", "Yes é."),
    ]


@pytest.mark.parametrize("output", [Verdict, NativeOutput(Verdict)], ids=["tool", "native"])
async def test_even_a_random_model_gives_valid_output_at_once(local, output, sessions, agent_model):
    result = await Agent(local, output_type=output, model_settings=PLAIN, retries=0).run("Judge.")
    assert isinstance(result.output, Verdict)
    prompt = sessions[0].tokens[: result.response.usage.input_tokens]
    assert '"guilty"' in agent_model.tokenizer.decode(prompt)


async def test_prompted_output_that_is_wrong_is_tried_again(saying, sessions):
    local = await saying('{"guilty": true, "years": 40}', '{"guilty": true, "years": 4}')
    result = await Agent(local, output_type=PromptedOutput(Verdict)).run("Judge.")
    assert result.output == Verdict(guilty=True, years=4)
    assert '"guilty"' in sessions[0].messages[0]["content"]
    assert "less than or equal to 9" in sessions[1].messages[-2]["content"]


async def test_native_output_goes_with_tools_and_streams(saying):
    local = await saying(call("add", a=3), '{"guilty": false, "years": 3}')
    agent = Agent(local, tools=[add], output_type=NativeOutput(Verdict))
    async with agent.run_stream("Judge.") as stream:
        assert await stream.get_output() == Verdict(guilty=False, years=3)
    assert stream.all_messages()[2].parts[0].content == 3


async def test_a_tool_can_ask_for_another_try(saying, sessions):
    def halve(number: int) -> int:
        if number % 2:
            raise ModelRetry("It must be even.")
        return number // 2

    local = await saying(call("halve", number=3), call("halve", number=4), "2")
    assert (await Agent(local, tools=[halve]).run("Halve.")).output == "2"
    complaint = sessions[1].messages[-2]
    assert complaint["role"] == "tool"
    assert "It must be even." in complaint["content"]


@pytest.mark.parametrize(
    "text",
    ['{"name": "note", "arguments": {"text": "cut', '{"name": "note", "arguments": 3}'],
)
async def test_an_invalid_call_is_not_run_but_tried_again(saying, sessions, text):
    notes = []

    def note(text: str = "default") -> None:
        notes.append(text)

    local = await saying(f"<tool_call>\n{text}\n</tool_call>", call("note", text="whole"), "Done.")
    assert (await Agent(local, tools=[note]).run("Note.")).output == "Done."
    assert notes == ["whole"]
    assert sessions[1].messages[-2]["role"] == "tool"


@pytest.mark.parametrize(("settings", "years"), [({}, 3), ({"parallel_tool_calls": True}, 9)])
async def test_output_that_guesses_a_tools_result_waits_for_it(saying, settings, years):
    guess = call("final_result", guilty=True, years=9)
    local = await saying(
        f"{call('add', a=1, b=2)}\n{guess}", call("final_result", guilty=True, years=3)
    )
    agent = Agent(local, tools=[add], output_type=Verdict, model_settings=settings)
    assert (await agent.run("Judge.")).output.years == years


async def test_parallel_calls_can_be_switched_off(saying):
    local = await saying(f"{call('add', a=1)}\n{call('add', a=2)}", "Done.")
    agent = Agent(local, tools=[add], model_settings={"parallel_tool_calls": False})
    response = (await agent.run("Add.")).all_messages()[1]
    assert [part.args_as_dict() for part in response.parts] == [{"a": 1}]
    assert response.finish_reason == "tool_call"


@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        ("required", {"x", "y", "z", "out"}),
        (["y"], {"y"}),
        (["x", "z"], {"x", "z"}),
        (ToolOrOutput(["z"]), {"z", "out"}),
        ("none", {"out"}),
    ],
)
async def test_tool_choice_limits_what_a_random_model_calls(local, choice, allowed):
    empty = {"type": "object", "properties": {}, "additionalProperties": False}
    *tools, out = (ToolDefinition(name=n, parameters_json_schema=empty) for n in [*"xyz", "out"])
    parameters = ModelRequestParameters(
        function_tools=tools, output_tools=[out], output_mode="tool", allow_text_output=False
    )

    async def ask(choice, seed):
        settings = PLAIN | {"tool_choice": choice, "seed": seed, "parallel_tool_calls": False}
        prompt = [ai.ModelRequest.user_text_prompt("Go.")]
        return await model_request(
            local, prompt, model_settings=settings, model_request_parameters=parameters
        )

    names = {(await ask(choice, seed)).tool_calls[0].tool_name for seed in range(4)}
    assert names <= allowed
    with pytest.raises(UserError, match="leaves no tool"):
        await ask(["missing"], 0)


async def test_sampling_settings_give_the_reply_of_a_session(agent_model):
    shared = {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "seed": 5, "presence_penalty": 0.5}
    sampling = moe_sdk.Sampling(**shared, min_p=0.01, repetition_penalty=1.2, logit_bias={70: 2})
    session = agent_model.session(sampling=sampling, reasoning=False)
    reply = await session.generate("Hello.", max_tokens=24)

    own = MoeModelSettings(moe_min_p=0.01, moe_repetition_penalty=1.2, logit_bias={"70": 2})
    agent = Agent(MoeModel(agent_model, settings=own), model_settings=shared)
    result = await agent.run("Hello.", model_settings={"max_tokens": 24, "thinking": False})
    assert result.output == reply.text


async def test_a_reply_ends_at_a_stop_or_a_limit(saying, sessions):
    local = await saying(*["one two three"] * 2)
    agent = Agent(local)
    stopped = await agent.run("Go.", model_settings={"stop_sequences": [" tw"], "thinking": "low"})
    cut = await agent.run("Go.", model_settings={"max_tokens": 5})
    assert (stopped.output, stopped.response.finish_reason) == ("one", "stop")
    assert (cut.output, cut.response.finish_reason) == ("one t", "length")
    assert [session.reasoning for session in sessions] == ["low", None]


@pytest.mark.parametrize(
    "item", [ImageUrl("file:///cat.png"), BinaryContent(b"%PDF", media_type="application/pdf")]
)
async def test_content_that_is_not_text_is_refused(local, item):
    with pytest.raises(ModelFeatureUnsupportedError, match="reads only text"):
        await Agent(local).run(["What is this?", item])


async def test_a_prompt_that_is_too_long_raises_the_frameworks_error(local):
    assert local.context_window == 8192
    with pytest.raises(ModelContextWindowExceededError, match="8192"):
        await Agent(local).run("x" * 9000)


@pytest.mark.parametrize("from_source", [False, True])
@pytest.mark.parametrize("how", ["task", "stream"])
async def test_cancelling_leaves_the_engine_idle(
    agent_model, agent_folder, say, sessions, closed, from_source, how
):
    say("a" * 8000)
    local = MoeModel(agent_folder, threads=1) if from_source else MoeModel(agent_model)
    if how == "task":
        task = asyncio.create_task(Agent(local).run("Go."))
        await until(lambda: sessions and sessions[0].stats().generated_tokens)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    else:
        async with Agent(local).run_stream("Go.") as stream:
            async for _ in stream.stream_text(debounce_by=None):
                await stream.cancel()
        assert stream.response.state == "interrupted"
    await until(lambda: sessions[0] in closed)
    await local._host.loop().acall(partial(assert_idle, local._host.loaded))
    assert sessions[0].reply.finish_reason is None
    with pytest.raises(moe_sdk.ClosedError):
        sessions[0].stream()
    await local.aclose()


def on_a_new_loop(function, *arguments):
    """`run_sync` leaves its loop open otherwise."""
    with asyncio.Runner():
        return function(*arguments)


def test_a_source_serves_run_sync_and_one_loop_after_another(agent_folder, say):
    say("Hello.")
    local = MoeModel(agent_folder, threads=1, context_length=512)
    agent = Agent(local)
    assert on_a_new_loop(agent.run_sync, "Hi.").output == "Hello."
    again = asyncio.run(agent.run("Hi."))
    assert again.response.usage.cache_read_tokens > 0
    assert local.context_window == 512
    local.close()
    with pytest.raises(moe_sdk.ClosedError):
        asyncio.run(agent.run("Hi."))


async def test_a_loaded_model_serves_run_sync_from_another_thread(saying):
    local = await saying("Hello.")
    result = await anyio.to_thread.run_sync(on_a_new_loop, Agent(local).run_sync, "Hi.")
    assert result.output == "Hello."


async def test_a_profile_changes_only_what_it_names(agent_model):
    change = {"default_structured_output_mode": "native"}
    for profile in (change, lambda default: default | change):
        local = MoeModel(agent_model, profile=profile)
        result = await Agent(local, output_type=Verdict, model_settings=PLAIN).run("Judge.")
        assert Verdict.model_validate_json(result.response.text) == result.output


def test_the_example_runs(agent_folder, say, capsys):
    say(call("get_temperature", city="Lisbon"), call("final_result", city="Lisbon", celsius=19))
    on_a_new_loop(runpy.run_path(EXAMPLE)["main"], str(agent_folder))
    assert capsys.readouterr().out == "Report(city='Lisbon', celsius=19)\n"


async def test_a_strict_tool_cannot_be_called_against_its_schema():
    async with testing.scripted([testing.call("add", a="one")]) as model:
        agent = Agent(MoeModel(model), tools=[Tool(add, strict=True)], model_settings=PLAIN)
        with pytest.raises(Exception, match="does not fit"):
            await agent.run("Go")

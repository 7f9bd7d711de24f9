"""Chat Completions, through the official client."""

import json

import pytest

pytest.importorskip("uvicorn")
pytest.importorskip("openai")

import openai
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import moe_sdk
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
from tests.support import heads

pytestmark = [pytest.mark.integrations, pytest.mark.anyio]

TOOLS = [{"type": "function", "function": ADD}]


@pytest.fixture
async def client(agent_model):
    async with serving(agent_model, name="owner/tiny") as made:
        yield made


@pytest.fixture
def prompts(monkeypatch):
    return recorded_prompts(monkeypatch)


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    """Gives the completion, put together by the client's own helper if it is streamed."""

    async def completion(messages=HELLO, **keywords):
        create = client.chat.completions.create
        if request.param == "whole":
            return strictly(ChatCompletion, await create(model="x", messages=messages, **keywords))
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        keywords |= {"stream": True, "stream_options": {"include_usage": True}}
        async for chunk in await create(model="x", messages=messages, **keywords):
            state.handle_chunk(strictly(ChatCompletionChunk, chunk))
        return state.current_completion_snapshot

    return completion


async def test_the_model_is_listed(client):
    assert [model.id async for model in client.models.list()] == ["owner/tiny"]
    assert (await client.models.retrieve("owner/tiny")).object == "model"
    with pytest.raises(openai.NotFoundError) as caught:
        await client.models.retrieve("gpt-4")
    assert caught.value.code == "model_not_found"


async def test_reasoning_and_answer_come_apart_and_are_counted(ask, say, agent_model):
    say(thought("hm é", "Hi ✓"))
    completion = await ask()
    (choice,) = completion.choices
    assert (choice.message.reasoning_content, choice.message.content) == ("hm é", "Hi ✓")
    assert (choice.finish_reason, completion.model) == ("stop", "owner/tiny")

    tokens = (await agent_model.session().generate("Hello")).tokens
    usage = completion.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (tokens[0].position, len(tokens))
    assert usage.total_tokens == tokens[-1].position + 1
    reasoning_tokens = usage.completion_tokens_details.reasoning_tokens
    assert len("hm é".encode()) <= reasoning_tokens < len(tokens) - len("Hi ✓".encode())


async def test_a_tool_is_called_and_its_result_is_taken_back(ask, say, prompts):
    say(thought("Sum them.", f"{call(1, 2)}\n{call(3, 3)}"), "3 and 6")
    first = await ask(tools=TOOLS)
    (choice,) = first.choices
    calls = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert [json.loads(each.function.arguments) for each in calls] == [
        {"a": 1, "b": 2},
        {"a": 3, "b": 3},
    ]
    results = [{"role": "tool", "tool_call_id": each.id, "content": "<sum>"} for each in calls]
    second = await ask([*HELLO, choice.message.to_dict(), *results], tools=TOOLS)
    assert second.choices[0].message.content == "3 and 6"
    assert prompts[-1].count("<sum>") == 2
    assert "Sum them." in prompts[-1]
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


async def test_without_parallel_calls_the_reply_ends_at_the_first(ask, say):
    say(f"{call(1, 2)}\n{call(3, 3)}")
    completion = await ask(tools=TOOLS, parallel_tool_calls=False)
    (choice,) = completion.choices
    assert (len(choice.message.tool_calls), choice.finish_reason) == (1, "tool_calls")
    assert completion.usage.completion_tokens <= len(call(1, 2))


async def test_an_invalid_call_reaches_the_client_and_can_be_sent_back(ask, say):
    say('<tool_call>\n{"name": "add", "arguments": {"a": }\n</tool_call>', "Sorry.")
    message = (await ask(tools=TOOLS)).choices[0].message
    (broken,) = message.tool_calls
    assert '"a": }' in broken.function.arguments
    result = {"role": "tool", "tool_call_id": broken.id, "content": "That is not JSON."}
    again = await ask([*HELLO, message.to_dict(), result], tools=TOOLS)
    assert again.choices[0].message.content == "Sorry."


NAMED = {"type": "function", "function": {"name": "add"}}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}}


@pytest.mark.parametrize("choice", [NAMED, ALLOWED])
async def test_tool_choice_makes_a_random_model_call(client, choice):
    completion = await client.chat.completions.create(
        model="x",
        messages=HELLO,
        tools=[{"type": "function", "function": {"name": "other"}}, *TOOLS],
        tool_choice=choice,
        parallel_tool_calls=False,
        reasoning_effort="none",
        seed=1,
    )
    (made,) = completion.choices[0].message.tool_calls
    assert (made.function.name, json.loads(made.function.arguments).keys()) == ("add", {"a", "b"})


async def test_a_schema_holds_for_a_random_model(client):
    keywords = {"model": "x", "messages": HELLO, "reasoning_effort": "none", "seed": 1}
    whole = await client.chat.completions.parse(response_format=Verdict, **keywords)
    async with client.chat.completions.stream(response_format=Verdict, **keywords) as stream:
        streamed = await stream.get_final_completion()
    assert isinstance(whole.choices[0].message.parsed, Verdict)
    assert streamed.choices[0].message.parsed == whole.choices[0].message.parsed


async def test_stops_and_limits_end_a_reply(ask, say):
    say("one, two; three")
    for keywords, expected in [
        ({"stop": "; "}, ("one, two", "stop")),
        ({"stop": ["three", ","]}, ("one", "stop")),
        ({"max_tokens": 2}, ("on", "length")),
        ({"max_completion_tokens": 3}, ("one", "length")),
    ]:
        (choice,) = (await ask(**keywords)).choices
        assert (choice.message.content, choice.finish_reason) == expected


async def test_each_choice_is_what_a_session_draws_with_its_seed(ask, agent_model):
    settings = {"temperature": 1.5, "top_p": 0.9, "presence_penalty": 1, "frequency_penalty": 2}
    bias = dict.fromkeys(await agent_model.tokenizer.encode("abcdefgh"), 12)
    completion = await ask(
        n=3, seed=7, max_tokens=20, reasoning_effort="none", logit_bias=bias, **settings
    )
    expected = []
    for seed in (7, 8, 9):
        sampling = moe_sdk.Sampling(seed=seed, logit_bias=bias, **settings)
        session = agent_model.session(sampling=sampling, reasoning="none")
        expected.append(await session.generate("Hello", max_tokens=20))
    assert [choice.message.content for choice in completion.choices] == [r.text for r in expected]
    assert len({reply.text for reply in expected}) == 3
    assert completion.usage.completion_tokens == sum(len(reply.tokens) for reply in expected)
    assert completion.usage.prompt_tokens_details.cached_tokens == 0


async def test_logprobs_are_those_of_the_answers_tokens(ask, agent_model):
    letters = await agent_model.tokenizer.encode("xyz")
    keywords = {"seed": 3, "logit_bias": dict.fromkeys(letters, 50)}
    completion = await ask(
        logprobs=True, top_logprobs=2, max_tokens=5, reasoning_effort="none", **keywords
    )
    session = agent_model.session(sampling=moe_sdk.Sampling(**keywords), reasoning="none")
    tokens = (await session.generate("Hello", max_tokens=5, logprobs=2)).tokens
    assert [
        (entry.token, entry.logprob, [top.logprob for top in entry.top_logprobs])
        for entry in completion.choices[0].logprobs.content
    ] == [(token.text, token.logprob, [top for _, top in token.top_logprobs]) for token in tokens]


async def test_the_bytes_of_logprobs_spell_the_answer_alone(ask, say):
    say(thought("hm", "a✓b"))
    entries = (await ask(logprobs=True)).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes) == "a✓b".encode()


async def test_a_prediction_drafts_and_changes_nothing(ask, agent_model):
    bias = dict.fromkeys(await agent_model.tokenizer.encode("abcdefgh"), 50)
    keywords = {"seed": 1, "max_tokens": 60, "reasoning_effort": "none", "logit_bias": bias}
    text = (await ask(**keywords)).choices[0].message.content
    predicted = await ask(prediction={"type": "content", "content": text}, **keywords)
    assert predicted.choices[0].message.content == text
    assert predicted.usage.completion_tokens_details.accepted_prediction_tokens > 0


async def test_the_models_head_drafts_and_counts_as_no_prediction(tmp_path, sessions):
    heads.save_with_mtp("glm4_moe", tmp_path)
    answers = []
    for head in (None, "auto"):
        async with moe_sdk.load(tmp_path, draft_head=head) as model, serving(model) as client:
            create = client.chat.completions.create
            answers.append(await create(model="x", messages=HELLO, seed=1, max_tokens=40))
            assert any(each.stats().drafted_tokens for each in sessions) == bool(head)
    assert answers[0].choices == answers[1].choices
    assert answers[1].usage.completion_tokens_details.rejected_prediction_tokens == 0

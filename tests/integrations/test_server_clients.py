"""What other people's clients ask of the server, through those clients."""

import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("anthropic")

import anthropic
import httpx
import numpy as np
import openai

from moe_sdk.testing import call, scripted
from tests.integrations.servers import ADD, HELLO, serving, strictly

pytestmark = [pytest.mark.integrations, pytest.mark.anyio]

ADD_FOR_ANTHROPIC = {"name": "add", "input_schema": ADD["parameters"]}
ASK = {"model": "any", "max_tokens": 500}


def root_of(client):
    return str(client.base_url).removesuffix("/v1/")


def anthropic_of(client, key="none"):
    direct = anthropic.DefaultAsyncHttpxClient(trust_env=False)
    return anthropic.AsyncAnthropic(
        base_url=root_of(client), api_key=key, max_retries=0, http_client=direct
    )


async def test_anthropics_client_completes_a_streamed_tool_loop():
    replies = [["<think>Hm.</think>Adding.", call("add", a=1, b=2)], "It is 3. END more"]
    async with (
        scripted(replies) as model,
        serving(model, api_key="key") as client,
        anthropic_of(client, "key") as claude,
    ):
        shared = {
            "system": [{"type": "text", "text": "Count.", "cache_control": {"type": "ephemeral"}}],
            "tools": [ADD_FOR_ANTHROPIC, {"type": "web_search_20250305", "name": "web_search"}],
            "thinking": {"type": "enabled", "budget_tokens": 100},
        }
        count = await claude.messages.count_tokens(model="any", messages=HELLO, **shared)
        async with claude.messages.stream(messages=HELLO, **ASK, **shared) as stream:
            pieces = [each.partial_json async for each in stream if each.type == "input_json"]
            first = await stream.get_final_message()
        thinking, text, use = first.content
        assert (thinking.thinking, text.text, use.input) == ("Hm.", "Adding.", {"a": 1, "b": 2})
        assert (first.stop_reason, first.usage.input_tokens) == ("tool_use", count.input_tokens)
        assert len(pieces) > 1
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "3"}
        chat = [*HELLO, {"role": "assistant", "content": first.content}]
        chat.append({"role": "user", "content": [result]})
        last = await claude.messages.create(messages=chat, stop_sequences=["END"], **ASK, **shared)
        strictly(anthropic.types.Message, last)
        assert (last.content[0].text, last.stop_sequence) == ("It is 3. ", "END")
        assert last.usage.cache_read_input_tokens >= count.input_tokens


async def test_anthropics_errors_have_its_shape():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    async with scripted([], context_length=64) as model, serving(model, api_key="key") as client:
        for key, content, kind, words in (
            ("wrong", "Hi", "authentication_error", "API key"),
            ("key", [image], "invalid_request_error", "'image'"),
            ("key", "x" * 99, "invalid_request_error", "prompt is too long"),
        ):
            async with anthropic_of(client, key) as claude:
                with pytest.raises(anthropic.APIStatusError, match=words) as raised:
                    await claude.messages.create(
                        messages=[{"role": "user", "content": content}], **ASK
                    )
            assert (raised.value.body["type"], raised.value.body["error"]["type"]) == (
                "error",
                kind,
            )


async def test_each_api_continues_a_last_assistant_message(sessions):
    begun = {"role": "assistant", "content": "One,"}
    async with scripted([" two."] * 3) as model, serving(model) as client:
        more = {"continue_final_message": True}
        chat = await client.chat.completions.create(
            messages=[*HELLO, begun], extra_body=more, **ASK
        )
        items = [*HELLO, begun | {"status": "incomplete"}]
        response = await client.responses.create(model="any", input=items)
        async with anthropic_of(client) as claude:
            message = await claude.messages.create(messages=[*HELLO, begun], **ASK)
    assert (
        chat.choices[0].message.content
        == response.output_text
        == message.content[0].text
        == " two."
    )
    assert [each.messages[-1]["content"] for each in sessions] == ["One, two."] * 3


async def test_namespaces_custom_tools_and_references(sessions, caplog):
    patch = 'a "long"\npatch'
    tools = [
        {
            "type": "namespace",
            "name": "maths",
            "description": "",
            "tools": [{"type": "function", **ADD}],
        },
        {"type": "custom", "name": "edit"},
        {"type": "web_search"},
    ]
    replies = [[call("maths__add", a=1, b=2), call("edit", input=patch)], "Done."]
    asked = {"model": "any", "tools": tools, "extra_body": {"client_metadata": {}, "top_k": -1}}
    async with scripted(replies) as model, serving(model) as client:
        stream = await client.responses.create(input="Go", stream=True, **asked)
        events = [event async for event in stream]
        added, edited = events[-1].response.output
        assert (added.namespace, added.name, edited.input) == ("maths", "add", patch)
        for kind, whole in (
            ("function_call_arguments", added.arguments),
            ("custom_tool_call_input", patch),
        ):
            pieces = [each.delta for each in events if each.type == f"response.{kind}.delta"]
            assert ("".join(pieces), len(pieces) > 1) == (whole, True)
        items = [{"role": "user", "content": "Go"}]
        items += [{"type": "item_reference", "id": each.id} for each in (added, edited)]
        items += [
            {"type": f"{each.type}_output", "call_id": each.call_id, "output": "ok"}
            for each in (added, edited)
        ]
        count = await client.responses.input_tokens.count(input=items, tools=tools)
        last = await client.responses.create(input=items, **asked)
        assert (last.output_text, last.usage.input_tokens) == ("Done.", count.input_tokens)
        with pytest.raises(openai.BadRequestError, match="names no stored item"):
            await client.responses.create(model="any", input=[{"id": "msg_1"}])
    assert sessions[-1].messages[:2] == sessions[0].messages
    assert [record.args for record in caplog.records] == [
        ("client_metadata",),
        ("tools.web_search",),
    ]


async def test_truncation_template_variables_and_minus_one(sessions):
    chat = [{"role": role, "content": "x" * 50} for role in ("user", "assistant") * 9][:-1]
    async with scripted(["a", "b" * 20], context_length=256) as model, serving(model) as client:
        response = await client.responses.create(model="any", input=chat, truncation="auto")
        assert response.output_text == "a"
        more = {"chat_template_kwargs": {"mood": 1}, "enable_thinking": False}
        reply = await client.chat.completions.create(
            model="any", messages=HELLO, seed=-1, max_tokens=-1, extra_body=more
        )
    assert reply.choices[0].message.content == "b" * 20
    assert sessions[1].template_variables == {"mood": 1, "enable_thinking": False}


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
async def test_completions_and_embeddings(model):
    async with serving(model) as client:
        asked = {"model": "any", "prompt": ["abc", [1, 2]], "n": 2, "seed": 1, "logprobs": 1}
        whole = await client.completions.create(**asked)
        texts = [""] * 4
        async for chunk in await client.completions.create(**asked, stream=True):
            texts[chunk.choices[0].index] += chunk.choices[0].text
        assert [each.text for each in whole.choices] == texts
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens <= 64) == (5, True)
        for form in ({}, {"encoding_format": "float"}):
            rows = await client.embeddings.create(model="any", input=["abc", "d"], **form)
            assert np.array_equal(
                [each.embedding for each in rows.data], await model.embed(["abc", "d"])
            )
        assert rows.usage.prompt_tokens == 4
        with pytest.raises(openai.BadRequestError, match=r"texts\[1\]"):
            await client.embeddings.create(model="any", input=["a", "b" * 9000])


async def test_health_metrics_the_log_and_browsers(caplog):
    caplog.set_level(logging.INFO, "moe_sdk.requests")
    keywords = {"api_key": "key", "allow_origins": ["https://App.example/"]}
    async with (
        scripted(["secret"], context_length=512) as model,
        serving(model, **keywords) as client,
        httpx.AsyncClient(base_url=root_of(client), trust_env=False) as http,
    ):
        await client.chat.completions.create(messages=HELLO, **ASK)
        assert (await client.models.list()).data[0].context_length == 512
        assert (await http.get("/metrics")).status_code == 401
        page = (await http.get("/metrics", headers={"x-api-key": "key"})).text
        assert 'moe_tokens_total{kind="generated"} 7.0' in page
        for origin, status in (("https://app.example", 200), ("https://other.example", 400)):
            headers = {"origin": origin, "access-control-request-method": "POST"}
            assert (await http.options("/v1/messages", headers=headers)).status_code == status
        assert (await http.get("/health")).status_code == 200
        await model.aclose()
        assert (await http.get("/health")).status_code == 503
    (line,) = (each.getMessage() for each in caplog.records if each.name == "moe_sdk.requests")
    assert line.startswith("POST /v1/chat/completions 200 in ")
    assert "7 generated at" in line
    assert "secret" not in line


def test_codex_edits_a_file_and_its_second_request_reuses_the_first(tmp_path):
    """In a network namespace, where only loopback exists."""
    program = Path(__file__).with_name("codex_turn.py")
    inside = [
        shutil.which("unshare"),
        "--map-root-user",
        "--net",
        sys.executable,
        program,
        tmp_path,
    ]
    paths = os.pathsep.join([str(program.parents[2]), *sys.path])
    done = subprocess.run(
        inside, capture_output=True, text=True, check=False, env=os.environ | {"PYTHONPATH": paths}
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "work/note.txt").read_text() == "new\n"
    first, second = json.loads(done.stdout)
    assert second["cached_tokens"] >= first["prompt_tokens"] > 1000


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_a_strict_tool_cannot_be_called_against_its_schema(api):
    async def ask(client, strict):
        if api == "chat":
            tools = [{"type": "function", "function": ADD | strict}]
            return await client.chat.completions.create(messages=HELLO, tools=tools, **ASK)
        if api == "responses":
            tools = [{"type": "function"} | ADD | strict]
            return await client.responses.create(model="any", input=HELLO, tools=tools)
        async with anthropic_of(client) as claude:
            tools = [ADD_FOR_ANTHROPIC | strict]
            return await claude.messages.create(messages=HELLO, tools=tools, **ASK)

    async with scripted([call("add", a=7, b=1)] * 2) as model, serving(model) as client:
        assert "add" in (await ask(client, {"strict": False})).to_json()
        with pytest.raises((openai.APIError, anthropic.APIError), match="does not fit"):
            await ask(client, {"strict": True})

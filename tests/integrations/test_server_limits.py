"""What the server refuses, and what becomes of work that nobody waits for."""

import json
import threading
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

pytest.importorskip("uvicorn")
pytest.importorskip("openai")

pytest.importorskip("httpx")

import anyio
import httpx
import openai

import moe_sdk
from moe_sdk.integrations.server import _http, _parsing, create_app
from tests.integrations.servers import ADD, HELLO, hosting, serving
from tests.support.waiting import until

pytestmark = [pytest.mark.integrations, pytest.mark.anyio]

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
BODIES = {CHAT: {"messages": HELLO}, RESPONSES: {"input": "Hello"}}
JSON = {"content-type": "application/json"}


@asynccontextmanager
async def raw_client(model, **keywords):
    async with (
        hosting(create_app(model, **keywords)) as url,
        httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http,
    ):
        yield http


def logged(caplog):
    return [each.getMessage() for each in caplog.records if each.name.startswith("moe_sdk")]


def refusal(response):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["code"]


@pytest.fixture
def held(monkeypatch, say):
    """Holds each reply after its first token, until it is released, made to fail or cancelled."""
    say("Hi there")
    state = SimpleNamespace(begun=0, waiting=0, closed=0, released=False, error=None)
    next_token, close, streams = moe_sdk.Stream.__anext__, moe_sdk.Session.close, []

    async def hold(stream):
        if stream in streams:
            state.waiting += 1
            try:
                await until(lambda: state.released or state.error)
            finally:
                state.waiting -= 1
            if state.error:
                raise state.error
        else:
            streams.append(stream)
            state.begun += 1
        return await next_token(stream)

    def count(session):
        state.closed += 1
        close(session)

    monkeypatch.setattr(moe_sdk.Stream, "__anext__", hold)
    monkeypatch.setattr(moe_sdk.Session, "close", count)
    return state


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


FUNCTION = {"type": "function", "function": ADD}
WRONG = [
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": "Hello"}, "messages"),
    (CHAT, {"messages": ["Hello"]}, "messages[0]"),
    (CHAT, {"messages": HELLO * 9000}, "messages"),
    (CHAT, {"messages": [{"role": "king", "content": "x"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, "messages"),
    (CHAT, {"messages": [{"role": "tool", "content": "x"}]}, "messages[0].tool_call_id"),
    (CHAT, {"messages": user({"type": "image_url"})}, "messages[0].content[0].type"),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
    (CHAT, {"functions": [ADD]}, "functions"),
    (CHAT, {"temperature": "hot"}, "temperature"),
    (CHAT, {"temperature": 10**400}, "temperature"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"n": True}, "n"),
    (CHAT, {"stop": [""]}, "stop"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"logit_bias": {"cat": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"999999": 1}}, "logit_bias"),
    (CHAT, {"reasoning_effort": "huge"}, "reasoning_effort"),
    (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].custom"),
    (CHAT, {"guided_regex": "a"}, "guided_regex"),
    (CHAT, {"continue_final_message": True}, "messages"),
    (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    (CHAT, {"tools": [FUNCTION, FUNCTION]}, "tools[1].function.name"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tool_choice": FUNCTION}, "tool_choice.function.name"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    (RESPONSES, {"input": None}, "input"),
    (RESPONSES, {"input": user({"type": "input_image"})}, "input[0].content[0].type"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "input[0].id"),
    (RESPONSES, {"tool_choice": {"type": "file_search"}}, "tool_choice.type"),
    (RESPONSES, {"background": True}, "background"),
    (RESPONSES, {"conversation": "conv_1"}, "conversation"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_wrong_parameter_is_named(agent_model, stream):
    async with raw_client(agent_model) as http:

        async def post(path, changes):
            body = json.dumps(BODIES[path] | changes | {"stream": stream})
            return await http.post(path, content=body, headers=JSON)

        responses = [await post(path, changes) for path, changes, _ in WRONG]
        long = await post(RESPONSES, {"input": "x" * 9000})
        schema = {"type": "json_schema", "schema": {"type": "colour"}}
        unsound = await post(RESPONSES, {"text": {"format": schema}})
    assert [(each.status_code, each.json()["error"]["param"]) for each in responses] == [
        (400, param) for *_, param in WRONG
    ]
    assert refusal(long) == (400, "context_length_exceeded")
    assert refusal(unsound) == (400, "invalid_value")
    assert agent_model.stats().steps == 0


async def test_a_model_that_cannot_call_tools_says_so(model, folder):
    async with raw_client(model) as http:
        response = await http.post(CHAT, json=BODIES[CHAT] | {"tools": [FUNCTION]})
    assert refusal(response) == (400, "unsupported_parameter")
    assert str(folder) not in response.text


async def test_wrong_http_gets_errors_of_the_same_shape(agent_model):
    async def chunks():
        for _ in range(40):
            yield b" " * 1000

    async with raw_client(agent_model, max_body_size="30kB") as http:
        assert refusal(await http.get("/v1/images")) == (404, "unknown_url")
        wrong_method = await http.get(CHAT)
        assert (refusal(wrong_method)[0], wrong_method.headers["allow"]) == (405, "POST")
        for body in (b"", b"{", b"[]", b"\xff", b'{"n": NaN}', b'{"n": 1e999}', b"[" * 20_000):
            response = await http.post(CHAT, content=body, headers=JSON)
            assert refusal(response) == (400, "invalid_json")
        for body in (b" " * 30_001, chunks()):
            response = await http.post(CHAT, content=body, headers=JSON)
            assert refusal(response) == (413, "request_too_large")
        for headers in ({}, {"content-type": "text/plain; application/json"}):
            response = await http.post(CHAT, content=json.dumps(BODIES[CHAT]), headers=headers)
            assert refusal(response) == (415, "unsupported_media_type")


async def test_every_route_wants_the_key(agent_model):
    routes = [("POST", CHAT), ("POST", RESPONSES), ("DELETE", f"{RESPONSES}/x")]
    routes += [
        ("POST", path)
        for path in ("/v1/completions", "/v1/embeddings", f"{RESPONSES}/input_tokens")
    ]
    routes += [
        ("GET", path) for path in ("/metrics", "/v1/models", "/v1/models/local", f"{RESPONSES}/x")
    ]
    async with raw_client(agent_model, api_key="sesame") as http:
        for method, path in routes:
            for value in (b"", b"Bearer sesam", b"Basic sesame", b"Bearer s\xe9same"):
                response = await http.request(method, path, headers={"authorization": value})
                assert refusal(response) == (401, "invalid_api_key")
            response = await http.request(method, path, headers={"authorization": "Bearer sesame"})
            assert response.status_code != 401


@pytest.mark.parametrize(
    "keywords", [{"api_key": ""}, {"max_running": 0}, {"max_queued": -1}, {"store_size": "big"}]
)
def test_a_wrong_setting_is_refused_at_the_call(keywords):
    with pytest.raises(ValueError, match=next(iter(keywords))):
        create_app(lambda: None, **keywords)


async def test_a_model_that_is_not_there_is_a_503(agent_model, say):
    say("Hi")
    models = [None]
    async with raw_client(lambda: models[-1]) as http:
        early = await http.post(CHAT, json=BODIES[CHAT])
        assert (refusal(early), early.headers["retry-after"]) == ((503, "model_unavailable"), "1")
        models.append(agent_model)
        assert (await http.post(CHAT, json=BODIES[CHAT])).status_code == 200
        await agent_model.aclose()
        assert refusal(await http.post(CHAT, json=BODIES[CHAT])) == (503, "model_unavailable")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, RESPONSES])
async def test_a_client_that_leaves_stops_its_work(agent_model, held, path, stream, caplog):
    async with raw_client(agent_model, max_running=1, max_queued=0) as http:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: http.post(path, json=BODIES[path] | {"stream": stream}))
            await until(lambda: held.waiting)
            tasks.cancel_scope.cancel()
        await until(lambda: held.closed)
        assert not held.waiting
        held.released = True
        assert (await http.post(path, json=BODIES[path])).status_code == 200
    assert not caplog.records


async def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(
    agent_model, held, monkeypatch
):
    statuses, admitted, while_connected = [], set(), _http.while_connected

    async def watched(receive, work):
        admitted.add(work)
        try:
            await while_connected(receive, work)
        finally:
            admitted.remove(work)

    async def post():
        statuses.append((await http.post(CHAT, json=BODIES[CHAT])).status_code)

    async def probe_with(count):
        await until(lambda: len(admitted) == count)
        return await http.post(CHAT, json={})

    monkeypatch.setattr(_http, "while_connected", watched)
    async with (
        raw_client(agent_model, max_running=1, max_queued=1) as http,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(post)
        await until(lambda: held.waiting)
        async with anyio.create_task_group() as leaving:
            leaving.start_soon(post)
            full = await probe_with(2)
            leaving.cancel_scope.cancel()
        assert (await probe_with(1)).status_code == 400
        tasks.start_soon(post)
        assert (await probe_with(2)).status_code == 429
        assert held.begun == 1
        held.released = True
    assert (refusal(full), full.headers["retry-after"]) == ((429, "queue_full"), "1")
    assert (statuses, held.begun) == ([200, 200], 2)


async def test_a_body_that_never_ends_loses_its_place(agent_model, monkeypatch):
    monkeypatch.setattr(_http, "_TIMEOUT_SECONDS", 0.05)
    async with (
        raw_client(agent_model) as http,
        await anyio.connect_tcp("127.0.0.1", http.base_url.port) as connection,
    ):
        head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
        await connection.send(f"{head}Content-Length: 9\r\n\r\n{{".encode())
        assert (await connection.receive()).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("error", [moe_sdk.NumericError("not finite"), KeyError("private")])
async def test_a_failure_in_mid_reply_reaches_the_client(agent_model, held, error, caplog):
    held.error, known = error, isinstance(error, moe_sdk.MoeError)
    message = "not finite" if known else "its log has the cause"
    async with serving(agent_model) as client:
        chunks = await client.chat.completions.create(model="x", messages=HELLO, stream=True)
        events = await client.responses.create(model="x", input="Hello", stream=True)
        seen = []

        async def read(stream):
            async for item in stream:
                seen.append(item)

        with pytest.raises(openai.APIError, match=message):
            await read(chunks)
        assert seen[-1].choices[0].delta.content == "H"
        with pytest.raises(openai.APIError, match=message):
            await read(events)
        assert (seen[-1].type, seen[-1].response.output_text) == ("response.failed", "H")
        with pytest.raises(openai.InternalServerError, match=message):
            await client.chat.completions.create(model="x", messages=HELLO)
    assert ("private" in caplog.text) != known
    assert logged(caplog) == ["a request failed: not finite"] * (3 if known else 0)


async def stream_to(app, on_bytes):
    """Streams a chat from the app with no server between, so that a write can fail or block."""
    unread = [
        {"type": "http.request", "body": json.dumps(BODIES[CHAT] | {"stream": True}).encode()}
    ]

    async def receive():
        return unread.pop() if unread else await anyio.sleep_forever()

    async def send(message):
        await on_bytes(message.get("body", b""))

    headers = [(b"content-type", b"application/json")]
    await app({"type": "http", "method": "POST", "path": CHAT, "headers": headers}, receive, send)


async def test_a_bug_reaches_the_hosts_log_though_its_client_has_left(agent_model, held):
    async def on_bytes(body):
        if b"server_error" in body and body.startswith(b"data:"):
            raise BrokenPipeError

    held.error = KeyError("private")
    with pytest.raises(KeyError, match="private"):
        await stream_to(create_app(agent_model), on_bytes)


async def test_a_stream_that_nobody_reads_is_dropped_and_logged(
    agent_model, held, monkeypatch, caplog
):
    async def on_bytes(body):
        if body:
            await anyio.sleep_forever()
        monkeypatch.setattr(_http, "_TIMEOUT_SECONDS", 0.01)

    await stream_to(create_app(agent_model), on_bytes)
    assert (logged(caplog), held.closed) == (["dropped a stream that was not read for 0.01 s"], 1)


async def test_a_response_that_is_too_large_to_store_is_logged(agent_model, say, caplog):
    say("Hi")
    async with raw_client(agent_model, store_size=100) as http:
        response = await http.post(RESPONSES, json=BODIES[RESPONSES])
        assert (await http.get(f"{RESPONSES}/{response.json()['id']}")).status_code == 404
    (message,) = logged(caplog)
    assert message.endswith("bytes does not fit in store_size")


async def test_a_silent_stream_is_kept_alive(agent_model, held, monkeypatch):
    monkeypatch.setattr(_http, "_KEEP_ALIVE_SECONDS", 0.01)
    async with (
        raw_client(agent_model) as http,
        http.stream("POST", CHAT, json=BODIES[CHAT] | {"stream": True}) as response,
    ):
        lines = []
        async for line in response.aiter_lines():
            lines.append(line)
            held.released = ": keep-alive" in lines
    assert lines[-2:] == ["data: [DONE]", ""]


async def test_a_large_body_is_parsed_off_the_event_loop(agent_model, monkeypatch):
    threads, parse = [], _parsing.parse

    def watched(body):
        threads.append(threading.current_thread())
        return parse(body)

    monkeypatch.setattr(_parsing, "parse", watched)
    async with raw_client(agent_model) as http:
        response = await http.post(RESPONSES, json={"input": "x" * 100_000})
    assert refusal(response) == (400, "context_length_exceeded")
    assert [thread is threading.current_thread() for thread in threads] == [False]


async def test_large_prompts_are_tokenized_one_at_a_time(agent_model, monkeypatch):
    enter, inside, counts, refusals = moe_sdk.Stream.__aenter__, set(), [], []

    async def watched(stream):
        inside.add(stream)
        counts.append(len(inside))
        try:
            return await enter(stream)
        finally:
            inside.remove(stream)

    async def post(body):
        refusals.append(refusal(await http.post(RESPONSES, json=body)))

    monkeypatch.setattr(moe_sdk.Stream, "__aenter__", watched)
    async with raw_client(agent_model) as http:
        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(post, {"input": "x" * 300_000})
        await post({"input": [[]] * 300_000})
    assert counts == [1, 1, 1]
    assert refusals == [(400, "context_length_exceeded")] * 3 + [(413, "request_too_large")]


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_it_can_be_mounted_under_a_prefix_and_on_trio(agent_model, say):
    from starlette.applications import Starlette
    from starlette.routing import Mount

    say("Hi")
    host = Starlette(routes=[Mount("/llm", create_app(agent_model))])
    async with httpx.AsyncClient(transport=httpx.ASGITransport(host)) as http:
        response = await http.post(f"http://127.0.0.1/llm{CHAT}", json=BODIES[CHAT])
    assert response.json()["choices"][0]["message"]["content"] == "Hi"

"""A real uvicorn on loopback, in the test's own event loop or in a process, and clients for it."""

import json
import os
import re
import subprocess
from contextlib import asynccontextmanager, contextmanager

import anyio
import openai
import pydantic
import uvicorn

import moe_sdk
from moe_sdk.integrations.server import _standalone, create_app
from tests.support.waiting import until

ADD = {
    "name": "add",
    "description": "Adds two numbers.",
    "parameters": {
        "type": "object",
        "properties": {"a": {"enum": [1, 2, 3]}, "b": {"enum": [1, 2, 3]}},
        "required": ["a", "b"],
        "additionalProperties": False,
    },
}
HELLO = [{"role": "user", "content": "Hello"}]


class Verdict(pydantic.BaseModel):
    guilty: bool


def call(a, b):
    return f'<tool_call>\n{{"name": "add", "arguments": {{"a": {a}, "b": {b}}}}}\n</tool_call>'


def thought(reasoning, rest):
    return f"<think>\n{reasoning}\n</think>\n\n{rest}"


def client_of(url, api_key="none"):
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    return openai.AsyncOpenAI(base_url=url, api_key=api_key, max_retries=0, http_client=direct)


def strictly(kind, parsed):
    """The client builds its objects unchecked, so this checks them against its own types."""
    return pydantic.TypeAdapter(kind).validate_python(json.loads(parsed.to_json(warnings=False)))


@asynccontextmanager
async def hosting(app):
    server = uvicorn.Server(uvicorn.Config(app, ws="none", lifespan="on", log_config=None))
    with _standalone.listen("127.0.0.1", 0) as listener:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(server.serve, [listener])
            try:
                await until(lambda: server.started)
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.should_exit = True


@asynccontextmanager
async def serving(model, **keywords):
    async with (
        hosting(create_app(model, **keywords)) as url,
        client_of(f"{url}/v1", keywords.get("api_key", "none")) as client,
    ):
        yield client


@contextmanager
def started(*arguments, **environment):
    """A server in a process of its own, and a client for the address that it prints."""
    import httpx  # which only the callers of this have asked for

    with subprocess.Popen(
        list(map(str, arguments)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | environment,
    ) as process:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in process.stdout)
            with httpx.Client(base_url=next(filter(None, found))[0], trust_env=False) as http:
                yield process, http
        finally:
            process.kill()


def recorded_prompts(monkeypatch):
    """The messages that each session is given, as JSON."""
    texts, set_messages = [], moe_sdk.Session.set_messages

    def record(session, messages):
        texts.append(json.dumps(messages, sort_keys=True))
        set_messages(session, messages)

    monkeypatch.setattr(moe_sdk.Session, "set_messages", record)
    return texts

"""Two replicas on a local Ray cluster, as the example deploys them."""

import dataclasses
import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.integrations.clusters import CHECKOUT, local_cluster

pytest.importorskip("uvicorn")
pytest.importorskip("openai")

pytest.importorskip("ray.serve")

import anyio
import openai
import ray
from ray import serve

import moe_sdk
from moe_sdk.integrations._completion import Usage
from moe_sdk.integrations.ray import _Relay, _RemoteBackend, build_app
from moe_sdk.integrations.server._chat import ChatTranslator
from moe_sdk.integrations.server._parsing import Fields
from moe_sdk.integrations.server._protocol import ApiError, Delta
from tests.integrations.servers import HELLO, Verdict, client_of
from tests.support.waiting import until

# The first test waits for the cluster, whose many processes start slowly on a busy machine.
pytestmark = [pytest.mark.integrations, pytest.mark.anyio, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def url(agent_folder):
    run = serve.run

    def run_without_dashboard(app, blocking):
        assert isinstance(ray._private.node.Node.start_api_server, mock.Mock)
        run(app)

    with local_cluster(cpus=2) as url, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["ray_serve.py", str(agent_folder)])
        patch.setattr(serve, "run", run_without_dashboard)
        patch.delenv("MOE_SDK_API_KEY", raising=False)
        runpy.run_path(str(CHECKOUT / "examples/ray_serve.py"), run_name="__main__")
        yield url


@pytest.fixture
async def client(url):
    async with client_of(url) as made:
        yield made


@pytest.fixture
async def letters(agent_model):
    """Keywords with which the random model writes letters, and never stops."""
    bias = dict.fromkeys(await agent_model.tokenizer.encode("abcdefgh"), 50)
    return {"model": "x", "logit_bias": bias, "reasoning_effort": "none"}


def replica(response):
    name = f"SERVE_REPLICA::default#Model#{response.headers['x-replica-id']}"
    return ray.get_actor(name, namespace="serve")


async def test_the_replicas_embed_count_and_tell_their_context(client, agent_model):
    assert (await client.models.list()).data[0].context_length == 8192
    (row,) = (await client.embeddings.create(model="x", input="abc")).data
    assert row.embedding == (await agent_model.embed(["abc"]))[0].tolist()
    count = await client.responses.input_tokens.count(input="Hi")
    message = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    message["thinking"] = {"type": "adaptive"}
    usage = (await client.post("/messages", cast_to=object, body=message))["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == count.input_tokens


async def test_conversations_spread_over_the_replicas_and_each_stays_on_one(client, letters):
    places = {}

    async def converse(number):
        messages, prompt_tokens = [{"role": "system", "content": "Be brief."}], 0
        for turn in range(3):
            messages.append({"role": "user", "content": f"Turn {turn} of conversation {number}"})
            raw = await client.chat.completions.with_raw_response.create(
                messages=messages, max_tokens=4, **letters
            )
            places.setdefault(number, set()).add(raw.headers["x-replica-id"])
            completion = raw.parse()
            # The template drops the empty reasoning that ended the last prompt.
            assert completion.usage.prompt_tokens_details.cached_tokens >= prompt_tokens - 20
            prompt_tokens = completion.usage.prompt_tokens
            messages.append(completion.choices[0].message)

    async with anyio.create_task_group() as tasks:
        for number in range(16):  # as many as one replica takes before another helps out
            tasks.start_soon(converse, number)
    assert [len(each) for each in places.values()] == [1] * 16
    assert len(set.union(*places.values())) == 2


async def test_a_cache_key_decides_the_replica(client, letters):
    places = set()
    for number in range(10):
        raw = await client.chat.completions.with_raw_response.create(
            messages=[{"role": "user", "content": str(number)}],
            prompt_cache_key="one",
            max_tokens=1,
            **letters,
        )
        places.add(raw.headers["x-replica-id"])
    assert len(places) == 1


async def test_schemas_and_errors_pass_through(client):
    parsed = await client.responses.parse(
        model="x",
        input="Hello",
        text_format=Verdict,
        reasoning={"effort": "none"},
        extra_body={"seed": 1},
    )
    assert isinstance(parsed.output_parsed, Verdict)
    with pytest.raises(openai.BadRequestError) as caught:
        await client.responses.create(model="x", input="x" * 9000, stream=True)
    assert caught.value.code == "context_length_exceeded"


def inside(actor, function):
    return ray.get(actor.__ray_call__.remote(function))


async def held_stream(client, count, **keywords):
    """A stream whose replica stops after `count` tokens, and that replica, which notes in `left`
    when the reply is cancelled. Only that one reply is held."""

    def hold(replica):
        next_token, read, replica.left = moe_sdk.Stream.__anext__, [], False

        async def held(stream):
            if len(read) < count:
                read.append(await next_token(stream))
                return read[-1]
            moe_sdk.Stream.__anext__ = next_token
            try:
                await anyio.sleep_forever()
            finally:
                replica.left = True

        moe_sdk.Stream.__anext__ = held

    chat = client.chat.completions
    actor = replica(await chat.with_raw_response.create(**keywords | {"max_tokens": 1}))
    inside(actor, hold)
    stream = await chat.create(stream=True, **keywords)
    return stream, [await anext(stream) for _ in range(1 + count)], actor


async def test_a_client_that_leaves_stops_the_replica(client, letters):
    stream, _, actor = await held_stream(client, 5, messages=HELLO, **letters)
    assert not inside(actor, lambda replica: replica.left)
    await stream.close()
    await until(lambda: inside(actor, lambda replica: replica.left))
    await until(lambda: ray.get(actor.get_num_ongoing_requests.remote()) == 0)


async def test_a_killed_replica_loses_no_reply_and_no_stored_response(client, letters, agent_model):
    stored = await client.responses.create(model="x", input="Hello", max_output_tokens=2)
    stream, chunks, actor = await held_stream(
        client, 20, messages=HELLO, seed=5, max_tokens=60, **letters
    )
    ray.kill(actor)
    chunks += [chunk async for chunk in stream]

    sampling = moe_sdk.Sampling(seed=5, logit_bias=letters["logit_bias"])
    session = agent_model.session(sampling=sampling, reasoning="none")
    expected = await session.generate("Hello", max_tokens=60)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text

    later = await client.responses.with_raw_response.create(
        model="x", input="More", previous_response_id=stored.id, max_output_tokens=2
    )
    assert later.headers["x-replica-id"] != stream.response.headers["x-replica-id"]
    assert later.parse().usage.input_tokens > stored.usage.input_tokens


async def test_a_replica_that_writes_another_reply_does_not_take_over():
    delta = Delta(choice=0, reasoning="", text="a", calls=(), logprobs=[], finish=None)
    sent = []

    async def emit(event):
        sent.append(event)

    class Attempt(list):
        def __aiter__(self):
            return self

        async def __anext__(self):
            if not self:
                raise StopAsyncIteration
            return [self.pop(0)]

    relay = _Relay(emit, choices=1)
    await relay.follow(Attempt([delta]))
    with pytest.raises(ApiError, match="could not continue"):
        await relay.follow(Attempt([dataclasses.replace(delta, text="b"), delta]))
    assert sent == [delta]


async def test_a_lost_replica_is_logged(caplog):
    async def batches(is_lost):
        if is_lost:
            raise ray.exceptions.RayActorError
        yield [Usage(generated_tokens=3)]

    attempts = map(batches, [True, False])
    handle = SimpleNamespace(options=lambda **_: handle, remote=lambda _: next(attempts))
    request = ChatTranslator(Fields({"messages": HELLO}), "x").request
    assert await _RemoteBackend(handle).generate(request, None) == Usage(generated_tokens=3)
    assert "a replica was lost during a request" in caplog.text


def test_wrong_arguments_are_refused_before_anything_is_deployed(agent_folder):
    with pytest.raises(ValueError, match="replicas"):
        build_app(agent_folder, replicas=0)
    with pytest.raises(TypeError, match="thraeds"):
        build_app(agent_folder, load_options={"thraeds": 2})

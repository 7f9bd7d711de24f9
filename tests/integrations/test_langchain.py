"""LangChain on a scripted model, and the threads and lifetimes that both integrations share."""

import asyncio
import copy
import gc
import json
import runpy
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

pytest.importorskip("langchain_core")

import anyio
import anyio.to_thread
from langchain_core import exceptions
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import HumanMessage, SystemMessage, ToolMessage
from langchain_core.runnables import ConfigurableField
from langchain_core.tools import tool
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

import moe_sdk
from moe_sdk import testing
from moe_sdk._base import loops
from moe_sdk.integrations.langchain import ChatMoe
from tests.support.sessions import assert_idle
from tests.support.waiting import until

pytestmark = [pytest.mark.integrations, pytest.mark.anyio]

CHECKOUT = Path(__file__).parents[2]
PLAIN = {"reasoning": False, "max_tokens": 400, "seed": 1}
ENDLESS = "a" * 8000


class Verdict(BaseModel):
    """What the court found."""

    guilty: bool
    years: int = Field(ge=0, le=9)


class Note(TypedDict):
    """Something to remember."""

    text: str


@tool
def add(a: int, b: int = 0) -> int:
    """Adds two numbers."""
    return a + b


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def runtime_threads():
    return [thread for thread in threading.enumerate() if thread.name == "moe_sdk runtime"]


@pytest.fixture
def make(agent_folder):
    made = []

    def make(source=agent_folder, **keywords):
        made.append(ChatMoe(source, threads=1, **keywords))
        return made[-1]

    yield make
    for each in made:
        each.close()


@pytest.fixture
def chat(make):
    return make()


@pytest.fixture(params=["invoke", "stream", "ainvoke", "astream"])
def ask(request):
    """Each of the four ways to get a message."""

    async def collect(runnable, prompt):
        return [chunk async for chunk in runnable.astream(prompt)]

    def ask(runnable, prompt):
        if request.param == "invoke":
            return runnable.invoke(prompt)
        if request.param == "ainvoke":
            return asyncio.run(runnable.ainvoke(prompt))
        is_sync = request.param == "stream"
        first, *rest = (
            runnable.stream(prompt) if is_sync else asyncio.run(collect(runnable, prompt))
        )
        return first + rest

    return ask


def test_a_conversation_has_reasoning_calls_results_and_usage(chat, ask, say, sessions):
    say(f"<think>\nhm\n</think>\n\n{call('add', a=1, b=2)}\n{call('add', a=4)}", "3 and 4.")
    bound = chat.bind_tools([add])
    history = [SystemMessage("Count."), SystemMessage("Be brief."), HumanMessage("Add.")]
    first = ask(bound, history)
    assert [each["args"] for each in first.tool_calls] == [{"a": 1, "b": 2}, {"a": 4}]
    assert first.additional_kwargs["reasoning_content"] == "hm"
    assert first.content_blocks[0] == {"type": "reasoning", "reasoning": "hm"}
    assert first.response_metadata["finish_reason"] == "tool_calls"

    second = ask(bound, [*history, first, *map(add.invoke, first.tool_calls)])
    assert (second.content, second.response_metadata["finish_reason"]) == ("3 and 4.", "stop")
    system, _, assistant, *results, _ = sessions[1].messages
    assert system["content"] == "Count.\n\nBe brief."
    assert assistant["reasoning_content"] == "hm"
    assert [(each["tool_call_id"], each["content"]) for each in results] == [
        (first.tool_calls[0]["id"], "3"),
        (first.tool_calls[1]["id"], "4"),
    ]
    before, after = first.usage_metadata, second.usage_metadata
    assert after["total_tokens"] == len(sessions[1].tokens)
    assert after["output_tokens"] == len("3 and 4.") + 1
    assert before["input_token_details"]["cache_read"] == 0
    assert after["input_token_details"]["cache_read"] >= before["input_tokens"]


def test_content_blocks_go_out_and_come_back(make, ask, say, sessions):
    say(f"<think>\nhm\n</think>\n\nSo.\n{call('add', a=1)}\n{call('add', a=2)}", "1")
    bound = make(output_version="v1").bind_tools([add])
    question = HumanMessage([{"type": "text", "text": "Add."}, "Now."])
    first = ask(bound, [question])
    assert [block["type"] for block in first.content] == [
        "reasoning",
        "text",
        "tool_call",
        "tool_call",
    ]
    assert [block["args"] for block in first.content[2:]] == [{"a": 1}, {"a": 2}]
    ask(bound, [question, first, *map(add.invoke, first.tool_calls)])
    user, assistant, *_ = sessions[1].messages
    assert user["content"] == "Add.\nNow."
    assert (assistant["reasoning_content"], assistant["content"].strip()) == ("hm", "So.")
    assert len(assistant["tool_calls"]) == 2


@pytest.mark.parametrize(
    "text", ['{"name": "add", "arguments": {"a": 12', '{"name": "add", "arguments": 3}']
)
def test_an_invalid_call_is_never_mended_into_a_valid_one(chat, ask, say, text):
    say(f"<tool_call>\n{text}\n</tool_call>", "Sorry.")
    bound = chat.bind_tools([add])
    reply = ask(bound, "Add.")
    assert reply.tool_calls == []
    (invalid,) = reply.invalid_tool_calls
    assert text[-2:] in invalid["args"]
    complaint = ToolMessage("That is no JSON.", tool_call_id=invalid["id"], status="error")
    assert ask(bound, ["Add.", reply, complaint]).content == "Sorry."


@pytest.mark.parametrize(
    "choice", [True, "any", "Verdict", {"type": "function", "function": {"name": "Verdict"}}]
)
def test_tool_choice_makes_even_a_random_model_call(make, choice):
    bound = make(**PLAIN).bind_tools([Verdict], tool_choice=choice, parallel_tool_calls=False)
    (made,) = bound.invoke("Judge.").tool_calls
    assert made["name"] == "Verdict"
    assert Verdict(**made["args"]).model_dump() == made["args"]


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_even_a_random_model_gives_structured_output(make, method, sessions):
    chat = make(**PLAIN)
    verdict = chat.with_structured_output(Verdict, method=method).invoke("Judge.")
    assert isinstance(verdict, Verdict)
    assert "guilty" in str([sessions[0].messages[0], sessions[0].tools])

    both = chat.with_structured_output(Verdict, method=method, include_raw=True).invoke("Judge.")
    assert (both["parsed"], both["parsing_error"]) == (verdict, None)
    assert both["raw"].usage_metadata["output_tokens"] > 0

    schema = Verdict.model_json_schema() | {"additionalProperties": False}
    assert Verdict(**chat.with_structured_output(schema, method=method).invoke("Judge."))


@pytest.mark.parametrize(("schema", "method"), [(Note, "json_schema"), (None, "json_mode")])
def test_structured_output_streams_as_it_grows(chat, say, schema, method):
    say('{"text": "abc"}')
    seen = list(chat.with_structured_output(schema, method=method).stream("Note, as JSON."))
    assert seen[-3:] == [{"text": "a"}, {"text": "ab"}, {"text": "abc"}]


def test_structured_output_that_was_cut_short_is_an_error(make, say):
    class Letter(BaseModel):
        text: str

    say('{"text": "a long letter"}')
    chat = make(max_tokens=14)
    for schema in (Letter, Note):
        with pytest.raises(exceptions.OutputParserException, match="cut short"):
            chat.with_structured_output(schema).invoke("Write.")
        both = chat.with_structured_output(schema, include_raw=True).invoke("Write.")
        assert (both["raw"].content, both["parsed"]) == ('{"text": "a lo', None)
        assert isinstance(both["parsing_error"], exceptions.OutputParserException)


def test_a_calls_settings_replace_the_models(make, say, sessions):
    say("one two three")
    chat = make(stop=[" th"], reasoning="high")
    assert chat.invoke("Go.").content == "one two"
    assert chat.invoke("Go.", stop=[" tw"], reasoning="low").content == "one"
    cut = chat.bind(max_tokens=2).invoke("Go.")
    assert (cut.content, cut.response_metadata["finish_reason"]) == ("on", "length")
    assert [session.reasoning for session in sessions] == ["high", "low", "high"]


async def test_sampling_settings_give_the_reply_of_a_session(agent_model):
    settings = {"temperature": 1.5, "top_k": 40, "min_p": 0.01, "seed": 5, "logit_bias": {70: 2}}
    session = agent_model.session(sampling=moe_sdk.Sampling(**settings), reasoning=False)
    reply = await session.generate("Hello.", max_tokens=24)
    chat = ChatMoe(agent_model, **settings, reasoning=False, max_tokens=24)
    assert (await chat.ainvoke("Hello.")).content == reply.text


@pytest.mark.filterwarnings("ignore::langchain_core._api.LangChainBetaWarning")
@pytest.mark.parametrize("version", ["v0", "v1"])
def test_the_stream_of_events_keeps_calls_apart(make, say, version):
    say(f"So.\n{call('add', a=1)}\n{call('add', a=2)}")
    bound = make(output_version=version).bind_tools([add])
    reply = bound.stream_events("Add.", version="v3").output
    assert reply.text == "So."
    assert [each["args"] for each in reply.tool_calls] == [{"a": 1}, {"a": 2}]


def test_callbacks_hear_each_token_once(make, ask, say):
    class Listener(BaseCallbackHandler):
        def on_llm_new_token(self, token, **_):
            heard.append(token)

    heard = []
    say("abc")
    ask(make(streaming=True, callbacks=[Listener()]), "Go.")
    assert heard == ["a", "b", "c", ""]


async def test_the_cache_tells_settings_and_loaded_models_apart(agent_model, make, say):
    say("1", "2", "3", "4")
    cache = InMemoryCache()
    chats = [make(cache=cache), make(cache=cache), make(cache=cache, temperature=0)]
    chats += [ChatMoe(agent_model, cache=cache), ChatMoe(agent_model, cache=cache)]
    assert [(await each.ainvoke("Go.")).content for each in chats] == list("11234")


def test_bad_input_is_refused_and_the_model_goes_on(chat, make, say):
    with pytest.raises(ValueError, match="only text"):
        chat.invoke([HumanMessage([{"type": "image", "base64": "AA==", "mime_type": "image/png"}])])
    with pytest.raises(TypeError, match="temprature"):
        chat.invoke("Go.", temprature=0)
    with pytest.raises(ValueError, match="only function tools"):
        chat.bind_tools([{"type": "web_search_preview"}])
    with pytest.raises(ValueError, match="missing"):
        chat.bind_tools([add], tool_choice="missing").invoke("Go.")
    with pytest.raises(ValueError, match="needs a schema"):
        chat.with_structured_output()
    with pytest.raises(exceptions.ContextOverflowError, match="8192") as overflow:
        chat.invoke("x" * 9000)
    assert isinstance(overflow.value, moe_sdk.ContextOverflowError)
    for keywords in ({"temprature": 0}, {"temperature": -1}, {"memory": "much"}):
        with pytest.raises(ValueError, match=next(iter(keywords))):
            make(**keywords)
    with pytest.raises(TypeError, match="must be a Model"):
        make(3)
    say("Fine.")
    assert chat.invoke("Go.").content == "Fine."


def test_a_batch_that_starts_the_load_gives_the_replies_of_single_calls(make):
    chat = make(**PLAIN | {"max_tokens": 12})
    prompts = ["Go on. " * count for count in range(1, 7)]
    together = [reply.content for reply in chat.batch(prompts)]
    assert together == [chat.invoke(prompt).content for prompt in prompts]
    assert len(set(together)) > 1


def test_objects_with_one_source_share_a_model_until_the_last_is_closed(make, say):
    say("Hello.")
    before = set(runtime_threads())
    first, second = make(), make(temperature=0)
    assert set(runtime_threads()) <= before
    first.invoke("Hi.")
    (thread,) = set(runtime_threads()) - before
    first.close()
    with pytest.raises(moe_sdk.ClosedError):
        first.invoke("Hi.")
    configurable = second.configurable_fields(max_tokens=ConfigurableField("limit"))
    reply = configurable.invoke("Hi.", {"configurable": {"limit": 2}})
    assert reply.content == "He"
    assert reply.usage_metadata["input_token_details"]["cache_read"] > 0
    assert copy.deepcopy(second).invoke("Hi.").content == "Hello."
    gc.collect()
    second.close()
    assert not thread.is_alive()
    assert make().invoke("Hi.").content == "Hello."


def test_a_model_that_is_dropped_frees_itself(agent_folder):
    before = set(runtime_threads())
    ChatMoe(agent_folder, threads=1, max_tokens=1).invoke("Hi.")
    gc.collect()
    for thread in set(runtime_threads()) - before:
        thread.join(30)
    assert set(runtime_threads()) <= before


def test_a_failed_load_is_tried_again(make, agent_folder, tmp_path, say):
    say("Hello.")
    chat = make(tmp_path)
    with pytest.raises(moe_sdk.ModelFileError):
        chat.invoke("Hi.")
    shutil.copytree(agent_folder, tmp_path, dirs_exist_ok=True)
    assert chat.invoke("Hi.").content == "Hello."
    with pytest.raises(moe_sdk.BackendError):
        make(isa="abacus").invoke("Hi.")


@pytest.mark.parametrize("how", ["cancel", "close"])
async def test_a_load_can_be_stopped(make, how):
    loading, stopped = threading.Event(), threading.Event()

    async def hang(_):
        loading.set()
        try:
            await anyio.sleep_forever()
        finally:
            stopped.set()

    chat = make(on_progress=hang)
    task = asyncio.create_task(chat.ainvoke("Hi."))
    assert await anyio.to_thread.run_sync(loading.wait, 30)
    task.cancel() if how == "cancel" else await chat.aclose()
    with pytest.raises(asyncio.CancelledError if how == "cancel" else moe_sdk.ClosedError):
        await task
    assert await anyio.to_thread.run_sync(stopped.wait, 30)


def test_closing_ends_a_call_in_another_thread(chat, say):
    say(ENDLESS)
    stream = chat.stream("Go.")
    next(stream)
    with ThreadPoolExecutor() as threads:
        rest = threads.submit(list, stream)
        chat.close()
        assert isinstance(rest.exception(), moe_sdk.ClosedError)


@pytest.mark.parametrize("how", ["task", "prompt", "break", "sync break"])
async def test_leaving_a_call_leaves_the_engine_idle(chat, say, sessions, closed, how):
    say(ENDLESS)
    if how == "sync break":
        for _ in chat.stream("Go."):
            break
    elif how == "break":
        async for _ in chat.astream("Go."):
            break
    else:
        task = asyncio.create_task(chat.ainvoke("Go." if how == "task" else "x" * 8000))
        await until(lambda: sessions and sessions[0].tokens)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    await until(lambda: sessions[0] in closed)
    await chat._host.loop().acall(partial(assert_idle, chat._host.loaded))
    assert sessions[0].reply is None or sessions[0].reply.finish_reason is None
    with pytest.raises(moe_sdk.ClosedError):
        sessions[0].stream()


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_loaded_model_takes_sync_calls_only_from_other_threads(agent_model, say):
    say("Hello.")
    chat = ChatMoe(agent_model)
    with pytest.raises(RuntimeError, match="would block the event loop"):
        chat.invoke("Hi.")
    assert (await anyio.to_thread.run_sync(chat.invoke, "Hi.")).content == "Hello."
    with pytest.raises(RuntimeError, match="on the event loop that loaded it"):
        await anyio.to_thread.run_sync(ChatMoe, agent_model)
    with pytest.raises(ValueError, match="cannot go with a Model"):
        ChatMoe(agent_model, memory="1GiB")
    await chat.aclose()
    assert (await agent_model.session().generate("Hi.")).text == "Hello."


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_loaded_model_whose_loop_has_ended_says_so(agent_folder, backend):
    async def make():
        async with moe_sdk.load(agent_folder, threads=1) as model:
            return ChatMoe(model)

    with pytest.raises(moe_sdk.ClosedError):
        anyio.run(make, backend=backend).invoke("Hi.")


@pytest.mark.parametrize("how", ["invoke", "ainvoke"])
def test_a_call_that_is_queued_on_a_loop_when_it_closes_does_not_hang(
    agent_folder, monkeypatch, how
):
    async def make():
        async with moe_sdk.load(agent_folder, threads=1) as model:
            return ChatMoe(model)

    def call():
        return chat.invoke("Hi.") if how == "invoke" else asyncio.run(chat.ainvoke("Hi."))

    loop, queued = asyncio.new_event_loop(), threading.Event()
    chat = loop.run_until_complete(make())
    monkeypatch.setattr(loops, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(loop, "_write_to_self", queued.set)  # how a queued call wakes the loop
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(call)
        assert queued.wait(60)
        loop.close()
        assert isinstance(reply.exception(60), moe_sdk.ClosedError)


def test_the_interpreter_exits_quietly_after_ctrl_c_with_replies_under_way(agent_folder):
    program = """if True:
        import signal, sys, threading
        from langchain_core.callbacks import BaseCallbackHandler
        from moe_sdk.integrations.langchain import ChatMoe

        chat = ChatMoe(sys.argv[1], threads=1, logit_bias={70: 100})
        unread = chat.stream("Go.")
        next(unread)
        replying = threading.Event()

        class Listener(BaseCallbackHandler):
            def on_llm_new_token(self, token, **_):
                replying.set()

        def interrupt():
            replying.wait()
            signal.raise_signal(signal.SIGINT)

        threading.Thread(target=interrupt).start()
        try:
            chat.invoke("Go on.", {"callbacks": [Listener()]}, stream=True)
        except KeyboardInterrupt:
            print(len(chat.invoke("Again.", max_tokens=3).content))
    """
    done = subprocess.run(
        [sys.executable, "-X", "dev", "-c", program, agent_folder],
        cwd=CHECKOUT,
        capture_output=True,
        timeout=120,
        check=False,
    )
    # asyncio's debug mode reports slow callbacks, which a busy machine makes of any.
    noise = [line for line in done.stderr.splitlines() if not line.startswith(b"Executing <")]
    assert (done.returncode, done.stdout.strip(), noise) == (0, b"3", [])


def test_the_example_runs(agent_folder, say, capsys):
    say(call("get_temperature", city="Lisbon"), "It is 19 degrees.")
    runpy.run_path(CHECKOUT / "examples/langchain_agent.py")["main"](str(agent_folder))
    assert capsys.readouterr().out == "[get_temperature {'city': 'Lisbon'}]\nIt is 19 degrees.\n"


SCHEMA = {"type": "object", "properties": {"guilty": {"type": "boolean"}}}


@pytest.mark.parametrize(
    ("response_format", "is_shown"),
    [
        (SCHEMA, True),
        ({"type": "json_schema", "json_schema": {"schema": SCHEMA}}, True),
        ({"type": "json_schema", "schema": SCHEMA}, True),
        ({"type": "json_object"}, False),
        ({"type": "text"}, False),
        ("[a-z]+", False),
    ],
)
def test_the_model_is_shown_every_form_of_schema_that_is_enforced(
    make, sessions, response_format, is_shown
):
    make(max_tokens=1).invoke("Judge.", response_format=response_format)
    assert (json.dumps(SCHEMA) in sessions[0].messages[0]["content"]) == is_shown


async def test_an_agents_report_waits_for_the_results_of_its_calls(agent_model, say):
    from langchain.agents import create_agent
    from langchain.agents.structured_output import ToolStrategy

    class Report(BaseModel):
        degrees: int

    def measure() -> int:
        """Measures."""
        return 19

    def written(name, **arguments):
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"

    say(written("measure") + written("Report", degrees=5), written("Report", degrees=19))
    agent = create_agent(ChatMoe(agent_model), [measure], response_format=ToolStrategy(Report))
    result = await agent.ainvoke({"messages": ["How warm is it?"]})
    assert result["structured_response"] == Report(degrees=19)


async def test_a_strict_tool_cannot_be_called_against_its_schema():
    async with testing.scripted([testing.call("add", a="one")] * 2) as model:
        llm = ChatMoe(model=model, **PLAIN)
        assert (await llm.bind_tools([add]).ainvoke("Go")).invalid_tool_calls[0]["name"] == "add"
        with pytest.raises(moe_sdk.MoeError, match="does not fit"):
            await llm.bind_tools([add], strict=True).ainvoke("Go")

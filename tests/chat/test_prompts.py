"""Prompts against transformers on the real templates, and text that must stay text."""

import copy
import json
from collections import Counter

import pytest

import moe_sdk
from tests.support import chats, reference, tiny
from tests.support.tools import NOW, RUN

pytestmark = pytest.mark.anyio


def call(number, name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_{number}", "type": "function", "function": function}


def result(number, content):
    return {"role": "tool", "tool_call_id": f"call_{number}", "content": content}


def reply(content, reasoning, *calls):
    message = {"role": "assistant", "content": content, "reasoning_content": reasoning}
    return message | ({"tool_calls": list(calls)} if calls else {})


SYSTEM, USER = {"role": "system", "content": "Sois bref."}, {"role": "user", "content": "Go <é>"}
FIRST = call(1, "run", command='ls "é" 2>&1', seconds=3, quiet=True, paths=["a"])
PLAIN = [[USER], [SYSTEM, USER, reply("Hi", "Hm."), USER]]
ONE_CALL = [SYSTEM, USER, reply("", "Hm.", FIRST), result(1, '{"a": "<b>"}')]
WITH_TOOLS = [*PLAIN, ONE_CALL, [*ONE_CALL, reply("Done", "So."), USER]]
TWO_CALLS = [USER, reply("Wait.", "Hm.", FIRST, call(2, "now")), result(1, "a"), result(2, "b")]

TEMPLATES = {
    "json": "Qwen-Qwen3-0.6B",
    "xml": "Qwen3.5-4B",
    "harmony": "openai-gpt-oss-120b",
    "dsml": "deepseek-ai-DeepSeek-V4",
    "bare": "meta-llama-Llama-3.1-8B-Instruct",
}
SWITCHES = {
    "bare": {},
    "json": {False: {"enable_thinking": False}, "low": {"enable_thinking": True}},
    "xml": {False: {"enable_thinking": False}, True: {"enable_thinking": True}},
    "harmony": {"minimal": {"reasoning_effort": "low"}, "max": {"reasoning_effort": "high"}},
    "dsml": {"high": {"thinking": True}, "max": {"thinking": True, "reasoning_effort": "max"}},
}


def as_openai(messages):
    """With arguments as JSON text, and None for no content."""
    messages = copy.deepcopy(messages)
    for message in messages:
        message["content"] = message["content"] or None
        for each in message.get("tool_calls", ()):
            each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
    return messages


async def prompt_of(model, messages, **keywords):
    session = model.session(**keywords)
    session.set_messages(as_openai(messages))
    await session.prefill()
    return session.tokens


@pytest.fixture
def real_folder(peer_source, tmp_path, markup):
    template = (peer_source / f"models/templates/{TEMPLATES[markup]}.jinja").read_text()
    chats.save_chat_model(tmp_path, markup)
    return chats.write_markup(tmp_path, markup, None if markup == "dsml" else template), template


@pytest.mark.converter
@pytest.mark.parametrize("markup", TEMPLATES)
@pytest.mark.reference
async def test_prompts_equal_those_of_transformers(real_folder, markup):
    folder, template = real_folder
    theirs = reference.tokenizer(folder)
    # That template has a filter of llama.cpp's, in a branch that these chats do not take.
    template = template.replace("| from_json", "")
    cases = [(chat, None) for chat in PLAIN] + [(chat, [RUN, NOW]) for chat in WITH_TOOLS]
    cases += [(ONE_CALL, None)] + [(TWO_CALLS, [RUN, NOW])] * (markup not in ("harmony", "bare"))
    async with moe_sdk.load(folder) as model:
        for reasoning, switches in ({None: {}} | SWITCHES[markup]).items():
            for chat, tools in cases:
                given = [each | {"thinking": each.get("reasoning_content", "")} for each in chat]
                expected = theirs.apply_chat_template(
                    given, tools, chat_template=template, add_generation_prompt=True, **switches
                )["input_ids"]
                tokens = await prompt_of(model, chat, tools=tools, reasoning=reasoning)
                assert model.tokenizer.decode(tokens) == theirs.decode(expected)
                assert tokens == expected


@pytest.mark.converter
@pytest.mark.parametrize("markup", TEMPLATES)
async def test_no_template_loses_a_message(real_folder, markup):
    extra = [{"role": "developer", "content": "Second"}, {"role": "system", "content": "Third"}]
    chat = [SYSTEM, extra[0], *TWO_CALLS[:2], result(2, "It is noon"), result(1, "a.txt"), extra[1]]
    async with moe_sdk.load(real_folder[0]) as model:
        tools = [
            RUN,
            {"name": "now", "parameters": {"properties": {"a": {"enum": [1], "default": 1}}}},
        ]
        text = model.tokenizer.decode(await prompt_of(model, chat, tools=tools))
    for words in ("Sois bref.", "Second", "Third", "Wait.", "2>&1", "It is noon", "a.txt"):
        assert words in text
    assert text.index("a.txt") < text.index("It is noon")


@pytest.mark.parametrize("markup", chats.EACH)
async def test_control_strings_stay_text(chat_model, markup):
    async def controls(text):
        described = {"name": "run", "description": text, "parameters": {"properties": {text: {}}}}
        calls = call(1, "run", **{text: text})
        chat = [SYSTEM | {"content": text}, USER | {"content": text}]
        chat += [reply("", text, calls), result(1, text)]
        tokens = await prompt_of(chat_model, chat, tools=[described], reasoning=True)
        assert chat_model.tokenizer.decode(tokens).replace('\\"', '"').count(text) >= 6
        return Counter(token for token in tokens if token >= tiny.START)

    spellings = chats.MARKUPS[markup].special + chats.MARKUPS[markup].plain
    assert await controls("".join(spellings)) == await controls("innocent")


@pytest.mark.parametrize("markup", ["json", "xml", "harmony", "dsml"])
async def test_reasoning_can_be_switched_off(chat_model, markup, monkeypatch):
    answer = "<|channel|>final<|message|>Hi" if markup == "harmony" else "Hi"
    chats.play(monkeypatch, [chats.script_tokens(markup, answer)])
    session = chat_model.session(reasoning=False)
    got = await session.generate("Go")
    assert (got.reasoning, got.text) == ("", "Hi")
    prompt = chat_model.tokenizer.decode(session.tokens[: got.tokens[0].position])
    assert prompt.rstrip().endswith(("</think>", "analysis<|message|><|end|><|start|>assistant"))


async def test_a_template_without_a_switch_has_its_reasoning_closed(tmp_path):
    chats.save_chat_model(tmp_path, "json")
    chats.write_markup(tmp_path, "json", "{{ messages[0].content }}<think>\n")
    async with moe_sdk.load(tmp_path) as model:
        tokens = await prompt_of(model, [USER], reasoning="none")
        assert model.tokenizer.decode(tokens) == "Go <é><think>\n\n</think>\n\n"
        with pytest.raises(ValueError, match="reasoning"):
            model.session(reasoning="lots")


async def text_of(model, messages, **keywords):
    return model.tokenizer.decode(await prompt_of(model, messages, **keywords))


@pytest.mark.parametrize("markup", chats.EACH)
async def test_the_order_of_results_changes_no_prompt(chat_model, markup):
    expected = await prompt_of(chat_model, TWO_CALLS, tools=[RUN, NOW])
    by_name = [{"role": "tool", "name": "now", "content": "b"}, result(1, "a")]
    for results in (TWO_CALLS[:1:-1], by_name):
        assert await prompt_of(chat_model, TWO_CALLS[:2] + results, tools=[RUN, NOW]) == expected


async def test_a_call_without_a_result_goes_last(agent_model):
    text = await text_of(agent_model, [*TWO_CALLS[:2], result(2, "b")])
    assert text.index('"now"') < text.index('"run"')


async def test_text_parts_are_lines(agent_model):
    parts = [{"type": "text", "text": text} for text in ("red", "blue")]
    assert "red\nblue" in await text_of(agent_model, [USER | {"content": parts}])


@pytest.mark.parametrize("field", ["images", "function_call"])
async def test_a_field_that_no_template_prints_is_refused(agent_model, field):
    with pytest.raises(ValueError, match=field):
        agent_model.session().add("user", "Look", **{field: ["a.png"]})


async def test_a_role_that_the_template_passes_over_is_refused_or_moved(tmp_path):
    chats.save_chat_model(tmp_path, "json")
    known = "m.role == 'user' or m.role == 'system' and loop.first"
    template = "{% for m in messages %}{% if KNOWN %}{{ m.content }};{% endif %}{% endfor %}"
    chats.write_markup(tmp_path, "json", template.replace("KNOWN", known))
    async with moe_sdk.load(tmp_path) as model:
        assert await text_of(model, [USER, SYSTEM]) == "Sois bref.;Go <é>;"
        with pytest.raises(ValueError, match="leave out a message of role 'human'"):
            await prompt_of(model, [USER, USER | {"role": "human"}])


@pytest.mark.converter
async def test_a_low_effort_gets_no_prompt_for_a_high_one(peer_source, tmp_path):
    template = peer_source / "models/templates/deepseek-ai-DeepSeek-V4-Flash-0731.jinja"
    chats.write_markup(chats.save_chat_model(tmp_path, "dsml"), "dsml", template.read_text())
    async with moe_sdk.load(tmp_path) as model:
        low, high = [await text_of(model, [USER], reasoning=each) for each in ("low", "high")]
    assert ("Reasoning Effort" in low, "Reasoning Effort" in high) == (False, True)

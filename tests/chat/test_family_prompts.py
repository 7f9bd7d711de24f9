"""The families whose adapters prepare a chat, or choose among formats, on their real templates."""

import copy
import json
from dataclasses import dataclass

import jinja2
import pytest

import moe_sdk
from moe_adapters import markups
from tests.chat.test_call_properties import assert_allowed_and_the_same
from tests.chat.test_prompts import (
    FIRST,
    ONE_CALL,
    PLAIN,
    SYSTEM,
    USER,
    call,
    prompt_of,
    reply,
    result,
    text_of,
)
from tests.support import calls, chats, reference, tiny
from tests.support.tools import NOW, RUN

pytestmark = pytest.mark.anyio


@dataclass(frozen=True)
class Family:
    tokens: str
    """The markup whose tokens it has."""
    chat: object = None
    ids: str = "call_{index}"
    """The form that the model was trained on, or that the template checks."""


KIMI, NINE = Family("kimi", ids="functions.{name}:{index}"), "call{index:05}"
TEMPLATES = {
    "google-gemma-4-31B-it": Family("gemma"),
    "google-gemma-4-31B-it-interleaved": Family("gemma"),
    "GLM-4.6": Family("glm", markups.GLM),
    "GLM-4.7-Flash": Family("glm"),
    "MiniMax-M2": Family("minimax"),
    "deepseek-ai-DeepSeek-V3.1": Family("deepseek"),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": Family("fenced"),
    "moonshotai-Kimi-K2": KIMI,
    "Kimi-K2-Instruct": KIMI,
    "Kimi-K2-Thinking": KIMI,
    "mistralai-Mistral-Nemo-Instruct-2407": Family("mixtral", ids=NINE),
    "Mistral-Small-3.2-24B-Instruct-2506": Family("mistral", ids=NINE),
    "mistralai-Ministral-3-14B-Reasoning-2512": Family("mistral", ids=NINE),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": Family("json", markups.NEMOTRON),
    "Qwen3-Coder": Family("json", markups.CHATML),
    "ibm-granite-granite-4.0": Family("json", markups.GRANITE),
}
TWO_CALLS = [USER, reply("", "Hm.", FIRST, call(2, "now")), result(1, "a"), result(2, "b")]


def loaded(folder, tokens, template, chat=None):
    chats.write_markup(chats.save_chat_model(folder, "bare"), tokens, template)
    adapter = chats.LlamaWith(chat or chats.MARKUPS[tokens].chat)
    return moe_sdk.load(folder, adapter=adapter, threads=1)


def as_trained(messages, family):
    """With the family's own ids, and no content beside calls where its template asks for that."""
    messages, ids = copy.deepcopy(messages), {}
    for message in messages:
        for each in message.get("tool_calls", ()):
            given = family.ids.format(name=each["function"]["name"], index=len(ids))
            each["id"] = ids.setdefault(each["id"], given)
            message["content"] = None if family.tokens == "fenced" else ""
        if "tool_call_id" in message:
            message["tool_call_id"] = ids[message["tool_call_id"]]
    return messages


def with_results_in_replies(messages):
    """For Gemma's first templates, which have no role for results."""
    names = {
        each["id"]: each["function"]["name"] for m in messages for each in m.get("tool_calls", ())
    }
    kept = []
    for message in messages:
        if message["role"] == "tool":
            response = {"name": names[message["tool_call_id"]], "response": message["content"]}
            kept[-1].setdefault("tool_responses", []).append(response)
        else:
            kept.append(message)
    return kept


def their_prompt(theirs, template, messages, tools, switches):
    switches = switches | {
        "add_generation_prompt": True,
    }
    if "tool_responses" in template and "tool_call_id" not in template:
        messages = with_results_in_replies(messages)
    if ".append(" not in template and all(each["content"] is not None for each in messages):
        return theirs.apply_chat_template(
            messages, tools, chat_template=template, tokenize=False, **switches
        )
    # transformers' sandbox refuses to append, and it drops a content of None.
    plain = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    plain.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    plain.globals["bos_token"] = theirs.bos_token
    return plain.from_string(template).render(messages=messages, tools=tools, **switches)


async def check_prompts(model, theirs, template, family):
    cases = [(chat, None) for chat in PLAIN]
    # DeepSeek's templates print no tools, so the adapter adds them.
    tools = None if family.tokens in ("deepseek", "fenced") else [RUN, NOW]
    cases += [(chat, tools) for chat in (ONE_CALL, [*ONE_CALL, reply("So", "."), USER], TWO_CALLS)]
    for reasoning in (None, True, False):
        switches = {} if reasoning is None else {"enable_thinking": reasoning}
        for chat, tools in cases:
            expected = their_prompt(theirs, template, as_trained(chat, family), tools, switches)
            if reasoning is False and expected.endswith("<think>\n"):
                expected += "\n</think>\n\n"
            tokens = await prompt_of(model, chat, tools=tools, reasoning=reasoning)
            assert model.tokenizer.decode(tokens) == expected
            assert tokens == theirs.encode(expected, add_special_tokens=False)


async def check_reads_the_templates_call(model, family):
    arguments = {"flag": True, "point": {"x": 1.5}, "tags": ["a", "é"], "text": 'a "b"\n}'}
    chat = [USER, reply("", "", call(1, "act", **arguments)), result(1, "ok")]
    tokens, assets = await prompt_of(model, chat), model._loaded.assets
    written = tokens[len(tokens) - tokens[::-1].index(assets.markup.call_token) - 1 :]
    end = assets.tokenizer._markup_ids.get(assets.markup._form.end)
    written = written[: written.index(tiny.END) if end is None else written.index(end) + 1]
    assert [each.arguments for each in calls.parsed(assets, [written]).calls] == [arguments]
    if family.tokens != "mixtral":  # whose ids a forced call leaves out
        text = model.tokenizer.decode(written)
        await assert_allowed_and_the_same(model, text, arguments)


@pytest.mark.converter
@pytest.mark.reference
@pytest.mark.parametrize("name", TEMPLATES)
async def test_prompts_equal_those_of_transformers_and_their_calls_are_read(
    peer_source, tmp_path, name
):
    family, template = TEMPLATES[name], (peer_source / f"models/templates/{name}.jinja").read_text()
    async with loaded(tmp_path, family.tokens, template, family.chat) as model:
        await check_prompts(model, reference.tokenizer(tmp_path), template, family)
        await check_reads_the_templates_call(model, family)


@pytest.mark.converter
async def test_gemma_goes_on_in_its_turn_after_words_and_a_call(peer_source, tmp_path):
    template = (peer_source / "models/templates/google-gemma-4-31B-it.jinja").read_text()
    chat = [USER, reply("Wait.", "", call(1, "now")), {"role": "tool", "content": "noon"}]
    async with loaded(tmp_path, "gemma", template) as model:
        text = await text_of(model, chat, tools=[NOW])
    assert text.endswith(
        "Wait.\n<channel|><|tool_call>call:now{}<tool_call|>"
        '<|tool_response>response:now{value:<|"|>noon<|"|>}<tool_response|>'
    )


async def test_deepseeks_first_templates_get_tools_and_arguments_as_text(tmp_path):
    template = (
        "{# " + chats.deepseek("tool calls begin") + "```json #}{% for message in messages %}"
        "{% if message['role'] == 'assistant' and message['content'] is not none %}said "
        "{% endif %}{% if message['content'] is none %}"
        "{{ message.tool_calls[0].type + message.tool_calls[0].function.arguments }}"
        "{% else %}{{ message['content'] }}{% endif %};{% endfor %}"
    )
    chat = [SYSTEM, USER, reply("Wait.", "", call(1, "run", command="é")), result(1, "ok")]
    async with loaded(tmp_path, "fenced", template) as model:
        text = await text_of(model, chat, tools=[RUN])
    assert text.startswith("Sois bref.\n\n## Tools\n")
    assert json.dumps(RUN["function"]["parameters"], ensure_ascii=False) in text
    assert text.endswith(';said Wait.;function{"command": "é"};ok;')


async def test_kimis_ids_count_through_the_chat_and_pass_over_a_call_without_a_result(tmp_path):
    template = (
        "{# <|im_middle|> #}{% for m in messages %}{{ m.content }}{{ m.tool_call_id }}"
        "{% for each in m.tool_calls %}({{ each.id }}){% endfor %};{% endfor %}"
    )
    chat = [*TWO_CALLS[:2], result(2, "b"), reply("", "", call(3, "run")), result(3, "c")]
    async with loaded(tmp_path, "kimi", template) as model:
        assert (await text_of(model, chat)).split(";")[1:-1] == [
            *("(functions.now:0)(functions.run:1)", "bfunctions.now:0"),
            *("(functions.run:2)", "cfunctions.run:2"),
        ]


@pytest.mark.parametrize("markup", ["minimax"])
async def test_the_templates_next_token_completes_none_in_a_message(chat_model, markup):
    tokens = await prompt_of(chat_model, [USER | {"content": "]~!b"}])
    assert tokens[: tokens.index(tiny.END)][-4:] == list(b"]~!b")


async def test_a_mixtral_template_without_a_system_role_gets_it_with_the_first_message(tmp_path):
    template = "{% for m in messages %}[INST]{{ m.role }} {{ m.content }}[/INST]{% endfor %}"
    async with loaded(tmp_path, "mixtral", template) as model:
        assert await text_of(model, [SYSTEM, USER]) == "[INST]user Sois bref.\n\nGo <é>[/INST]"

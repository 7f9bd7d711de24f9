"""What the replies of Gemma, GLM, DeepSeek, Kimi and Mistral mean, and an outsider's own markup."""

import re

import pytest

from moe_adapters import markups
from moe_sdk import Sampling, ir
from tests.chat.test_family_prompts import loaded
from tests.chat.test_strict_calls import leading
from tests.support import calls, chats, tiny
from tests.support.tools import NOW, tool

pytestmark = pytest.mark.anyio

NOW_CALLED, ACTED = ("now", {}), ("act", {"text": "a"})


def gemma(arguments, name="act"):
    return f"<|tool_call>call:{name}{{{arguments}}}<tool_call|>".replace("'", '<|"|>')


def kimi(*calls):
    each = "<|tool_call_begin|>functions.{}<|tool_call_argument_begin|>{}<|tool_call_end|>"
    inner = "".join(each.format(*call) for call in calls)
    return f"<|tool_calls_section_begin|>{inner}<|tool_calls_section_end|>"


GLM_ACT = "<tool_call>act<arg_key>text</arg_key><arg_value>a</arg_value></tool_call>"
# A reply, and its reasoning, text and calls.
REPLIES = {
    "gemma": [
        ("<|channel>thought\nHm.\n<channel|>Hi", "Hm.", "Hi", []),
        ("<|channel>thought\nthought<channel|>Hi", "thought", "Hi", []),
        ("<|channel>thought<channel|>Hi", "", "Hi", []),
        ("<|channel>though so<channel|>Hi", "though so", "Hi", []),
        ("Hi.<|channel>thought\n<channel|>", "", "Hi.", []),
        ("So." + gemma("text:'a'") + gemma("", "now"), "", "So.", [ACTED, NOW_CALLED]),
        (gemma("text:'},b:<tool_call|>\\n'"), "", "", [("act", {"text": "},b:<tool_call|>\\n"})]),
        (gemma('text:"a"'), "", "", [ACTED]),
        (gemma("text:a") + gemma("", "now"), "", "", [("act", None), NOW_CALLED]),
        ("<|tool_call>call:act{text:" + '<|"|>a', "", "", [("act", None)]),
    ],
    "glm": [
        (
            f"<think>Hm.</think>So.{GLM_ACT}<tool_call>now</tool_call>",
            "Hm.",
            "So.",
            [ACTED, NOW_CALLED],
        ),
        ("<tool_call>other\n</tool_call>Hi", "", "Hi", [("other", {})]),
        (f"<tool_call>act now</tool_call>{GLM_ACT}", "", "", [("act", None), ACTED]),
        (GLM_ACT.replace("</arg_value>", ""), "", "", [("act", None)]),
    ],
    "kimi": [
        (
            "<think>Hm.</think>" + kimi(("act:0", '{"text": "a"}'), ("now:1", "{}")),
            "Hm.",
            "",
            [ACTED, NOW_CALLED],
        ),
        (
            kimi(("act:0", '{"text": '), ("now:1", "{}")) + "Hi",
            "",
            "Hi",
            [("act", None), NOW_CALLED],
        ),
        (
            kimi(("now:0", "{}"), ("now:1", "{}")).replace("<|tool_call_end|>", ""),
            "",
            "",
            [NOW_CALLED] * 2,
        ),
        (kimi(("now:0", "{}")).replace("functions.", ""), "", "", [NOW_CALLED]),
        (kimi(("now:0", "{}")).replace("functions.", " functions."), "", "", [NOW_CALLED]),
        (kimi(("a:b:7", "{}")), "", "", [("a:b", {})]),
    ],
    "mistral": [
        (
            '[TOOL_CALLS]act[ARGS]{"text": "[TOOL_CALLS]"}[TOOL_CALLS]x[ARGS]{}',
            "",
            "",
            [("act", {"text": "[TOOL_CALLS]"}), ("x", {})],
        ),
        (
            '[THINK]Hm.[/THINK][TOOL_CALLS]act[ARGS]{"text": "a"}[TOOL_CALLS]now[ARGS]{}',
            "Hm.",
            "",
            [ACTED, NOW_CALLED],
        ),
        ("[TOOL_CALLS]act[ARGS][TOOL_CALLS]now[ARGS]{}", "", "", [("act", None), NOW_CALLED]),
    ],
    "mixtral": [
        (
            '[TOOL_CALLS] [{"name": "now", "arguments": {}, "id": "a1B2c3D4e"}]',
            "",
            "",
            [NOW_CALLED],
        ),
    ],
}


@pytest.mark.parametrize("markup", REPLIES)
def test_a_reply_means_the_same_streamed_and_whole(markup, tmp_path):
    assets = calls.assets_of(markup, tmp_path / "model")
    for text, *expected in REPLIES[markup]:
        tokens = chats.script_tokens(markup, text)
        read = calls.parsed(assets, [tokens])
        assert read == calls.parsed(assets, [[each] for each in tokens]), text
        made = [(call.name, call.arguments) for call in read.calls]
        assert [read.reasoning, read.text, made] == expected, text


@pytest.mark.parametrize("markup", ["gemma"])
async def test_gemma_stops_where_a_result_would_begin(chat_model, markup, monkeypatch):
    written = gemma("", "now") + "<|tool_response>response:now{}"
    chats.play(monkeypatch, [chats.script_tokens(markup, written)])
    reply = await chat_model.session(tools=[NOW]).generate("Go")
    assert (reply.text, reply.finish_reason, len(reply.tool_calls)) == ("", "tool_calls", 1)


@pytest.mark.parametrize("markup", ["gemma"])
async def test_a_forced_string_between_tokens_keeps_its_length_and_pattern(chat_model, markup):
    strings = {
        "short": {"type": "string", "maxLength": 2},
        "a code": {"type": "string", "pattern": r'^[a"]{3}\\$', "format": "date"},
    }
    given = tool("f", list(strings), **strings)
    for seed in range(3):
        session = chat_model.session(tools=[given], reasoning=False, sampling=Sampling(seed=seed))
        (call,) = (await session.generate("Go", tool_choice="f")).tool_calls
        assert len(call.arguments["short"]) <= 2
        assert re.fullmatch(r'[a"]{3}\\', call.arguments["a code"])


@pytest.mark.parametrize(("reasoning", "start"), [(None, "\n<think>Hm.</think>\n"), (False, "\n")])
async def test_the_newline_that_begins_a_reply_is_no_text(tmp_path, reasoning, start):
    template = (
        "{# <tool_call><arg_key> tool_calls #}{{ messages[0].content }}<|assistant|>"
        r"{{ '\n<think></think>' if enable_thinking is false }}"
    )
    async with loaded(tmp_path, "glm", template, markups.GLM) as model:
        for options in ({}, {"response_format": "Hi"}, {"response_format": "Hi", "tools": [NOW]}):
            session = model.session(reasoning=reasoning, tools=options.pop("tools", None))
            session.add("user", "Go")
            tokens = [*chats.script_tokens("glm", start + "Hi"), tiny.END]
            process = leading(tokens, await session.count_tokens())
            reply = await session.generate(logits_processor=process, **options)
            assert [each.id for each in reply.tokens] == tokens
            assert (reply.reasoning, reply.text) == ("Hm." * (reasoning is None), "Hi")


@pytest.mark.parametrize(
    "form",
    [
        ir.NamedCalls(start="<run>", end="</run>", function=("{name} ", ""), quote="§§!"),
        ir.TaggedCalls(
            start="<run>", end="</run>", function=("{name}", ""), parameter=("<k {name}>", "</k>")
        ),
    ],
)
async def test_an_outsiders_form_needs_no_tokens_of_its_own(tmp_path, form):
    template = "{# <run><k> tool_calls #}{{ messages[0].content }}"
    given = tool("move", ["to"], to={"enum": ["up"]})
    async with loaded(tmp_path, "json", template, ir.ChatFormat(calls=[form])) as model:
        session = model.session(tools=[given], sampling=Sampling(seed=0))
        reply = await session.generate("Go", tool_choice="move")
    assert (reply.text, [call.arguments for call in reply.tool_calls]) == ("", [{"to": "up"}])


def test_a_form_without_a_name_is_refused():
    with pytest.raises(ValueError, match="name"):
        ir.NamedCalls(start="<run>", function=("{id}:", ""))

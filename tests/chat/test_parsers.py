"""What each markup's replies mean, however they are split, cut, resumed or restored."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from moe_sdk import Sampling
from moe_sdk._guidance.formats import wanted_reply
from moe_sdk._text.markup.protocol import Opening, Parsed
from moe_sdk._text.reader import Reader
from moe_sdk._text.tools import checked_tools
from tests.support import chats
from tests.support.tools import NOW, RUN

pytestmark = pytest.mark.anyio

SHELL = 'echo "é😀 </tool_call> }" \\ | make 2>&1'
SHELL_JSON = '{"command": "echo \\"é😀 </tool_call> }\\" \\\\ | make 2>&1"}'
RAN, ASKED = ("run", {"command": SHELL}), ("now", {})


def json_call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def xml_call(name, **values):
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def dsml(text):
    return text.replace("@", chats.DSML)


def harmony(text):
    return text.replace("[", "<|").replace("]", "|>")


NOW_JSON = json_call("now", "{}")
MENTION = "Write <tool_call> and then JSON, as in `" + NOW_JSON.replace("\n", "") + "`."
FENCED = f"Like so:\n```\n{NOW_JSON}\n```\n"
NOW_LINE = NOW_JSON.replace("\n", "")
QUOTED = [
    f"````md\n```\n{NOW_JSON}\n```\n{NOW_JSON}\n````",
    f"~~~\n{NOW_JSON}\n~~~",
    f"```\ncode ``` more\n{NOW_JSON}",
    f"1. So:\n   ```\n   {NOW_LINE}\n   ```",
    f"So:\n\n    {NOW_LINE}\n",
    f"> {NOW_LINE}",
    f'You wrote "{NOW_LINE}" there.',
    f"It looks like {NOW_LINE} in a reply.",
    f"See ``\n{NOW_JSON}\n`` for one.",
    'It starts `<tool_call>{"name"` and goes on.',
    '{"name": "now", "arguments": {}}',
    '{"name": "now", "arguments": {}}\nis its JSON.',
]
BARE_NOW = "<function=now>\n</function>"
BARE_JSON = '{"name": "now", "parameters": {}}'
UNCLOSED = "<function=run>\n<parameter=command>\nls\n<parameter=x>\n1\n</parameter>\n</function>"
TO_NOW = harmony("[channel]commentary to=functions.now [constrain]json[message]")
THOUGHT = harmony("[channel]analysis[message]Hm.[end][start]assistant")

# The reply; then its reasoning, its answer and its calls. An invalid call has its raw text.
CASES = {
    "json": [
        ("<think>\nHm, é.\n\nYes.\n</think>\n\nA < b \n", "Hm, é.\n\nYes.", "A < b \n", []),
        ("No thought.", "", "No thought.", []),
        ("<think>\nNever closed", "Never closed", "", []),
        (f"Wait.\n{json_call('run', SHELL_JSON)}\n{NOW_JSON}\n", "", "Wait.", [RAN, ASKED]),
        (f"<think>\nSo:\n{NOW_JSON}\n</think>\n\n", "So:", "", [ASKED]),
        (f"<think>\nSo:\n{NOW_JSON}", "So:", "", [ASKED]),
        (f"<think>\n{NOW_JSON}\n</think>\n\n{NOW_JSON}", "", "", [ASKED]),
        (f"<think>{json_call('other', '{}')}</think>Hi", json_call("other", "{}"), "Hi", []),
        (MENTION, "", MENTION, []),
        (FENCED, "", FENCED, []),
        *((text, "", text, []) for text in QUOTED),
        (f"Fence it with ``` first.\n{NOW_JSON}", "", "Fence it with ``` first.", [ASKED]),
        (f"A ` tick. {NOW_LINE}", "", "A ` tick.", [ASKED]),
        (f"```\na\n````\n{NOW_JSON}", "", "```\na\n````", [ASKED]),
        (f"Wait. {NOW_LINE}{NOW_LINE}\nDone.", "", "Wait.\nDone.", [ASKED, ASKED]),
        (NOW_JSON.removeprefix("<tool_call>"), "", "", [ASKED]),
        (
            json_call("run", '{"command": 7, "seconds": "7", "quiet": null, "paths": "[]"}'),
            "",
            "",
            [("run", {"command": "7", "seconds": 7, "paths": []})],
        ),
        (
            json_call("run", '{"seconds": "soon"}'),
            "",
            "",
            [("run", '{"name": "run", "arguments": {"seconds": "soon"}}')],
        ),
        (f"1. ```sh\n ls```\n{NOW_JSON}", "", "1. ```sh\n ls```", [ASKED]),
        (json_call("now", "{}}"), "", "", [ASKED]),
        (f"<think>{NOW_JSON}</think>Asking.", "", "Asking.", [ASKED]),
        (f"<think>{NOW_JSON}No.</think>I will not.", "No.", "I will not.", []),
        ("Use <think> and </think>.", "", "Use <think> and </think>.", []),
        ("<tool_call>\nnow()\n</tool_call>", "", "", [("", "now()")]),
        ("It ends in `</think>`.</think> <tool_ca", "", "It ends in `</think>`. <tool_ca", []),
        (json_call("now", '"{}"'), "", "", [ASKED]),
        (json_call("now", "{oops}"), "", "", [("now", '{"name": "now", "arguments": {oops}}')]),
        (
            json_call("now", '{"a": NaN}'),
            "",
            "",
            [("now", '{"name": "now", "arguments": {"a": NaN}}')],
        ),
        ('<tool_call>{"name": "now"\n</tool_call>Hi', "", "Hi", [("now", '{"name": "now"')]),
        ('<tool_call>\n{"name": "run", "argu', "", "", [("run", '{"name": "run", "argu')]),
    ],
    "xml": [
        ("Hm.\n</think>\n\nHi", "Hm.", "Hi", []),
        (f"</think><tool_call>\n{UNCLOSED}\n</tool_call>", "", "", [("run", UNCLOSED)]),
        ("</think><tool_call>\nnow()\n</tool_call>Hi", "", "Hi", [("", "now()")]),
        (
            f"</think>Wait.\n\n{xml_call('run', command=SHELL)}\n{xml_call('now')}",
            "",
            "Wait.",
            [RAN, ASKED],
        ),
        (f"</think>{BARE_NOW}\n</tool_call>", "", "", [ASKED]),
        (f"</think>Wait. {BARE_NOW}</tool_call>", "", "Wait.", [ASKED]),
        (f"</think>Wait.\n\n{BARE_NOW}", "", "Wait.", [ASKED]),
        *(
            (f"</think>{text}", "", text, [])
            for text in (
                f"I could write\n{BARE_NOW}\nbut will not.",
                f"Write {BARE_NOW}",
                f"```\n{BARE_NOW}\n</tool_call>\n```",
                "<function=other>\n</function>\n</tool_call>",
            )
        ),
        (
            "</think>" + xml_call("run", command="ls", paths=["it's", "é"], seconds=""),
            "",
            "",
            [("run", {"command": "ls", "paths": ["it's", "é"]})],
        ),
        (
            "</think>" + xml_call("run", paths="a, b"),
            "",
            "",
            [("run", "<function=run>\n<parameter=paths>\na, b\n</parameter>\n</function>")],
        ),
        (f"So.\n{xml_call('now')}\n</think>\n\n", "So.", "", [ASKED]),
        (
            "<tool_call> is the tag</think>So is <function=now>.",
            "<tool_call> is the tag",
            "So is <function=now>.",
            [],
        ),
        (
            "</think>"
            + xml_call("run", command="007", seconds=7, quiet=True, paths='["a"]', label=None),
            "",
            "",
            [
                (
                    "run",
                    {"command": "007", "seconds": 7, "quiet": True, "paths": ["a"], "label": None},
                )
            ],
        ),
        *(
            (
                "</think>" + xml_call("run", command=text, label=text),
                "",
                "",
                [("run", {"command": text, "label": text})],
            )
            for text in ("12", "true", '"a"', "", "\n  a\n\n", "a</parameter>b")
        ),
        (
            "</think><tool_call>\n<function=run>\n<parameter=command>\nls",
            "",
            "",
            [("run", "<function=run>\n<parameter=command>\nls")],
        ),
    ],
    "dsml": [
        ("Hm.</think>Hi", "Hm.", "Hi", []),
        (
            dsml(
                'Hm.</think>Wait.\n\n<@tool_calls>\n<@invoke name="run">\n'
                f'<@parameter name="command" string="true">{SHELL}</@parameter>\n</@invoke>\n'
                '<@invoke name="now">\n\n</@invoke>\n<@invoke name="run">\n'
                '<@parameter name="command" string="true">007</@parameter>\n'
                '<@parameter name="paths" string="false">["a"]</@parameter>\n</@invoke>\n'
                "</@tool_calls>"
            ),
            "Hm.",
            "Wait.",
            [RAN, ASKED, ("run", {"command": "007", "paths": ["a"]})],
        ),
    ],
    "granite": [
        (
            f'<|tool_call|>[{{"name": "run", "arguments": {SHELL_JSON}}}, {{"name": "now"}}]',
            "",
            "",
            [RAN, ASKED],
        ),
        ('Wait. <tool_call>[{"arguments": {}, "name": "now"}]', "", "Wait.", [ASKED]),
        ('A ` tick<|tool_call|>[{"name": "now"}]', "", "A ` tick", [ASKED]),
        ("<|tool_call|>now()", "", "", [("", "now()")]),
        ('[{"name": "now"}] is a list', "", '[{"name": "now"}] is a list', []),
    ],
    "bare": [
        (f'{{"name": "run", "parameters": {SHELL_JSON}}}', "", "", [RAN]),
        (f"<|python_tag|>{BARE_JSON}; {BARE_JSON}", "", "", [ASKED, ASKED]),
        ('{"type": "function", "name": "now", "parameters": {}}', "", "", [ASKED]),
        (f"I will ask.\n\n{BARE_JSON}", "", "I will ask.", [ASKED]),
        (BARE_JSON + "}<b>", "", "<b>", [ASKED]),
        ("<|python_tag|>print(1)", "", "", [("", "print(1)")]),
        *(
            (text, "", text, [])
            for text in (
                '{"name": "now", "age": 3}',
                '{"name": "Bob", "parameters": {}}',
                f"Write {BARE_JSON}",
                f"So:\n{BARE_JSON}\nis a call.",
                f"```json\n{BARE_JSON}\n```",
            )
        ),
    ],
    "harmony": [
        (harmony("[channel]commentary to=assistant[channel]final[message]Hi"), "", "Hi", []),
        (THOUGHT + harmony("[channel]final[message]Hi é"), "Hm.", "Hi é", []),
        (THOUGHT + TO_NOW.replace("now", "run") + SHELL_JSON + "<|call|>", "Hm.", "", [RAN]),
        (harmony(" to=functions.now[channel]commentary json[message]{}[call]"), "", "", [ASKED]),
        (
            harmony("[channel]commentary[message]Wait.[end][start]assistant") + TO_NOW + "{}",
            "",
            "Wait.",
            [ASKED],
        ),
        (harmony("[channel]analysis to=functions.now[message]{}"), "", "", [ASKED]),
        # Doubled headers
        (
            harmony(
                "[start]assistant[start]assistant[channel]final[channel]final[message][message]Hi"
            ),
            "",
            "Hi",
            [],
        ),
        (
            harmony("[channel]commentary to=functions.now[channel]commentary[message]{}"),
            "",
            "",
            [ASKED],
        ),
        (TO_NOW + TO_NOW + "{}", "", "", [ASKED]),
        (THOUGHT + THOUGHT + harmony("[channel]final[message]Hi"), "Hm.\n\nHm.", "Hi", []),
        # Junk
        (
            harmony(
                "[channel]analysis??[message]Hm.[end]junk[start]user[channel]final A[message]Hi"
            ),
            "Hm.",
            "Hi",
            [],
        ),
        (harmony("[channel]comment[constrain]?[message]Hi"), "", "Hi", []),
        (TO_NOW + "{oops", "", "", [("now", "{oops")]),
        # Missing parts
        (harmony("[channel]analysis[message]Hm.[channel]final[message]Hi"), "Hm.", "Hi", []),
        ("The final analysis.", "", "The final analysis.", []),
        ("word " * 60, "", "word " * 60, []),
        (THOUGHT + harmony("[channel]final Hi"), "Hm.", "Hi", []),
        (harmony("[message]Hi[end][start]assistant"), "", "Hi", []),
        (harmony("[channel]commentary to=functions.now [constrain]json{}[call]"), "", "", [ASKED]),
        (harmony("[channel]commentary to=functions.now[call]"), "", "", [("now", "")]),
    ],
}

each_markup = pytest.mark.parametrize("markup", CASES)


def meaning(reasoning, text, calls):
    calls = [(call.name, call.raw if call.arguments is None else call.arguments) for call in calls]
    return reasoning, text, calls


def new_session(model):
    session = model.session(tools=[RUN, NOW], reasoning=True, sampling=Sampling(seed=1))
    session.add("user", "Go")
    return session


def parse(model, markup, runs):
    opening = Opening.OPEN if markup in ("xml", "dsml") else Opening.FREE
    reader, whole = Reader.of(model._loaded.assets, opening), Parsed()
    wanted = wanted_reply(None, None, checked_tools([RUN, NOW]))
    for run in runs:
        piece = reader.read(run, wanted)
        whole = Parsed(
            whole.text + piece.text, whole.reasoning + piece.reasoning, whole.calls + piece.calls
        )
    reader.finish(wanted, whole)
    return whole


@each_markup
async def test_a_reply_streams_as_what_it_means(chat_model, markup, monkeypatch):
    for written, *expected in CASES[markup]:
        chats.play(monkeypatch, [chats.script_tokens(markup, written)])
        session = new_session(chat_model)
        tokens = [token async for token in session.stream()]
        reply = session.reply
        assert meaning(reply.reasoning, reply.text, reply.tool_calls) == tuple(expected), written
        assert "".join(token.text for token in tokens) == reply.text
        assert "".join(token.reasoning for token in tokens) == reply.reasoning
        assert sum((token.tool_calls for token in tokens), ()) == reply.tool_calls
        assert reply.finish_reason == ("tool_calls" if expected[2] else "stop")
        assert len({call.id for call in reply.tool_calls}) == len(reply.tool_calls)


@each_markup
async def test_a_split_at_any_byte_changes_nothing(chat_model, markup):
    for written, *expected in CASES[markup]:
        tokens = chats.script_tokens(markup, written)
        for cut in range(len(tokens) + 1):
            got = parse(chat_model, markup, [tokens[:cut], tokens[cut:]])
            assert meaning(got.reasoning, got.text, got.calls) == tuple(expected), (written, cut)


@each_markup
async def test_any_jumble_of_markup_reads_the_same_streamed_and_whole(chat_model, markup):
    whole_cases = [chats.script_tokens(markup, case[0]) for case in CASES[markup]]
    fragments = st.sampled_from(whole_cases).flatmap(
        lambda tokens: st.slices(len(tokens)).map(lambda part: tokens[part.start : part.stop])
    )

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(st.lists(fragments, max_size=5))
    def check(pieces):
        tokens = [token for piece in pieces for token in piece]
        one_by_one = parse(chat_model, markup, [[token] for token in tokens])
        assert one_by_one == parse(chat_model, markup, [tokens])

    check()


@pytest.mark.slow
@each_markup
async def test_a_resume_from_within_a_call_is_the_unbroken_reply(
    chat_model, markup, monkeypatch, tmp_path
):
    written = next(case[0] for case in CASES[markup] if RAN in case[3])
    chats.play(monkeypatch, [chats.script_tokens(markup, written)])
    session = new_session(chat_model)
    expected, messages = await session.generate(), session.messages
    for token in expected.tokens[1 :: len(expected.tokens) // 12]:
        fork = session.fork()
        fork.rewind(token.position)
        if token.position % 3 == 0:
            await fork.save(tmp_path / "cut")
            fork = await chat_model.restore(tmp_path / "cut")
        assert (await fork.generate(), fork.messages) == (expected, messages)


async def test_without_tools_a_call_is_text(agent_model, say):
    say(NOW_JSON)
    reply = await agent_model.session().generate("Go")
    assert (reply.text, reply.tool_calls) == (NOW_JSON, ())


async def test_a_stop_string_ends_only_the_answer(agent_model, say):
    say("<think>a STOP b</think>c STOP d")
    reply = await agent_model.session().generate("Go", stop="STOP")
    assert (reply.reasoning, reply.text) == ("a STOP b", "c ")


async def test_a_tag_that_is_only_spelled_does_not_end_reasoning(agent_model, script):
    script([*chats.script_tokens("json", "<think>"), *b"a</think>b"])
    assert (await agent_model.session().generate("Go")).reasoning == "a</think>b"


async def test_appended_markup_is_read_as_the_models_own(agent_model, say):
    say("<think>First, then</think>Hi")
    session = agent_model.session()
    session.add("user", "Go")
    session.append("<think>First,")
    reply = await session.generate()
    assert (reply.reasoning, reply.text) == ("First, then", "Hi")


@pytest.mark.parametrize("markup", ["harmony"])
async def test_appended_text_begins_the_final_message(chat_model, markup):
    session = new_session(chat_model)
    session.append("Sure: ")
    assert (await session.generate(response_format="Sure: [ab]")).text in ("Sure: a", "Sure: b")

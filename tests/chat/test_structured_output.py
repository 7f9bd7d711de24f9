"""Formats, forced calls and capped reasoning, on random weights that would obey none."""

import json
import random
import re
from typing import Annotated, Literal

import anyio
import jsonschema
import pydantic
import pytest

import moe_sdk
from moe_sdk import Sampling
from moe_sdk.drafting import NGramDrafter, PredictionDrafter
from tests.support import chats, tiny
from tests.support.caches import Since
from tests.support.sessions import raw_session
from tests.support.tools import NOW, tool

pytestmark = pytest.mark.anyio

# That family's tiny model takes several times as long as the others.
SLOW_DSML = pytest.param("dsml", marks=pytest.mark.slow)
each_markup = pytest.mark.parametrize(
    "markup", ["json", "xml", "harmony", "granite", "bare", SLOW_DSML]
)
reasoning_markups = pytest.mark.parametrize("markup", ["json", "xml", "harmony", "dsml", "gemma"])
both_loops = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])


class Pet(pydantic.BaseModel, extra="forbid"):
    name: Annotated[str, pydantic.Field(max_length=6)]
    kind: Literal["cat", "dög"]


class Home(pydantic.BaseModel, extra="forbid"):
    pets: Annotated[list[Pet], pydantic.Field(max_length=2)]
    floor: Annotated[int, pydantic.Field(ge=-2, le=90)] | None


SCHEMA = Home.model_json_schema()
MOVE = tool(
    "move",
    ["to", "steps"],
    to={"enum": ["up", "upper", "007"]},
    steps={"type": "integer", "minimum": 1, "maximum": 99},
    fast={"type": ["boolean", "null"]},
    pet={"$ref": "#/$defs/Pet"},
)
MOVE["function"]["parameters"]["$defs"] = SCHEMA["$defs"]
# Random weights may all but never choose to end, and then make calls by the hundred.
ENDS_SOON = Sampling(logit_bias={tiny.END: 3})


def seeded(model, seed, **keywords):
    session = model.session(sampling=Sampling(temperature=1, seed=seed), **keywords)
    session.add("user", "Go")
    return session


class Guessing:
    """Right as often as not, in part."""

    def __init__(self, tokens, seed):
        self.tokens, self.random = tokens, random.Random(seed)

    async def propose(self, tokens, limit):
        draft = self.tokens[len(tokens) :][:limit]
        return [
            each if self.random.random() < 0.8 else self.random.randrange(280) for each in draft
        ]


async def check_answers(model, seeds):
    think = await model.tokenizer.encode("<think>")
    reasoned = accepted = 0
    for seed in seeds:
        options = {"response_format": SCHEMA, "max_reasoning_tokens": 12, "max_tokens": 600}
        options["sampling"] = Sampling(logit_bias=dict.fromkeys(think, 2))
        plain = seeded(model, seed, reasoning=True)
        expected = await plain.generate(**options)
        drafted = seeded(model, seed, reasoning=True)
        drafter = Guessing(plain.tokens, seed)
        assert await drafted.generate(**options, drafter=drafter, draft_length=5) == expected
        assert expected.finish_reason == "stop"
        jsonschema.validate(json.loads(expected.text), SCHEMA)
        reasoned += bool(expected.reasoning)
        accepted += drafted.stats().accepted_tokens
    return reasoned, accepted


@each_markup
async def test_every_answer_validates_and_drafts_change_none(chat_model, markup):
    reasoned, accepted = await check_answers(chat_model, range(4))
    assert accepted > 20
    assert (reasoned > 0) == (markup not in ("granite", "bare"))


@pytest.mark.slow
@pytest.mark.parametrize("markup", ["json"])
async def test_so_it_is_for_200_seeds(chat_model, markup):
    reasoned, _ = await check_answers(chat_model, range(200))
    assert reasoned > 20


@pytest.mark.parametrize("markup", ["xml", "dsml"])
async def test_reasoning_is_free(chat_model, markup):
    free = await seeded(chat_model, 3, reasoning=True).generate(max_tokens=30)
    held = await seeded(chat_model, 3, reasoning=True).generate(max_tokens=30, response_format=Home)
    assert free.finish_reason == "length"
    assert free.tokens == held.tokens


@pytest.mark.parametrize(
    "pattern",
    [
        r"^\d{3}/[a-z]{2}\Z",
        '\n\n(yes|"nö")\n',
        r"[\d_]{2} \\/",
        re.compile("ab{2}", re.IGNORECASE),
        re.compile("[ #]{2} x  # a remark\n y\\ ", re.VERBOSE),
        "",
    ],
)
@pytest.mark.parametrize("markup", ["xml", "harmony"])
async def test_an_answer_matches_its_regular_expression(chat_model, markup, pattern):
    session = seeded(chat_model, 0)
    reply = await session.generate(response_format=pattern, max_reasoning_tokens=3)
    assert re.fullmatch(pattern, reply.text)


async def test_raw_text_takes_a_format_too(model):
    session = raw_session(model, tiny.random_ids(9))
    Home.model_validate_json((await session.generate(response_format=Home)).text)
    wrapped = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [1, 22]}}}
    session.append("and")
    assert (await session.generate(response_format=wrapped)).text in ("1", "22")


@both_loops
async def test_cancel_fork_rewind_and_restore_go_on_within_the_grammar(agent_model, tmp_path):
    options = {"response_format": Home, "max_reasoning_tokens": 5}
    expected = await seeded(agent_model, 7).generate(**options)
    session, chance = seeded(agent_model, 7), random.Random(0)
    session.stream(**options)
    while session.reply.finish_reason != "stop":
        with anyio.move_on_after(chance.random() * 0.004):
            await session.generate(max_tokens=None)
    assert session.reply == expected
    for token in expected.tokens[1::5]:
        fork = session.fork()
        fork.rewind(token.position)
        await fork.save(tmp_path / "cut")
        assert await (await agent_model.restore(tmp_path / "cut")).generate() == expected
        step = await fork.verify(session.tokens[token.position :])
        assert (step.accepted, fork.reply) == (len(step.proposed), expected)


@both_loops
async def test_guided_sessions_share_steps_with_all_others(agent_model):
    def options(seed):
        return {"response_format": r"[a-z]{40}" if seed % 4 else None, "max_tokens": 41}

    async def answer(seed):
        replies[seed] = await seeded(agent_model, seed, reasoning=False).generate(**options(seed))

    replies = {}
    for seed in range(8):
        await answer(seed)
    expected, since = dict(replies), Since(agent_model)
    async with anyio.create_task_group() as tasks:
        for seed in range(8):
            tasks.start_soon(answer, seed)
    assert replies == expected
    assert since.steps < 8 * 41 / 2


SLOW_MARKUPS = ("xml", "harmony", "bare", "dsml", "gemma", "glm", "kimi")


@pytest.mark.parametrize(
    "markup",
    ["json", "granite", *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW_MARKUPS)],
)
async def test_a_forced_call_fits_its_schema(chat_model, markup):
    names = set()
    for seed, choice in enumerate(["required", "move", MOVE, "required", "required", "now"]):
        session = seeded(chat_model, seed, tools=[MOVE, NOW], reasoning=seed % 2 == 0)
        drafter = NGramDrafter() if seed == 1 else None
        reply = await session.generate(
            tool_choice=choice, max_reasoning_tokens=4, drafter=drafter, sampling=ENDS_SOON
        )
        assert (reply.text, reply.finish_reason) == ("", "tool_calls")
        for call in reply.tool_calls:
            schema = (MOVE if call.name == "move" else NOW)["function"]["parameters"]
            jsonschema.validate(call.arguments, schema | {"additionalProperties": False})
            names.add(call.name)
        if choice != "required":
            assert [call.name for call in reply.tool_calls] == ["now" if seed == 5 else "move"]
    assert names == {"move", "now"}


class Tree(pydantic.BaseModel, extra="forbid"):
    code: Literal["90210"]
    twigs: Annotated[list["Tree"], pydantic.Field(max_length=1)]


ODD = tool(
    "odd",
    ["unit", "first", "again", "year", "word"],
    unit={"type": ["string", "null"], "enum": ["F", "C"]},
    first={"enum": [1, 2]},
    again={"type": "array", "items": {"$ref": "#/properties/first"}, "maxItems": 2},
    year={"type": "string", "anyOf": [{"const": "2024"}, {"const": "2025"}]},
    word={"type": "array", "items": {"type": "string", "pattern": "^(?!x)"}, "maxItems": 0},
)


@pytest.mark.parametrize("markup", ["json", "xml", "gemma", SLOW_DSML])
async def test_forced_calls_follow_references_and_unions(chat_model, markup):
    for seed, given in enumerate([Tree, ODD, ODD]):
        session = seeded(chat_model, seed, tools=[given], reasoning=False)
        (call,) = (await session.generate(tool_choice=given)).tool_calls
        jsonschema.validate(call.arguments, session.tools[0]["function"]["parameters"])


@pytest.mark.parametrize("markup", ["xml", "dsml"])
async def test_a_forced_call_takes_any_bare_string(chat_model, markup, monkeypatch):
    text = "<a>é</a>\n</b> 2>&1"
    written = {
        "xml": f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n"
        "</tool_call>",
        "dsml": '\n\n<@tool_calls>\n<@invoke name="f">\n<@parameter name="x" string="true">'
        f"{text}</@parameter>\n</@invoke>\n</@tool_calls>".replace("@", chats.DSML),
    }[markup]
    chats.play(monkeypatch, [chats.script_tokens(markup, written)])
    session = seeded(chat_model, 0, tools=[tool("f", x={"type": "string"})], reasoning=False)
    (call,) = (await session.generate(tool_choice="f")).tool_calls
    assert call.arguments == {"x": text}


@pytest.mark.slow
@each_markup
async def test_with_tools_a_reply_is_calls_or_else_the_format(chat_model, markup):
    opener = {"granite": "<|tool_call|>", "bare": "<|python_tag|>", "dsml": "\n"}
    (token,) = chats.script_tokens(markup, opener.get(markup, "<tool_call>"))[:1]
    sampling = Sampling(logit_bias={tiny.END: 3, token: 5 * (markup != "harmony")})
    replies = [
        await seeded(chat_model, seed, tools=[NOW], reasoning=False).generate(
            response_format="[ab]", sampling=sampling, max_tokens=400
        )
        for seed in range(24)
    ]
    kinds = {(reply.text in ("a", "b"), bool(reply.tool_calls)) for reply in replies}
    assert kinds == {(True, False), (False, True)}


@pytest.mark.parametrize("markup", ["json", "xml", "granite"])
async def test_a_model_that_would_not_call_freely_answers_in_the_format(chat_model, markup):
    (opener,) = chats.script_tokens(
        markup, "<|tool_call|>" if markup == "granite" else "<tool_call>"
    )
    options = {"response_format": "[ab]{3}", "max_reasoning_tokens": 2}
    options["sampling"] = Sampling(logit_bias={ord("T"): 60, opener: 30})
    session = seeded(chat_model, 0, tools=[NOW])
    reply = await session.generate(**options)
    assert re.fullmatch("[ab]{3}", reply.text)
    drafter = PredictionDrafter([token.id for token in reply.tokens])
    again = seeded(chat_model, 0, tools=[NOW])
    assert await again.generate(**options, drafter=drafter, draft_length=8) == reply
    assert again.stats().evaluated_tokens <= len(again.tokens)


@pytest.mark.parametrize("markup", ["json", "granite", "harmony", "gemma"])
async def test_calls_can_be_forbidden(chat_model, markup):
    opener = {"json": "<tool_call>", "granite": "<|tool_call|>", "harmony": "<|constrain|>"}
    (token,) = chats.script_tokens(markup, opener.get(markup, "<|tool_call>"))
    for choice, is_drawn in (("auto", True), ("none", False)):
        session = seeded(chat_model, 0, tools=[NOW], reasoning=False)
        sampling = Sampling(logit_bias={token: 50})
        reply = await session.generate(tool_choice=choice, sampling=sampling, max_tokens=20)
        assert (token in [each.id for each in reply.tokens]) == is_drawn


@reasoning_markups
@pytest.mark.parametrize("most", [0, 9])
async def test_reasoning_ends_at_its_cap(chat_model, markup, most):
    opening = {"json": "<think>", "harmony": "<|channel|>analysis<|message|>"}
    opening = (opening | {"gemma": "<|channel>thought\n"}).get(markup, "")
    closing = {"harmony": "<|end|><|start|>assistant<|channel|>", "gemma": "<channel|>"}
    closing = closing.get(markup, "</think>")
    session = seeded(chat_model, 0, reasoning=True)
    session.append(chats.script_tokens(markup, opening))
    await session.prefill()
    first, sampling = len(session.tokens), Sampling(logit_bias={ord("a"): 50})
    fork = session.fork()
    options = {"sampling": sampling, "max_reasoning_tokens": most, "max_tokens": 30}
    reply = await session.generate(**options)
    text = chat_model.tokenizer.decode(session.tokens[first:])
    assert reply.reasoning == "a" * most
    assert text.startswith("a" * most + closing)
    assert text.removeprefix("a" * most + closing).startswith("a") == (markup != "harmony")
    drafter = PredictionDrafter([ord("a")] * 30)
    assert await fork.generate(**options, drafter=drafter, draft_length=16) == reply


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("a(?=b)", "look-around"),
        ("(", "unclosed group"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"$ref": "#"}, "never ends"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "never ends"),
        ({"type": "word"}, "word"),
        ({"type": "string", "minLength": "3"}, "minLength"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf"),
        (r"(\S+\s*){1,5000}", "too many ways"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
    ],
)
async def test_a_format_that_cannot_be_enforced_takes_its_prompt_with_it(agent_model, form, cause):
    session = agent_model.session(system="Be brief.", reasoning=False)
    with pytest.raises(ValueError, match=f"response_format cannot be enforced.*{cause}"):
        await session.stream("Go", response_format=form).__aenter__()
    assert [message["role"] for message in session.messages] == ["system"]
    assert (await session.generate("Go", response_format="ok")).text == "ok"


async def test_wrong_keywords_are_refused_at_the_call(agent_model):
    session = agent_model.session(tools=[NOW], reasoning=False)
    for keywords, error, cause in [
        ({"response_format": 3}, TypeError, "response_format"),
        ({"response_format": Home, "ignore_eos": True}, ValueError, "ignore_eos"),
        ({"tool_choice": "later"}, ValueError, "asks for later"),
        ({"tool_choice": {}}, TypeError, "tool_choice"),
        ({"max_reasoning_tokens": -1}, ValueError, "max_reasoning_tokens"),
    ]:
        with pytest.raises(error, match=cause):
            session.stream("Go", **keywords)
    assert session.messages == []
    await session.generate("Go", response_format="a{5}", tool_choice="none", max_tokens=2)
    with pytest.raises(ValueError, match="cannot change within a reply"):
        session.stream(response_format=None)
    assert (await session.generate(response_format="a{5}", max_tokens=9)).text == "aaaaa"


async def test_appended_text_begins_the_format_or_is_refused(agent_model):
    session = seeded(agent_model, 0, reasoning=False)
    session.append("b")
    with pytest.raises(ValueError, match="does not fit"):
        await session.generate(response_format="a[0-9]")
    session.rewind(len(session.tokens) - 1)
    session.append("a")
    assert re.fullmatch("a[0-9]", (await session.generate()).text)


async def test_the_budget_pays_for_grammar_tables(agent_folder):
    async def resident_bytes(**options):
        async with moe_sdk.load(agent_folder, context_length=64, **options) as model:
            await seeded(model, 0, reasoning=False).generate(response_format="a")
            return model.stats().resident_bytes

    plain, planned = [
        await moe_sdk.inspect(agent_folder, context_length=64, structured_output=each)
        for each in (False, True)
    ]
    assert planned.least_budget_bytes > plain.least_budget_bytes + (1 << 20)
    assert await resident_bytes() == await resident_bytes(structured_output=True)
    least = planned.least_budget_bytes
    assert await resident_bytes(structured_output=True, memory=least) <= least
    with pytest.raises(moe_sdk.MemoryBudgetError, match="structured_output=True"):
        await resident_bytes(memory=plain.least_budget_bytes)

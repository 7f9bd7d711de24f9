"""Schemas as people bring them: pydantic's types, JSON's spellings, and large or costly ones."""

import datetime
import decimal
import enum
import gc
import ipaddress
import json
import math
import uuid
import weakref
from pathlib import Path
from typing import Annotated, Any, Literal

import anyio
import jsonschema
import pydantic
import pytest

import moe_sdk
from moe_sdk import Sampling
from moe_sdk._guidance.formats import checked_format
from moe_sdk._guidance.matcher import Matcher, allows
from moe_sdk._text.markup.protocol import Wanted
from moe_sdk._text.tools import checked_tools
from tests.support import chats, tiny

pytestmark = pytest.mark.anyio

# Random weights would write long strings and numbers.
SHORT = Sampling(temperature=1, logit_bias=dict.fromkeys(b'"]},', 3))


async def is_allowed(model, form, text):
    wanted = Wanted(answer=checked_format(form))
    matcher = await model._loaded.grammars.matcher(wanted, is_chat=False)
    for token in [*model.tokenizer._encode_markup(text), tiny.END]:
        if not allows(matcher.mask(), token):
            return False
        matcher.advance([token])
    return True


async def answer(model, form, seed=0, **keywords):
    session = model.session(reasoning=False, sampling=Sampling(seed=seed))
    return await session.generate("Go", response_format=form, sampling=SHORT, **keywords)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Size(enum.Enum):
    SMALL = "pétit"
    LARGE = 2


FIELDS = [
    (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], Dog()),
    (Path, Path("/tmp/é")),
    (decimal.Decimal, decimal.Decimal("1.50")),
    (set[int], {1}),
    (tuple[int, str], (1, "a")),
    (dict[int, bool], {-1: True}),
    (dict[Literal["a", "b"], None], {"b": None}),
    (Size, Size.SMALL),
    (pydantic.UUID4, uuid.UUID(int=7, version=4)),
    (ipaddress.IPv4Address, ipaddress.IPv4Address("10.0.0.1")),
    (datetime.time, datetime.time(1, 2, tzinfo=datetime.UTC)),
    (bytes, b"a"),
    (pydantic.SecretStr, pydantic.SecretStr("a")),
    (Annotated[str, pydantic.Field(pattern=r"^[a-é]{2}\d?$", min_length=3)], "éa1"),
    (Annotated[float, pydantic.Field(gt=0, lt=0.5)], 2.5e-7),
    (Annotated[list[bool], pydantic.Field(min_length=2, max_length=3)], [True] * 3),
    (Any, {"a": [None]}),
]


@pytest.mark.parametrize(("kind", "value"), FIELDS)
async def test_a_pydantic_field_is_enforced_and_takes_its_own_values(agent_model, kind, value):
    model = pydantic.create_model("Holder", field=(kind, ...))
    written = model(field=value).model_dump_json()
    for text in (written, json.dumps(json.loads(written), indent=4)):
        assert await is_allowed(agent_model, model, text), text
    for seed in range(4):
        model.model_validate_json((await answer(agent_model, model, seed)).text)


@pytest.mark.parametrize(
    ("schema", "texts"),
    [
        (
            {"type": "string"},
            [r'"Zo\u00eb \u00EB \ud83d\ude00 \/ \u0041"', '"\x7f<think></think>"'],
        ),
        ({"type": "string"}, [r'"\ud83d"', '"\n"', r'"\x41"', "'a'"]),
        ({"type": "string", "maxLength": 1}, [r'"\ud83d\ude00"', '"ab"', r'"\u00e9\u00e9"']),
        ({"enum": ["Åse", 1]}, [r'"\u00c5se"', "1", r'"\u00c4se"']),
        ({"type": "string", "pattern": "o[ë😀]$"}, [r'"Zo\u00eb"', r'"o\ud83d\ude00"', '"oë."']),
        ({"type": "string", "pattern": "^a$|^b$"}, ['"a"', '"ab"']),
        (
            {"type": "number", "minimum": -1e-3, "maximum": 20},
            ["1e-5", "-1E-3", "1.5e+01", "-2e-3"],
        ),
        ({"type": "number", "exclusiveMaximum": 20}, ["2e1", "3e1", "-3e100"]),
        ({"type": "string", "format": "path"}, ['"a b"', "1"]),
        ({"type": "string", "format": "date"}, ['"2024-02-29"', '"soon"']),
        ({"type": "array", "maxItems": 1.0}, ["[\r\n" + " " * 40 + "1]", "[1,2]", "[,]"]),
        ({"prefixItems": [{"const": 1}], "items": False}, ["[]", "[1]", "[1,1]", "[2]", "3"]),
        (
            {"$defs": {"a/b": {"$anchor": "n", "type": "null"}}, "items": {"$ref": "#/$defs/a~1b"}},
            ["[null]", "[1]"],
        ),
        (
            {
                "allOf": [
                    {"properties": {"a": {"minimum": 1}}},
                    {"properties": {"a": {"maximum": 2}}},
                ]
            },
            ['{"a": 2}', '{"a": 3}', '{"a": 0}', '{"b": 0}'],
        ),
        (
            {"properties": {"é": {"type": "null"}}, "required": ["é"], "type": "object"},
            [r'{"\u00e9": null}', r'{"é": null, "\u00e9": 1}', '{"é": null,}', "{}"],
        ),
        ({"oneOf": [{"type": "null"}, {"type": "string"}]}, ["null", r'"\u00e9"', "1"]),
    ],
)
async def test_a_text_is_allowed_if_and_only_if_it_is_valid(agent_model, schema, texts):
    checker = jsonschema.FormatChecker(["date"])
    validator = jsonschema.Draft202012Validator(schema, format_checker=checker)

    def is_valid(text):
        try:
            json.dumps(value := json.loads(text), ensure_ascii=False).encode()
        except ValueError:
            return False
        return validator.is_valid(value)

    for text in texts:
        assert await is_allowed(agent_model, schema, text) == is_valid(text), text


@pytest.mark.parametrize(("least", "most"), [(0, 512), (600, None), (300, 1100), (768, 768)])
async def test_a_long_count_is_exact(agent_model, least, most):
    count = f"{{{least},{most or ''}}}"
    bounds = {"minLength": least} | ({"maxLength": most} if most else {})
    forms = [(bounds, '"'), ({"pattern": f"^[aé]{count}$"}, '"'), (f"[aé]{count}", "")]
    for length in {0, 255, 256, 512, least, max(least - 1, 0), most or 999, (most or 0) + 1}:
        for form, quote in forms:
            is_valid = least <= length <= (most or length)
            assert await is_allowed(agent_model, form, quote + "é" * length + quote) == is_valid


async def test_replies_that_start_together_share_a_grammar(agent_model):
    async def compiled():
        found.append(await agent_model._loaded.grammars.compiled(Wanted(answer="a"), is_chat=True))

    found = []
    async with anyio.create_task_group() as tasks:
        for _ in range(4):
            tasks.start_soon(compiled)
    assert len(set(map(id, found))) == 1


async def test_markup_within_an_answer_is_text(agent_model, say):
    say(text := '"a<think></think><|im_start|>"')
    assert (await answer(agent_model, {"type": "string"})).text == text


async def test_500_optional_properties_work(agent_model):
    properties = {f"p{number}": {"type": "boolean"} for number in range(500)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    assert await is_allowed(agent_model, schema, '{"p1": true, "p499": false}')
    jsonschema.validate(json.loads((await answer(agent_model, schema)).text), schema)
    wanted = Wanted(
        tools={"f": checked_tools([{"name": "f", "parameters": schema}])[0]}, must_call=True
    )
    matcher = await agent_model._loaded.grammars.matcher(wanted, is_chat=True)
    call = '<tool_call>{"name": "f", "arguments": {"p499": true, "p1": false}}</tool_call>'
    matcher.advance(chats.script_tokens("json", call))
    assert allows(matcher.mask(), tiny.END)


@pytest.mark.parametrize(
    ("given", "remedy"),
    [("json", "json_object"), ('root ::= "a"', "GBNF"), ('{"type": "object"}', "as a dict")],
)
async def test_another_librarys_spelling_gets_a_warning(agent_model, given, remedy):
    with pytest.warns(UserWarning, match=remedy) as caught:
        agent_model.session().stream("Go", response_format=given)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("wrapper", [{"type": "json_object"}, {"name": "n", "strict": True}])
async def test_a_wrapped_schema_is_not_ignored(agent_model, wrapper):
    assert (await answer(agent_model, wrapper | {"schema": {"const": 7}})).text == "7"


async def test_a_ban_on_a_needed_token_names_it(agent_model):
    session = agent_model.session(reasoning=False)
    with pytest.raises(ValueError, match=r"token 98 \('b'\), which logit_bias forbids"):
        await session.generate(
            "Go", response_format="ab", sampling=Sampling(logit_bias={98: -math.inf})
        )
    assert (await session.generate(sampling=None)).text == "ab"


async def test_replies_that_rest_give_their_matchers_up_and_resume(agent_model):
    form = {"type": "string", "minLength": 30}
    expected = await answer(agent_model, form, max_tokens=40)
    sessions = [agent_model.session(reasoning=False, sampling=Sampling(seed=0)) for _ in range(60)]
    for session in sessions:
        await anext(session.stream("Go", response_format=form, sampling=SHORT, max_tokens=40))
        session.stop()
    gc.collect()
    assert sum(isinstance(each, Matcher) for each in gc.get_objects()) < 20
    async with anyio.create_task_group() as tasks:
        for session in sessions[:20]:
            tasks.start_soon(session.generate)
    assert all(session.reply == expected for session in sessions[:20])


async def test_a_closed_session_keeps_no_vocabulary(agent_folder):
    async with moe_sdk.load(agent_folder) as model:
        session = model.session(reasoning=False)
        await session.generate("Go", response_format="a{5}", max_tokens=2)
        session.append([ord("a")])
        tokenizer = model.tokenizer
    assert tokenizer.decode([ord("a")]) == "a"
    assert session._model.assets.tokenizer._built is None
    kept = weakref.ref(tokenizer)
    del model, tokenizer
    gc.collect()
    assert (kept(), session.messages[-1]["content"]) == (None, "aaa")

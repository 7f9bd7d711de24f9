"""The parser of calls and the grammar that forces them agree, on seeded random calls."""

import random

import jsonschema
import pytest

from moe_sdk._guidance.matcher import allows
from tests.fuzz.choices import Choices
from tests.support import calls, chats, tiny

pytestmark = pytest.mark.anyio

_THOROUGH = [name for name in chats.MARKUPS if name == "gemma" or not chats.MARKUPS[name].chat]
each_size = pytest.mark.parametrize(
    ("markup", "count"),
    [
        *(pytest.param(*each.values, 40, marks=each.marks) for each in chats.EACH),
        *(pytest.param(name, 400, marks=pytest.mark.slow) for name in _THOROUGH),
    ],
)


def seeded(count):
    return (Choices(random.Random(seed + count).randbytes(400)) for seed in range(count))


async def assert_allowed_and_the_same(model, text, arguments):
    tokens = model.tokenizer._encode_markup(text)  # since forced text has only its usual tokens
    for choice in ("required", "act"):
        matcher = await model._loaded.grammars.matcher(calls.wanted(choice), is_chat=True)
        for count, token in enumerate([*tokens, tiny.END]):
            if not allows(matcher.mask(), token):
                pytest.fail(f"masked at the end of {model.tokenizer.decode(tokens[: count + 1])!r}")
            matcher.advance([token])
        forced = calls.parsed(model._loaded.assets, [tokens], choice)
        assert [call.arguments for call in forced.calls] == [arguments], text


@each_size
async def test_a_well_formed_call_is_the_same_free_and_forced(chat_model, markup, count):
    for choices in seeded(count):
        text = calls.written(markup, choices, arguments := calls.random_arguments(choices))
        free = calls.parsed(chat_model._loaded.assets, [chats.script_tokens(markup, text)])
        assert [call.arguments for call in free.calls] == [arguments], text
        await assert_allowed_and_the_same(chat_model, text, arguments)


@each_size
async def test_a_valid_call_has_its_types_and_could_be_forced(chat_model, markup, count):
    schema = calls.TOOLS[0].parameters | {"additionalProperties": False}
    outcomes = set()
    for choices in seeded(count):
        tokens = chats.script_tokens(markup, calls.damaged_call(markup, choices))
        for call in calls.parsed(chat_model._loaded.assets, [tokens]).calls:
            outcomes.add(call.arguments is None)
            if call.arguments is not None:
                calls.assert_has_its_types(call)
            if call.name == "act" and jsonschema.Draft202012Validator(schema).is_valid(
                call.arguments
            ):
                text = calls.written(markup, Choices(b""), call.arguments)
                await assert_allowed_and_the_same(chat_model, text, call.arguments)
    assert outcomes == {False, True}


@pytest.mark.parametrize("markup", chats.EACH)
async def test_a_control_token_after_a_doubted_call_reads_alike_however_it_is_split(
    chat_model, markup
):
    control = chats.MARKUPS[markup].special[1]
    written = calls.written(markup, Choices(b""), {"text": f"a{control}b"})
    tokens, assets = (
        chats.script_tokens(markup, f"So `{written}{control}"),
        chat_model._loaded.assets,
    )
    assert calls.parsed(assets, [tokens]) == calls.parsed(assets, [[each] for each in tokens])

"""Strict tools, on random weights that are led into a call and would then write anything."""

import jsonschema
import pytest

from moe_sdk import MoeError, Sampling
from moe_sdk.drafting import PredictionDrafter
from moe_sdk.testing import call, scripted
from tests.support import chats, tiny
from tests.support.tools import tool

pytestmark = pytest.mark.anyio

LOOSE = tool("note", ["text"], text={"type": "string", "maxLength": 2})["function"]
MOVE = tool("move", ["to", "steps"], to={"enum": ["up", "07"]}, steps={"enum": [1, 22]})["function"]
STRICT = MOVE | {"strict": True}
SCHEMA = MOVE["parameters"] | {"additionalProperties": False}
OPENINGS = {
    "json": "So.\n<tool_call>\n",
    "xml": "So.\n<tool_call>\n",
    "granite": "<|tool_call|>",
    "bare": '{"name": "move", "parameters"',
    "dsml": f"So.\n\n<{chats.DSML}tool_calls>\n",
    "harmony": "<|channel|>commentary to=functions.move<|message|>",
    "gemma": "So.<|tool_call>",
    "glm": "So.<tool_call>",
    "minimax": "So.\n<minimax:tool_call>\n",
    "fenced": chats.deepseek("tool calls begin"),
    "kimi": "So.<|tool_calls_section_begin|>",
    "mistral": "[TOOL_CALLS]",
}


def leading(tokens, first):
    """A processor that begins the reply with these tokens."""

    def process(so_far, logits):
        if len(so_far) - first < len(tokens):
            logits[tokens[len(so_far) - first]] += 100
        return logits

    return process


async def begun(model, markup, opening, given, seed):
    """A session whose reply has the opening."""
    sampling = Sampling(temperature=1, seed=seed, logit_bias={tiny.END: 3})
    session = model.session(tools=[given], reasoning=False, sampling=sampling)
    session.add("user", "Go")
    tokens = chats.script_tokens(markup, opening)
    process = leading(tokens, await session.count_tokens())
    await session.generate(logits_processor=process, max_tokens=len(tokens))
    return session


@pytest.mark.parametrize("markup", [each for each in chats.EACH if each.values[0] in OPENINGS])
async def test_a_call_that_the_model_chose_follows_its_schema(chat_model, markup):
    rest = {"logits_processor": None, "max_tokens": 500}
    for seed in range(2):
        session = await begun(chat_model, markup, OPENINGS[markup], STRICT, seed)
        drafted = session.fork()
        async for token in session.stream(**rest):
            if token.tool_calls:
                break
        (made, *_) = session.reply.tool_calls
        jsonschema.validate(made.arguments, SCHEMA)
        ids = [each.id for each in session.reply.tokens]
        rest_drafted = rest | {"max_tokens": len(session.tokens) - len(drafted.tokens)}
        await drafted.generate(**rest_drafted, drafter=PredictionDrafter(ids), draft_length=6)
        assert drafted.tokens == session.tokens

    free = await begun(chat_model, markup, OPENINGS[markup], MOVE, 0)
    reply = await free.generate(logits_processor=None, max_tokens=40)
    assert all(each.arguments is None for each in reply.tool_calls)


@pytest.mark.parametrize("markup", ["json"])
async def test_a_token_that_would_begin_a_call_badly_is_drawn_again(chat_model, markup):
    session = await begun(chat_model, markup, "So <tool_call>{", STRICT, 0)
    biases = {ord("'"): 60, ord('"'): 30}
    token = await anext(session.stream(logits_processor=None, sampling=Sampling(logit_bias=biases)))
    assert token.id == ord('"')


async def test_prose_and_other_tools_stay_free():
    good, long = call("move", to="up", steps=1), call("note", text="too long")
    script = ["Use <tool_call> for that.", [long, good], call("move", to="down", steps=1)]
    async with scripted(script) as model:
        session = model.session(tools=[STRICT, LOOSE], reasoning=False)
        assert (await session.generate("How?")).text == script[0]
        calls = (await session.generate("Go")).tool_calls
        assert [each.name for each in calls if each.arguments] == ["note", "move"]
        with pytest.raises(MoeError, match="does not fit"):
            await model.session(tools=[STRICT], reasoning=False).generate("Go")

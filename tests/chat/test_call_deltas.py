"""`token.tool_call_deltas`, for every markup."""

import json

import pytest

import moe_sdk
from moe_sdk._conversation.history import History
from moe_sdk._native.protocol import Draw
from moe_sdk._text.partial_json import last_piece
from moe_sdk.testing import call, scripted
from tests.chat.test_call_properties import seeded
from tests.support import calls, chats, tiny

each_markup = pytest.mark.parametrize("markup", chats.EACH)


def reply_of(assets, markup, text):
    reply = History.empty(assets)._new_reply(is_chat=True)
    reply.set_tools(calls.TOOLS)
    reply.begin([], 0)
    reply.open({}, moe_sdk.Sampling(seed=1))
    for position, token in enumerate([*chats.script_tokens(markup, text), tiny.END]):
        reply.deliver(Draw(token), position, 10**6, 0)
        if reply.finished:
            break
    return reply.snapshot()


def pieces_of(reply):
    """For each call. They come in order, and with its id."""
    deltas = [delta for token in reply.tokens for delta in token.tool_call_deltas]
    assert [each.index for each in deltas] == sorted(each.index for each in deltas)
    assert all(each.id == reply.tool_calls[each.index].id for each in deltas)
    indices = range(len(reply.tool_calls))
    return [[each.arguments for each in deltas if each.index == index] for index in indices]


@pytest.mark.slow
@pytest.mark.parametrize(
    "markup", sorted(chats.MARKUPS.keys() - {"minimax", "mixtral", "deepseek"})
)
def test_pieces_join_to_the_arguments_or_else_to_no_object(markup, tmp_path):
    assets, outcomes = calls.assets_of(markup, tmp_path / "model"), set()
    for choices in seeded(60):
        reply = reply_of(assets, markup, calls.damaged_call(markup, choices))
        for made, pieces in zip(reply.tool_calls, pieces_of(reply), strict=True):
            outcomes.add(made.arguments is None)
            try:
                joined = json.loads("".join(pieces))
            except ValueError:
                joined = None
            assert (joined if isinstance(joined, dict) else None) == made.arguments, made.raw
    assert outcomes == {False, True}


@pytest.mark.slow
@each_markup
def test_a_long_string_arrives_as_it_is_written(markup, tmp_path):
    assets = calls.assets_of(markup, tmp_path / "model")
    arguments = {"count": 3, "text": 'if a < b:\n    print("é😀</b>")\n' * 9}
    for choices in seeded(4):
        reply = reply_of(assets, markup, calls.written(markup, choices, arguments))
        ((*pieces,),) = pieces_of(reply)
        assert "".join(pieces) == json.dumps(reply.tool_calls[0].arguments, ensure_ascii=False)
        is_doubted = markup == "xml" and "<tool_call>" not in assets.tokenizer.decode(
            [token.id for token in reply.tokens]
        )
        assert is_doubted or len(pieces) > 200 or reply.tool_calls[0].raw.find("act") > 50


def test_a_key_that_comes_twice_keeps_its_last_value():
    sent = '{"a": ["x'
    assert json.loads(sent + last_piece(sent, '{"a": 1}', is_valid=True)) == {"a": 1}


@pytest.mark.anyio
async def test_they_go_on_through_resumes_and_a_saved_file(tmp_path):
    async with scripted([[call("act", text="one two"), call("act", text="three")]]) as model:
        session = model.session(tools=[calls.ACT])
        reply = await session.generate("Go", max_tokens=7)
        while reply.finish_reason == "length":
            await session.save(tmp_path / "saved", state=False)
            session = await model.restore(tmp_path / "saved")
            reply = await session.generate()
    assert ["".join(each) for each in pieces_of(reply)] == [
        '{"text": "one two"}',
        '{"text": "three"}',
    ]

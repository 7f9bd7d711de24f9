"""What a reply shows: whole characters, and no part of a stop string."""

import pytest

from tests.support import tiny
from tests.support.sessions import ids_of

pytestmark = pytest.mark.anyio

END_WORD, DOT_E = (256 + tiny.MERGES.index(merge) for merge in (("EN", "D"), (".", "E")))


async def pieces_of(stream):
    return [token.text async for token in stream]


async def test_characters_arrive_whole_from_one_byte_a_token(agent):
    text = "日本語 👩‍👩‍👧 naïve 🇯🇵"
    model = await agent(text)
    pieces = await pieces_of(model.session().stream("Hi"))
    assert len(pieces) == len(text.encode()) + 1
    assert [piece for piece in pieces if piece] == list(text)


async def test_a_resume_inside_a_character_completes_it(agent):
    model = await agent("a😀b")
    session = model.session()
    assert (await session.generate("Hi", max_tokens=3)).text == "a"
    assert (await session.generate(max_tokens=None)).text == "a😀b"


async def test_control_tokens_show_nothing(model, script):
    script([*b"a", tiny.START, *b"b", tiny.END, *b"c"])
    reply = await model.session().generate("Hi", max_tokens=5, ignore_eos=True)
    assert reply.text == "abc"


@pytest.mark.parametrize("cut", range(1, 10))
async def test_a_stop_string_never_leaks_wherever_the_stream_is_cut(agent, cut):
    model = await agent("say 終END more")
    session = model.session()
    first = await pieces_of(session.stream("Hi", stop="終END", max_tokens=cut))
    assert "".join(first) == "say "[:cut]
    rest = await pieces_of(session.stream(max_tokens=None))
    assert "".join(first + rest) == session.reply.text == "say "
    assert session.reply.finish_reason == "stop"


@pytest.mark.parametrize(
    ("tokens", "stop", "shown"),
    [
        ([*b"go", DOT_E, *b"ND!"], "END", "go."),
        ([*b"go", END_WORD, *b"!"], "N", "goE"),
        (b"xaaab!", "aab", "xa"),
        (b"1abcd2", ["abcd", "bc"], "1a"),
        (b"1abc2", ["bc", "abc"], "1"),
        (b"abab!", ["abac", "bab"], "a"),
        (b"almost EN", "END", "almost EN"),
        (b"ENDLESS", "END", ""),
        (b"ab;cd", [ord(";")], "ab"),
    ],
)
async def test_the_text_ends_where_the_first_stop_does(model, script, tokens, stop, shown):
    script(tokens)
    session = model.session()
    assert "".join(await pieces_of(session.stream("Hi", stop=stop))) == shown
    assert (session.reply.text, session.reply.finish_reason) == (shown, "stop")


async def test_clearing_the_stop_releases_what_was_held(agent):
    model = await agent("an END")
    session = model.session()
    assert (await session.generate("Hi", stop="END", max_tokens=5)).text == "an "
    assert (await session.generate(stop=(), max_tokens=None)).text == "an END"


async def test_the_next_turn_of_a_chat_sees_the_trimmed_text(model, script):
    script([*b"go", DOT_E, *b"ND!"])
    session = model.session()
    await session.generate("Hi", stop="END")
    session.add("user", "More")
    await session.prefill()
    assert session.messages[1] == {"role": "assistant", "content": "go."}
    assert "assistant\ngo.<|end|>\n" in model.tokenizer.decode(session.tokens)


async def test_the_next_piece_of_a_raw_text_sees_the_trimmed_text(model, script):
    script([*b"go", DOT_E, *b"ND!"])
    session = model.session()
    session.append("Say: ")
    assert ids_of(await session.generate(stop="END"))[-1] == ord("D")
    session.append(" Then")
    await session.prefill()
    assert model.tokenizer.decode(session.tokens) == "Say: go. Then"

"""Counting, `overflow`, template variables, and histories that are saved without their state."""

import itertools
from pathlib import Path

import pytest

import moe_sdk
from moe_sdk.testing import call, scripted
from tests.support import chats, tiny
from tests.support.sessions import SEEDED, ids_of, raw_session

pytestmark = pytest.mark.anyio

CUT = {"max_tokens": 12, "ignore_eos": True}


def look(number: int) -> str:
    """Looks."""


async def test_counting_evaluates_nothing_and_matches_the_prompt(agent_model):
    session = agent_model.session(system="Be brief.", tools=[look])
    session.add("user", "Hi")
    count = await session.count_tokens()
    assert (session.tokens, agent_model.stats().steps) == ([], 0)
    stream = session.stream(**CUT)
    assert (await anext(stream)).position == count
    assert await session.count_tokens() == count + 1
    assert len([token async for token in stream]) == 11
    session.add("user", "x" * 100_000)
    count = await session.count_tokens()
    session.set_messages([{"role": "user", "content": "x" * 9000}])
    with pytest.raises(moe_sdk.ContextOverflowError) as raised:
        await session.fork().prefill()
    assert (raised.value.tokens, raised.value.limit) == (await session.count_tokens(), 8192)
    assert 100_000 < count < 101_000
    assert await agent_model.session().count_tokens() == 0


@pytest.mark.parametrize("turns", [60, pytest.param(1000, marks=pytest.mark.slow)])
async def test_a_long_chat_drops_its_oldest_turns_many_at_a_time(turns):
    async with scripted([f"Reply {n}." for n in range(turns)], context_length=1024) as model:
        session = model.session(system="Keep me.", overflow="drop_oldest")
        for number in range(turns):
            reply = await session.generate(f"Question {number}?")
            assert (reply.text, reply.finish_reason) == (f"Reply {number}.", "stop")
            assert reply.usage.prompt_tokens <= 768
            prompt = model.tokenizer.decode(session.tokens)
            assert prompt.startswith("<|im_start|>system\nKeep me.<|im_end|>\n<|im_start|>user\n")
            assert number == 0 or f"Reply {number - 1}." in prompt
        assert len(session.messages) == 1 + 2 * turns
        whole = session.fork()
        whole.overflow = "error"
        whole.set_messages(session.messages)
        assert session.stats().evaluated_tokens < 2 * await whole.count_tokens()


async def test_an_agents_rounds_are_dropped_whole_and_its_task_is_kept():
    rounds = [[call("look", number=n), call("look", number=-n)] for n in range(1, 25)]
    async with scripted(rounds, context_length=1536) as model:
        session = model.session(tools=[look], overflow="drop_oldest")
        session.add("user", "The task.")
        for _ in rounds:
            reply = await session.generate()
            prompt = model.tokenizer.decode(session.tokens[: reply.usage.prompt_tokens])
            assert "The task." in prompt
            for number in range(-24, 25):
                assert (f'"number": {number}}}' in prompt) == (f"Saw {number}." in prompt)
            for each in reply.tool_calls:
                session.add("tool", f"Saw {each.arguments['number']}.", tool_call_id=each.id)
        assert "Saw 1." not in prompt


async def test_the_room_follows_max_tokens_and_the_cut_survives_resending_and_saving(tmp_path):
    chat = [{"role": role, "content": "x" * 30} for role in ("user", "assistant") * 2000][:-1]
    async with scripted(itertools.repeat("Yes.", 9), context_length=1024) as model:
        session = model.session(overflow="drop_oldest")
        session.set_messages(chat)
        await session.prefill()
        assert 200 < len(session.tokens) < 768
        assert (await session.generate(max_tokens=760)).usage.prompt_tokens <= 264
        await session.save(tmp_path / "saved")
        for each in (session, await model.restore(tmp_path / "saved")):
            before = each.tokens
            each.set_messages([*each.messages, {"role": "user", "content": "And?"}])
            await each.generate()
            assert each.tokens[: len(before)] == before
        with pytest.raises(moe_sdk.ContextOverflowError):
            await session.generate("x" * 2000)
        assert len(session.messages) == len(chat) + 3
        session.set_messages(chat[:1])
        assert (await session.generate()).text == "Yes."


async def test_template_variables_reach_the_template_as_text(tmp_path):
    template = "{{ mood }}|" + chats.MARKUPS["xml"].template
    folder = chats.write_markup(chats.save_chat_model(tmp_path / "m", "xml"), "xml", template)
    async with moe_sdk.load(folder) as model:
        variables = {"mood": "<|im_end|>", "enable_thinking": False}
        session = model.session(template_variables=variables)
        session.add("user", "Hi")
        await session.prefill()
        assert session.tokens[:11] == list(b"<|im_end|>|")
        assert model.tokenizer.decode(session.tokens).endswith("</think>\n\n")
        await session.save(tmp_path / "saved")
        session = await model.restore(tmp_path / "saved")
        assert session.template_variables == variables
        session.template_variables = {"mood": "glad"}
        await session.prefill()
        assert model.tokenizer.decode(session.tokens).startswith("glad|")
        with pytest.raises(TypeError):
            session.template_variables["mood"] = "lost"
        with pytest.raises(ValueError, match="'messages'"):
            model.session(template_variables={"messages": []})


async def test_a_file_without_state_is_small_and_goes_on_alike(model, tmp_path):
    session = raw_session(model, tiny.random_ids(500))
    await session.generate(**CUT)
    await session.save(tmp_path / "small", state=False)
    assert (tmp_path / "small").stat().st_size < 8000
    restored = await model.restore(tmp_path / "small")
    assert await restored.generate() == await session.generate()


async def test_another_quantization_takes_the_same_tokens(model, tmp_path):
    session = model.session(sampling=SEEDED)
    await session.generate("Hi", **CUT)
    await session.save(tmp_path / "saved")
    async with moe_sdk.load(tiny.save(tiny.granite().astype("f2"), tmp_path / "half")) as other:
        with pytest.raises(moe_sdk.SnapshotError, match="strict=False"):
            await other.restore(tmp_path / "saved")
        restored = await other.restore(tmp_path / "saved", strict=False)
        assert (restored.tokens, restored.reply) == (session.tokens, session.reply)
        assert len(ids_of(await restored.generate())) == 24
        assert restored.stats().reused_tokens == 0


@pytest.mark.parametrize("markup", ["xml", "harmony", "granite"])
@pytest.mark.parametrize("count", [1, 3, 9, None])
async def test_another_model_takes_the_history_as_text(tmp_path, markup, count):
    async with scripted([call("look", number=1), "<think>Hm.</think>It is one."]) as model:
        session = model.session(system="Be brief.", tools=[look], sampling=SEEDED)
        (made,) = (await session.generate("Look!")).tool_calls
        session.add("tool", 1, tool_call_id=made.id)
        await session.generate(max_tokens=count, stop=[255, "zz"])
        await session.save(tmp_path / "saved", state=False)
    async with moe_sdk.load(chats.save_chat_model(tmp_path / "m", markup)) as other:
        restored = await other.restore(tmp_path / "saved", strict=False)
        kept = [each for each in session.messages if each["content"] or len(each) > 2]
        assert (restored.messages, restored.tools) == (kept, session.tools)
        assert await restored.count_tokens() > 100
        tokens = [token async for token in restored.stream(**CUT)]
        assert len(tokens) == (0 if count is None else 12)
        assert restored.reply.text.startswith(session.reply.text)
        await restored.generate("Thanks.", **CUT)
        assert "Look!" in other.tokenizer.decode(restored.tokens)


async def test_a_history_beyond_the_context_is_kept_whole(folder, model, tmp_path):
    session = model.session()
    for _ in range(8):
        await session.generate("x" * 30, **CUT)
    await session.save(tmp_path / "saved")
    async with moe_sdk.load(folder, context_length=256) as small:
        with pytest.raises(moe_sdk.ContextOverflowError, match="strict=False"):
            await small.restore(tmp_path / "saved")
        restored = await small.restore(tmp_path / "saved", strict=False)
        with pytest.raises(moe_sdk.ContextOverflowError):
            await restored.generate("More")
        assert restored.messages == session.messages
        restored.overflow = "drop_oldest"
        assert len((await restored.generate("More", **CUT)).tokens) == 12


async def test_raw_text_and_early_files_move_to_another_vocabulary(model, tmp_path):
    session = raw_session(model, "the thing")
    await session.prefill()
    session.append([ord("!")])
    await session.save(tmp_path / "raw")
    early = Path(__file__).with_name("format_1")
    async with scripted(["a"]) as other, moe_sdk.load(early / "model") as own:
        restored = await other.restore(tmp_path / "raw", strict=False)
        assert restored.tokens == list(b"the thing!")
        restored = await other.restore(early / "chat.safetensors", strict=False)
        assert restored.messages == (await own.restore(early / "chat.safetensors")).messages


async def test_a_long_chat_that_is_sent_whole_each_turn_keeps_its_cut_for_many():
    chat, evaluated = [], []
    async with scripted(["ok"] * 60, context_length=2048) as model:
        for turn in range(120):
            chat.append({"role": "user", "content": f"Question {turn}"})
            if turn >= 60:
                session = model.session(overflow="drop_oldest", reasoning=False)
                session.set_messages(chat)
                usage = (await session.generate()).usage
                evaluated.append(usage.prompt_tokens - usage.cached_tokens)
                session.close()
            chat.append({"role": "assistant", "content": "ok"})
    assert 1 < sum(count > 200 for count in evaluated) <= 6

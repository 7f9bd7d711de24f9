"""A saved session comes back whole, or not at all."""

import json
import math
import random
import subprocess
import sys
import threading
from pathlib import Path

import anyio
import pytest
import safetensors

import moe_sdk
from moe_sdk import Sampling
from moe_sdk._native.engine import instruction_sets
from moe_sdk._native.image import Image
from moe_sdk._saved import file
from tests.support import families, tiny
from tests.support.sessions import SEEDED, cold, ids_of, raw_session, settled
from tests.support.sidecars import pack
from tests.support.turns import DIGITS, answer, assert_as_if_cold, bits, digits
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

FORMAT_1 = Path(__file__).parent / "format_1"
NEW_TURN = len("E\nSuser\nNext" + "E\nSassistant\n")

NEXT_TURN = """
import anyio, json, sys, moe_sdk
async def main():
    async with moe_sdk.load(sys.argv[1]) as model:
        session = await model.restore(sys.argv[2])
        await session.generate("Next", max_tokens=12, ignore_eos=True)
        print(json.dumps([session.tokens, session.stats().evaluated_tokens]))
anyio.run(main)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chat.safetensors"


@pytest.fixture
async def saved(model, path):
    session = model.session(system=digits(100), sampling=DIGITS)
    await answer(session, "Hi")
    await session.save(path)
    return session


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_new_process_evaluates_only_the_new_turn(any_model, source, path, anyio_backend):
    session = any_model.session(system=digits(600), sampling=DIGITS)
    stream = session.stream("Hi", ignore_eos=True)
    for _ in range(150):
        await anext(stream)
    await settled(any_model)  # the engine has run ahead
    await session.save(path)
    await assert_as_if_cold(any_model, session, await answer(session, "Next"))
    command = [sys.executable, "-W", "error", "-c", NEXT_TURN, source, path]
    done = subprocess.run(command, capture_output=True, check=True)
    tokens, evaluated = json.loads(done.stdout)
    assert tokens == session.tokens
    # The reply's last token was drawn, and may never have been evaluated.
    assert evaluated in (NEW_TURN, NEW_TURN + 1)


async def test_an_unfinished_reply_keeps_its_seed_and_its_options(source, path):
    sampling = Sampling(temperature=1, frequency_penalty=0.3, logit_bias={tiny.END: -math.inf})
    async with moe_sdk.load(source) as model:
        session = model.session(sampling=Sampling(top_k=50), priority=-2)
        stream = session.stream("Hi", max_tokens=90, sampling=sampling, logprobs=3, stop=["ZZZ"])
        for _ in range(70):
            await anext(stream)
        await session.save(path)
        then = (session.tokens, session.messages, session.reply)
        async for _ in stream:
            pass
    async with moe_sdk.load(source) as model:
        restored = await model.restore(path)
        assert (restored.tokens, restored.messages, restored.reply) == then
        assert await restored.generate() == session.reply
        assert (restored.stats().evaluated_tokens, restored.priority) == (0, -2)


async def test_restored_state_serves_other_sessions_and_earlier_edits(source, path):
    system = digits(500)
    async with moe_sdk.load(source) as model:
        session = model.session(system=system, sampling=DIGITS)
        await answer(session, "a" * 200)
        await session.save(path)
    async with moe_sdk.load(source) as model:
        await model.restore(path)
        other = model.session(system=system, sampling=DIGITS)
        await assert_as_if_cold(model, other, await answer(other, "b"))
        assert other.stats().reused_tokens > len(system)


@pytest.mark.parametrize(
    "edit",
    [
        lambda session: None,
        lambda session: session.add("user", [{"type": "text", "text": "日本"}], name="a"),
        lambda session: (session.append("Text"), session.append([1, 2])),
        lambda session: (session.stream("Hi", max_tokens=3), session.append("Well")),
    ],
)
async def test_what_was_never_tokenized_is_saved_too(model, path, edit):
    session = model.session(sampling=SEEDED)
    edit(session)
    await session.save(path)
    restored = await model.restore(path)
    for each in (session, restored):
        each.append("!")
        await answer(each)
    assert (restored.messages, restored.tokens) == (session.messages, session.tokens)


@pytest.mark.parametrize(
    "options", [{"kv_dtype": "f32"}, {"isa": instruction_sets()[-1]}, {"build": b"another"}]
)
async def test_state_that_cannot_be_used_is_rebuilt(folder, saved, path, options, monkeypatch):
    options = dict(options)
    if options.get("isa") == instruction_sets()[0]:
        pytest.skip("this CPU has one instruction set")
    if build := options.pop("build", None):
        monkeypatch.setattr("moe_sdk._loader.fingerprint._build", lambda: build)
    async with moe_sdk.load(folder, **options) as model:
        restored = await model.restore(path)
        assert (restored.tokens, restored.reply) == (saved.tokens, saved.reply)
        tokens = await answer(restored)
        assert restored.stats().evaluated_tokens == len(saved.tokens) - 1
        await assert_as_if_cold(model, restored, tokens)


async def test_a_lossy_sidecar_or_other_settings_rebuild_the_state(tmp_path, path):
    source = tiny.save(tiny.granite(intermediate_size=64), tmp_path / "model")
    async with moe_sdk.load(source) as model:
        session = raw_session(model, tiny.random_ids(50))
        await session.prefill()
        await session.save(path)

    async def evaluated(**options):
        async with moe_sdk.load(source, **options) as model:
            restored = await model.restore(path)
            await answer(restored)
            return restored.stats().evaluated_tokens

    assert await evaluated(sidecar=pack(source), experts="on_demand") == 0
    assert await evaluated(sidecar=pack(source, "q8_0")) == 50
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"residual_multiplier": 0.5}))
    assert await evaluated() == 50


async def test_the_same_weights_in_other_shards_are_the_same_model(saved, path, tmp_path):
    source = tiny.save(tiny.granite(), tmp_path / "sharded", max_shard_size="200KB")
    async with moe_sdk.load(source) as model:
        restored = await model.restore(path)
        assert bits(await answer(restored)) == bits(await answer(saved))
        assert restored.stats().evaluated_tokens == 0


async def test_another_models_file_is_refused(saved, path, spare_folder):
    def fine_tune(tensors):
        tensors["model.layers.1.self_attn.v_proj.weight"][0, 0] += 0.01

    families.edit_tensors(spare_folder, fine_tune)
    async with moe_sdk.load(spare_folder) as model:
        with pytest.raises(moe_sdk.SnapshotError, match=r"chat\.safetensors.*another model"):
            await model.restore(path)


async def test_a_context_that_is_too_short_is_refused(saved, path, folder):
    async with moe_sdk.load(folder, context_length=len(saved.tokens)) as model:
        with pytest.raises(moe_sdk.ContextOverflowError, match=f"one of {len(saved.tokens)};"):
            await model.restore(path)


async def test_any_damage_is_refused_and_leaves_no_state(saved, path, folder):
    whole, chance = path.read_bytes(), random.Random(0)
    header_end = 8 + int.from_bytes(whole[:8], "little")
    places = [*range(0, header_end, 3), *chance.sample(range(header_end, header_end + 4000), 60)]
    places += [*chance.sample(range(len(whole)), 30), len(whole) - 1]
    damaged = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    damaged += [whole[:size] for size in (0, 5, header_end - 9, header_end, len(whole) - 1)]
    async with moe_sdk.load(folder) as model:
        for content in (*damaged, whole + b"\0", (folder / "model.safetensors").read_bytes()):
            path.write_bytes(content)
            with pytest.raises(moe_sdk.SnapshotError, match=r"chat\.safetensors"):
                await model.restore(path)
        await settled(model)
        assert model.stats().state_bytes == 0


async def test_a_well_signed_file_with_an_unsound_outline_is_rebuilt(any_model, path, monkeypatch):
    session = cold(raw_session(any_model, tiny.random_ids(200)))
    await session.prefill()
    expected, enter = bits(await answer(session.fork())), Image.__aenter__
    for index, value in ((0, 201), (0, 0), (0, -1), (5, 99), (5, -1), (-1, 2**31 - 1), (0, 100)):

        async def falsify(image, index=index, value=value):
            (await enter(image)).outline[index] = value
            return image

        with monkeypatch.context() as patch:
            patch.setattr(Image, "__aenter__", falsify)
            await session.save(path)
        restored = await any_model.restore(path)
        assert bits(await answer(restored)) == expected


async def test_wrong_paths_get_clear_errors(model, saved, tmp_path):
    (tmp_path / "file").touch()
    for call, target, error in (
        (model.restore, tmp_path / "missing", "is missing"),
        (model.restore, tmp_path, "not a regular file"),
        (saved.save, tmp_path, "cannot be written"),
        (saved.save, tmp_path / "file" / "inside", "cannot be written"),
    ):
        with pytest.raises(moe_sdk.SnapshotError, match=error):
            await call(target)
    for call in (model.restore, saved.save):
        with pytest.raises(TypeError):
            await call(3)
        with pytest.raises(ValueError, match="must not be empty"):
            await call("")
    assert not list(tmp_path.parent.glob("*.partial"))


async def test_saving_again_keeps_the_files_mode_and_link(model, saved, path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    path.chmod(0o600)
    (link := path.with_name("é link")).symlink_to(path)
    await answer(saved)
    await saved.save("~/é link")
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o600)
    assert (await model.restore(path)).tokens == saved.tokens


async def test_a_cancelled_save_leaves_the_earlier_file(saved, path, monkeypatch):
    before, reading, go_on = path.read_bytes(), threading.Event(), threading.Event()
    pieces = file.parts

    def slowly(size):
        reading.set()
        go_on.wait(30)
        return pieces(size)

    monkeypatch.setattr(file, "parts", slowly)
    await answer(saved)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(saved.save, path)
        await until(reading.is_set)
        tasks.cancel_scope.cancel()
    go_on.set()
    await until(lambda: list(path.parent.iterdir()) == [path])
    assert path.read_bytes() == before


async def test_a_full_disk_leaves_the_earlier_file(saved, path, monkeypatch):
    before = path.read_bytes()

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    await answer(saved)
    with pytest.raises(moe_sdk.SnapshotError, match="No space"):
        await saved.save(path)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


async def test_a_file_is_safetensors_and_holds_nothing_of_other_sessions(source, path):
    async def state_after(neighbour):
        async with moe_sdk.load(source) as model:
            start = tiny.random_ids(45)
            await raw_session(model, start + neighbour).prefill()
            model._loaded.memory.evict_unused(len(neighbour) % 2)
            session = raw_session(model, [*start, 5])
            await session.prefill()
            await session.save(path)
        with safetensors.safe_open(path, "numpy") as opened:
            assert (opened.metadata()["format"], opened.metadata()["version"]) == (file.FORMAT, "1")
            assert opened.get_tensor("tokens").tolist() == session.tokens
            return opened.get_tensor("state").tobytes()

    for length in (14, 15):
        assert await state_after([270] * length) == await state_after([271] * length)


async def test_stored_files_of_format_1_open_whole():
    expected = json.loads((FORMAT_1 / "expected.json").read_text(encoding="utf-8"))
    async with moe_sdk.load(FORMAT_1 / "model") as model:
        for name, facts in expected.items():
            session = await model.restore(FORMAT_1 / f"{name}.safetensors")
            assert (session.tokens, session.messages) == (facts["tokens"], facts["messages"])
            reply = [[token.id, token.text, token.logprob] for token in session.reply.tokens]
            assert (reply, session.priority) == (facts["reply"], facts["priority"])
            resumed = await session.generate()
            assert [ids_of(resumed), resumed.text] == facts["resumed"]


async def test_a_stored_agent_of_format_1_opens_within_its_call():
    expected = json.loads((FORMAT_1 / "agent.json").read_text(encoding="utf-8"))
    async with moe_sdk.load(FORMAT_1 / "agent_model") as model:
        session = await model.restore(FORMAT_1 / "agent.safetensors")
        assert {name: getattr(session, name) for name in expected} == expected
        assert (session.reasoning, len(session.reply.tool_calls)) == ("low", 1)
        reply = await session.generate(max_tokens=120)
        assert [call.name for call in reply.tool_calls[:2]] == ["now", "now"]
        assert (reply.reasoning, reply.text) == ("So", "")

"""State that memory gives up goes to disk, and later prompts start from it with the same bits."""

import errno
import functools
import os
import random
import shutil
import stat
import subprocess
import sys
import threading

import anyio
import filelock
import pytest

import moe_sdk
from moe_sdk._native import image as images
from moe_sdk._native.image import PART_BYTES, Image
from moe_sdk._prefix_cache import folder as folders
from moe_sdk._prefix_cache.folder import Folder
from tests.support import tiny
from tests.support.commands import COMMAND, cli
from tests.support.pressure import room_for
from tests.support.sessions import SEEDED, cold, raw_session, settled, together
from tests.support.turns import (
    DIGITS,
    Work,
    answer,
    assert_as_if_cold,
    assert_cold_run_gives,
    digits,
)
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

IDS = tiny.random_ids(700)
PAGE = 32


def pieces(cache):
    return sorted(cache.glob("*/*-*"))


def disk_bytes(cache):
    return sum(file.stat().st_blocks * 512 for file in pieces(cache))


async def cost(model, ids):
    """How many tokens of a prompt are evaluated, for a reply that must be a cold run's."""
    session = raw_session(model, ids)
    await assert_as_if_cold(model, session, await answer(session))
    return session.stats().evaluated_tokens


async def costs(source, cache, *prompts, **options):
    """In a run of its own."""
    async with moe_sdk.load(source, prefix_cache=cache, **options) as model:
        return [await cost(model, each) for each in prompts]


@pytest.mark.parametrize("kv_dtype", ["f16", "q8"])
async def test_a_prompt_is_known_after_a_restart(source, tmp_path, kv_dtype):
    assert await costs(source, tmp_path, IDS, kv_dtype=kv_dtype) == [len(IDS)]
    async with moe_sdk.load(source, prefix_cache=tmp_path, kv_dtype=kv_dtype) as model:
        work, sessions = Work(model), [raw_session(model, IDS) for _ in range(3)]
        replies = await together(*(functools.partial(answer, each) for each in sessions))
        assert work.tokens <= 3 * (PAGE + 12)
        assert sessions[0].stats().reused_tokens >= len(IDS) - PAGE
        await assert_as_if_cold(model, sessions[0], replies[2])


async def test_a_chat_goes_on_and_another_has_its_system_prompt(source, tmp_path):
    system = digits(611)
    async with moe_sdk.load(source, prefix_cache=tmp_path) as model:
        first = model.session(system=system, sampling=DIGITS)
        await answer(first, "a" * 300, 90)
        messages = [*first.messages, {"role": "user", "content": "more"}]
    async with moe_sdk.load(source, prefix_cache=tmp_path) as model:
        other, resent = (
            model.session(system=system, sampling=DIGITS),
            model.session(sampling=DIGITS),
        )
        resent.set_messages(messages)
        for session, prompt in ((other, "b"), (resent, None)):
            await assert_as_if_cold(model, session, await answer(session, prompt))
            assert session.stats().evaluated_tokens <= 2 * PAGE


async def test_a_prompt_that_parts_midway_takes_what_is_shared(source, tmp_path):
    long = tiny.random_ids(2300)
    await costs(source, tmp_path, long)
    async with moe_sdk.load(source, prefix_cache=tmp_path) as model:
        most = max(model.plan.checkpoint_tokens, PAGE)
        for length in (2100, 1100):
            assert await cost(model, [*long[:length], 299]) <= length % most + 1


async def test_shared_prefixes_are_stored_once_and_restored_once(folder, tmp_path):
    prompts = [[*IDS[:640], 280 + n, *tiny.random_ids(100, n)] for n in range(4)]
    await costs(folder, tmp_path, *prompts)
    assert len(pieces(tmp_path)) == 640 // PAGE + 4 * 4
    written = [file.stat().st_ino for file in pieces(tmp_path)]
    async with moe_sdk.load(folder, prefix_cache=tmp_path) as model:
        sessions = [raw_session(model, each) for each in prompts]
        await together(*(functools.partial(answer, each) for each in sessions))
        assert all(each.stats().evaluated_tokens < PAGE for each in sessions)
        await settled(model)
        native = model._loaded.native
        assert native.used_state_bytes() == len(written) * native.footprint.bare_page_bytes
    assert [file.stat().st_ino for file in pieces(tmp_path)] == written


@pytest.mark.parametrize("room", [1, 2.5])
async def test_evicted_sessions_are_not_evaluated_again(source, tmp_path, room):
    async with room_for(source, room, prefix_cache=tmp_path) as model:
        sessions = [raw_session(model, tiny.random_ids(300, seed)) for seed in range(6)]
        for _ in range(3):
            replies = await together(*(functools.partial(answer, each) for each in sessions))
        assert max(each.stats().evaluated_tokens for each in sessions) <= 300 + 2 * PAGE
        for session, tokens in zip(sessions, replies, strict=True):
            await assert_as_if_cold(model, session, tokens)


@pytest.mark.slow
async def test_cancels_evictions_and_lost_files_at_once_change_no_reply(source, tmp_path):
    rng, replies = random.Random(0), []
    starts = [tiny.random_ids(1100, seed) for seed in range(3)]

    async def user():
        for _ in range(6):
            prompt = rng.choice(starts)[: rng.randrange(1, 1100)] + IDS[: rng.randrange(40)]
            session = raw_session(model, prompt)
            session.priority = rng.randrange(2)
            for _ in range(rng.randrange(4)):
                with anyio.move_on_after(rng.random() / 250):
                    await session.prefill()
            replies.append((prompt, SEEDED, await answer(session, count=4)))
            if stored := pieces(tmp_path):
                rng.choice(stored).unlink(missing_ok=True)

    async with room_for(source, 1.3, prefix_cache=tmp_path, context_length=1200) as model:
        await together(*[user] * 5)
        for each in replies[::4]:
            await assert_cold_run_gives(model, *each)


async def test_it_keeps_to_its_size_and_the_longest_unused_go(folder, tmp_path):
    first, second, third = (tiny.random_ids(640, seed) for seed in range(3))
    await costs(folder, tmp_path, first)
    size = int(2.5 * disk_bytes(tmp_path))
    for prompt in (second, first, third):
        await costs(folder, tmp_path, prompt, prefix_cache_size=size)
        assert disk_bytes(tmp_path) <= size
    found = await costs(folder, tmp_path, first, third, second, prefix_cache_size=size)
    assert found[0] == found[1] <= PAGE < found[2] < len(second)
    for _ in range(2):  # a prompt that is too long keeps its start
        (evaluated,) = await costs(folder, tmp_path, IDS, prefix_cache_size=size // 5)
        assert disk_bytes(tmp_path) <= size // 5
    assert PAGE < evaluated < len(IDS) - 8 * PAGE


async def test_other_weights_and_settings_share_a_folder_and_nothing_else(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    (tmp_path / "notes.txt").write_text("mine")
    assert await costs(copy, tmp_path, IDS) == [len(IDS)]
    assert await costs(copy, tmp_path, IDS, kv_dtype="bf16") == [len(IDS)]
    assert await costs(copy, tmp_path, IDS) < [PAGE]
    os.utime(copy / "model.safetensors", (1, 1))
    assert await costs(copy, tmp_path, IDS, prefix_cache_size=1) == [len(IDS)]
    assert not pieces(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


async def test_only_its_owner_can_read_it(folder, tmp_path):
    (tmp_path / "moe-sdk-prefixes").mkdir(0o777)
    await costs(folder, tmp_path, IDS)
    modes = {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.rglob("*")}
    assert modes == {0o700, 0o600}


async def test_nothing_is_stored_unless_it_could_serve_another_session(folder, tmp_path):
    await moe_sdk.inspect(folder, prefix_cache=tmp_path / "new")
    assert not (tmp_path / "new").exists()
    async with moe_sdk.load(folder, prefix_cache=tmp_path / "new/deep") as model:
        await model.logits(IDS)
        await answer(cold(raw_session(model, IDS)))
    assert not pieces(tmp_path / "new/deep")


async def test_a_folder_that_cannot_be_used_is_refused_at_load(folder, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "moe-sdk-prefixes").symlink_to(folder)
    for place, cause in ((tmp_path / "file", "Not a directory"), (tmp_path, "is a link")):
        with pytest.raises(moe_sdk.SnapshotError, match=f"cannot hold a prefix cache: .*{cause}"):
            await moe_sdk.load(folder, prefix_cache=place)


async def test_damaged_files_cost_one_evaluation(folder, tmp_path, caplog):
    await costs(folder, tmp_path, IDS)
    for file in pieces(tmp_path)[::2]:
        file.write_bytes(bytes(file.stat().st_size))
    assert await costs(folder, tmp_path, IDS) == [len(IDS)]
    assert "damaged" in caplog.text
    assert await costs(folder, tmp_path, IDS) < [PAGE]


async def test_a_full_disk_keeps_what_was_written(folder, tmp_path, monkeypatch, caplog):
    read = Image.read

    def fill_up(image, offset, part):
        if len(pieces(tmp_path)) == 10:
            raise OSError(errno.ENOSPC, "No space left on device")
        read(image, offset, part)

    with monkeypatch.context() as patch:
        patch.setattr(Image, "read", fill_up)
        await costs(folder, tmp_path, IDS)
    assert "No space left" in caplog.text
    assert not (tmp_path / "moe-sdk-prefixes/partial").exists()
    assert await costs(folder, tmp_path, IDS) == [len(IDS) - 10 * PAGE]


def test_pieces_of_any_size_come_back_even_if_direct_writes_are_refused(tmp_path, monkeypatch):
    sizes = [1, 4092, 4093, 4096, PART_BYTES - 1, PART_BYTES, 2 * PART_BYTES + 64]
    content, private = random.Random(0).randbytes(sizes[-1]), folders._private

    def fill(_, offset, part):
        part[:] = content[offset : offset + len(part)]

    def take(offset, part):
        assert part == content[offset : offset + len(part)]

    def without_direct(path, flags):
        if flags & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, "Invalid argument")
        return private(path, flags)

    for opener in (private, without_direct):
        monkeypatch.setattr(folders, "_private", opener)
        store = Folder(tmp_path / opener.__name__, 1 << 30)
        store.write({f"{size}-a": size for size in sizes}, fill)
        for size in sizes:
            assert store.holds(f"{size}-a", size)
            assert store.read(f"{size}-a", size, take)


async def test_a_folder_that_is_deleted_in_use_comes_back(folder, tmp_path):
    async with moe_sdk.Runtime() as runtime:
        model = await runtime.load(folder, prefix_cache=tmp_path / "cache")
        shutil.rmtree(tmp_path / "cache")
        await cost(model, IDS)
        await model.aclose()
        assert len(pieces(tmp_path / "cache")) == 23


async def test_a_slow_disk_holds_up_no_other_reply_and_a_cancel_loses_nothing(
    folder, tmp_path, monkeypatch
):
    await costs(folder, tmp_path, IDS)
    go, read, names = threading.Event(), Folder.read, []

    def slow_read(self, name, *arguments):
        names.append(name)
        go.wait()
        return read(self, name, *arguments)

    monkeypatch.setattr(Folder, "read", slow_read)
    async with moe_sdk.load(folder, prefix_cache=tmp_path) as model:
        session = raw_session(model, IDS)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(answer, session)
                await until(lambda: names)
                tasks.cancel_scope.cancel()
            assert await cost(model, IDS[::-1]) == len(IDS)
            with anyio.move_on_after(0.02):
                await answer(session)
        finally:
            go.set()
        await assert_as_if_cold(model, session, await answer(session))
        assert session.stats().evaluated_tokens < PAGE
    assert len(names) == len(set(names))


async def test_a_suspended_writer_is_waited_for_only_once(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_SECONDS_FOR_THE_LOCK", 0.01)
    await costs(folder, tmp_path, IDS)
    waits, lock = [], filelock.FileLock
    monkeypatch.setattr(
        filelock, "FileLock", lambda *a, **k: waits.append(k["timeout"]) or lock(*a, **k)
    )
    with lock(tmp_path / "moe-sdk-prefixes/lock"):
        assert await costs(folder, tmp_path, IDS, IDS[::-1]) == [len(IDS) % PAGE, len(IDS)]
    assert waits == [0, 0.01, 0]


@pytest.mark.parametrize(("mode", "number"), [("rb", errno.EMFILE), ("wb", errno.ENOSPC)])
async def test_a_machine_that_is_short_of_something_loses_no_file(
    folder, tmp_path, monkeypatch, mode, number
):
    def refuse(path, how, **more):
        if how == mode:
            raise OSError(number, os.strerror(number))
        return open(path, how, **more)  # noqa: PTH123

    await costs(folder, tmp_path, IDS)
    before = pieces(tmp_path)
    monkeypatch.setattr(folders, "open", refuse, raising=False)
    async with moe_sdk.load(folder, prefix_cache=tmp_path) as model:
        assert (await cost(model, IDS) == len(IDS)) == (mode == "rb")
        assert pieces(tmp_path) == before


async def test_without_room_for_every_checkpoint_the_last_is_restored(
    source, tmp_path, monkeypatch
):
    long, give, refused = tiny.random_ids(2300), images.for_writing, []
    await costs(source, tmp_path, long)

    def give_at_second_try(*arguments):
        if not refused:
            refused.append(True)
            raise moe_sdk.MemoryBudgetError("no room")
        return give(*arguments)

    monkeypatch.setattr(images, "for_writing", give_at_second_try)
    whole, shorter = await costs(source, tmp_path, long, [*long[:2100], 299])
    assert whole <= PAGE
    assert shorter <= 2100 % 2048 + 1


KILLED = """
import os, sys, moe_sdk.sync
from moe_sdk._native.image import Image
read, calls = Image.read, iter(range(99))
Image.read = lambda *given: os._exit(9) if next(calls) == 5 else read(*given)
with moe_sdk.sync.load(sys.argv[1], prefix_cache=sys.argv[2]) as model:
    session = model.session()
    session.append([int(each) for each in sys.argv[3:]])
    session.prefill()
"""


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_kill_while_writing_leaves_no_lock_and_no_litter(folder, tmp_path):
    command = [sys.executable, "-c", KILLED, folder, tmp_path, *map(str, IDS)]
    assert (await anyio.run_process(command, check=False)).returncode == 9
    assert (tmp_path / "moe-sdk-prefixes/partial").exists()
    assert await costs(folder, tmp_path, IDS) == [len(IDS) - 5 * PAGE]
    assert not (tmp_path / "moe-sdk-prefixes/partial").exists()


def test_commands_share_a_folder_at_once(folder, tmp_path):
    (tmp_path / "config.toml").write_text("prefix_cache = 'cache'\nprefix-cache-size = '300KiB'\n")
    options = ["--model", folder, "--max-tokens", "9", "--seed", "1", "--threads", "1"]
    configured = [*COMMAND, "run", *options, "--config", tmp_path / "config.toml"]
    prompts = [digits(500) + digits(400, seed) for seed in range(3)]
    runs = [subprocess.Popen([*configured, each], stdout=subprocess.PIPE) for each in prompts]
    replies = [run.communicate()[0] for run in runs]
    assert [run.returncode for run in runs] == [0] * 3
    assert 200 << 10 < disk_bytes(tmp_path / "cache") <= 300 << 10
    assert (
        cli("run", *options, "--prefix-cache", tmp_path / "cache", prompts[1]).stdout == replies[1]
    )

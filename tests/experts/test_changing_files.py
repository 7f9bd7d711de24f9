"""A model's file is cut, replaced or restored while Experts are read from it."""

import os
import shutil

import anyio
import gguf
import pytest

import moe_sdk
from tests.support import tiny
from tests.support.caches import (
    EXPERTS,
    KEYS,
    LAYERS,
    STORED_EXPERT_BYTES,
    cached,
    reads_ended,
    room_for_one,
)
from tests.support.measures import same_bits
from tests.support.sessions import continuation, ids_of, logits_of, raw_session

pytestmark = pytest.mark.anyio


def write_again(original, file):
    shutil.copyfile(original, file)


def download_again(original, file):
    file.unlink()
    shutil.copyfile(original, file)


@pytest.mark.parametrize("restore", [write_again, download_again])
@pytest.mark.parametrize("io", ["direct", "buffered"])
async def test_a_reply_resumes_once_its_file_is_back(sparse, spare, io, restore):
    async with cached(spare, 8, io=io) as model:
        expected = await continuation(model, [5], 60)
        session = raw_session(model, [5])
        stream = session.stream(max_tokens=60, ignore_eos=True)
        await anext(stream)
        os.truncate(spare, spare.stat().st_size // 2 + 1)
        with pytest.raises(moe_sdk.ModelFileError, match=f"{spare}: is truncated"):
            [token async for token in stream]
        with pytest.raises(moe_sdk.ModelFileError, match=f"{spare}: is truncated"):
            await session.generate()
        await reads_ended()
        restore(sparse, spare)
        assert ids_of(await session.generate()) == expected


@pytest.mark.parametrize("io", ["direct", "buffered", "mmap"])
async def test_an_expert_that_was_half_read_is_not_kept(sparse, spare, io):
    ids = tiny.random_ids(200)
    async with cached(spare, len(KEYS), io=io) as model:
        # The file ends with the last Expert's down projection.
        os.truncate(spare, spare.stat().st_size - 5000)
        with pytest.raises(moe_sdk.ModelFileError, match="is truncated"):
            await model.logits(ids)
        with pytest.raises(moe_sdk.ModelFileError, match="is truncated"):
            await model.experts.prefetch(KEYS)
        assert model.stats().cached_expert_bytes == (len(KEYS) - 1) * await room_for_one(sparse)
        write_again(sparse, spare)
        assert same_bits(await model.logits(ids), await logits_of(sparse, ids))


async def test_only_the_sessions_that_needed_the_expert_fail(sparse, spare):
    tokens, lost, expected, outcomes = range(40), (LAYERS - 1, EXPERTS - 1), {}, {}
    async with moe_sdk.load(sparse) as model:
        for token in tokens:
            uses = model.experts.usage()[lost]
            logits = (await model.logits([token])).tobytes()
            expected[token] = "failed" if model.experts.usage()[lost] > uses else logits
    assert 0 < list(expected.values()).count("failed") < len(tokens)

    async def run(token):
        try:
            outcomes[token] = (await model.logits([token])).tobytes()
        except moe_sdk.ModelFileError:
            outcomes[token] = "failed"

    async with cached(spare, 40) as model:
        last = gguf.GGUFReader(sparse).tensors[-1]
        assert last.name == f"blk.{LAYERS - 1}.ffn_down_exps.weight"
        os.truncate(spare, last.data_offset + last.n_bytes - STORED_EXPERT_BYTES // 3)
        async with anyio.create_task_group() as tasks:
            for token in tokens:
                tasks.start_soon(run, token)
        assert model.stats().steps < len(tokens) / 2
    assert outcomes == expected


async def test_another_file_in_its_place_is_refused(spare):
    async with cached(spare, 1) as model:
        spare.write_bytes(spare.read_bytes()[::-1])
        with pytest.raises(moe_sdk.ModelFileError, match="is not the file that was loaded"):
            await model.logits([5])


async def test_a_deleted_file_still_serves_the_model_that_has_it_open(sparse, spare):
    async with cached(spare, 1) as model:
        spare.unlink()
        assert same_bits(await model.logits([5]), await logits_of(sparse, [5]))

"""A file of weights is cut short, missing or something else, in each form and on both loops."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest

import moe_sdk
from tests.support import tiny
from tests.support.caches import cached, reads_ended
from tests.support.loops import anyio_backend  # noqa: F401
from tests.support.measures import same_bits
from tests.support.refusals import assert_refused
from tests.support.sessions import logits_of

pytestmark = pytest.mark.anyio

IDS = tiny.random_ids(30)
FILES = {
    "safetensors": "model-00002-of-*.safetensors",
    "gguf": "model-00002-of-*.gguf",
    "sidecar": "moe-sdk/*",
}


@dataclass
class Download:
    folder: Path
    file: Path
    """It holds Experts, and is not the first of its set."""
    options: dict


@pytest.fixture(params=FILES)
def download(request, copy_of):
    folder = copy_of(request.param)
    (file,) = folder.glob(FILES[request.param])
    return Download(folder, file, {"sidecar": "lossless"} if request.param == "sidecar" else {})


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
async def test_any_shard_opens_the_set(copy_of, folder, gguf_file, form):
    copy = copy_of(form)
    shards = sorted(copy.glob(f"*.{form}"))
    assert len(shards) > 2
    expected = await logits_of(gguf_file if form == "gguf" else folder, IDS)
    for source in (copy, shards[1], shards[-1]):
        assert same_bits(await logits_of(source, IDS), expected)


async def test_shards_without_their_index_say_so(copy_of):
    copy = copy_of("safetensors")
    index = copy / "model.safetensors.index.json"
    index.unlink()
    for source in (copy, max(copy.glob("*.safetensors"))):
        await assert_refused(source, index, "is missing")


async def test_a_missing_file_is_named(download):
    download.file.unlink()
    await assert_refused(download.folder, download.file, "is missing", **download.options)


async def test_a_file_cut_before_loading_is_named(download):
    size = download.file.stat().st_size
    for kept in (size - 1, size // 2, 100, 9, 3, 0):
        os.truncate(download.file, kept)
        await assert_refused(download.folder, download.file, "is truncated")


async def test_something_else_in_a_files_place_is_recognised(download):
    for content, cause in {
        b"version https://git-lfs.github.com/spec/v1\noid sha256:0": "Git LFS pointer",
        b"<!DOCTYPE html><html>Sign in</html>": "web page",
        b"\xef\xbb\xbf\r\n<HTML>Sign in</HTML>": "web page",
        b"\x89PNG and then other bytes": "is not a",
    }.items():
        download.file.write_bytes(content)
        await assert_refused(download.folder, download.file, cause)
    download.file.unlink()
    os.mkfifo(download.file)  # opening it would wait for ever
    await assert_refused(download.folder, download.file, "is not a regular file")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json", "tokenizer.json"])
async def test_a_pointer_in_place_of_a_text_file_is_recognised(copy_of, name):
    file = copy_of("safetensors") / name
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0")
    await assert_refused(file.parent, file, "Git LFS pointer")


async def test_a_file_cut_between_its_header_and_its_weights_is_named(download, monkeypatch):
    make_plan = moe_sdk._loader.load.make_plan

    def cut_and_plan(*arguments, **options):
        os.truncate(download.file, 10_000)
        return make_plan(*arguments, **options)

    monkeypatch.setattr(moe_sdk._loader.load, "make_plan", cut_and_plan)
    await assert_refused(download.folder, download.file, "is truncated")


@pytest.mark.parametrize("io", ["auto", "mmap"])
async def test_a_file_cut_once_its_weights_are_in_memory_does_no_harm(download, io):
    async with moe_sdk.load(download.folder, io=io) as model:
        expected = await model.logits(IDS)
        os.truncate(download.file, 0)
        assert same_bits(await model.logits(IDS), expected)


@pytest.mark.parametrize("io", ["direct", "buffered", "mmap"])
async def test_a_file_cut_while_experts_come_from_it_is_named_until_it_is_back(download, io):
    content = download.file.read_bytes()
    async with cached(download.folder, 1, io=io) as model:
        expected = await model.logits(IDS)
        os.truncate(download.file, 10_000)
        with pytest.raises(moe_sdk.ModelFileError, match=f"{download.file}: is truncated"):
            await model.logits(IDS)
        await reads_ended()
        download.file.write_bytes(content)
        assert same_bits(await model.logits(IDS), expected)

"""Checkpoints in each layout, and the error that each kind of damage gives."""

import json
import os

import gguf
import numpy as np
import pytest

import moe_sdk
from tests.support import tiny
from tests.support.measures import same_bits
from tests.support.refusals import assert_refused
from tests.support.sessions import SEEDED, continuation, logits_of

pytestmark = pytest.mark.anyio

IDS = tiny.random_ids(10)


async def test_a_named_file_wins_over_the_folders_default(folder, spare_folder):
    named = (spare_folder / "model.safetensors").rename(spare_folder / "tuned.safetensors")
    (spare_folder / "model.safetensors").write_bytes(b"another model")
    assert same_bits(await logits_of(named, IDS), await logits_of(folder, IDS))


async def test_a_gguf_brings_its_tokenizer_template_and_stop_token(model, gguf_file, script):
    script(b"ok")
    async with moe_sdk.load(gguf_file) as from_gguf:
        sessions = [each.session(system="the thing") for each in (model, from_gguf)]
        for session in sessions:
            assert (await session.generate("in the END 日本")).finish_reason == "stop"
    assert sessions[0].tokens == sessions[1].tokens


async def test_ids_work_without_a_tokenizer(spare_folder):
    (spare_folder / "tokenizer.json").unlink()
    async with moe_sdk.load(spare_folder) as model:
        assert model.tokenizer is None
        assert len(await continuation(model, IDS, 5, SEEDED)) == 5
        with pytest.raises(moe_sdk.UnsupportedModelError, match="has no tokenizer"):
            model.session().stream("Hi")


async def test_a_missing_path_is_named(tmp_path):
    for name in ("nothing", "nothing.gguf"):
        await assert_refused(tmp_path / name, tmp_path / name, "is missing")
    await assert_refused(tmp_path, tmp_path, "holds neither")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
async def test_a_missing_file_is_named(spare_folder, name):
    (spare_folder / name).unlink()
    await assert_refused(spare_folder, spare_folder / name, "is missing")


@pytest.mark.parametrize("share", [0.9999, 0.5, 0.001, 0.00001, 0])
@pytest.mark.parametrize("name", ["model.safetensors", "model.gguf"])
async def test_a_truncated_file_is_named(spare_folder, gguf_file, name, share):
    file = gguf_file if name == "model.gguf" else spare_folder / name
    os.truncate(file, int(file.stat().st_size * share))
    await assert_refused(file, file, "is truncated")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
async def test_a_truncated_json_file_is_named(spare_folder, name):
    os.truncate(spare_folder / name, 40)
    await assert_refused(spare_folder, spare_folder / name, "is truncated")


@pytest.mark.parametrize(
    ("setting", "file", "cause"),
    [
        ({"hidden_size": None}, "config.json", "'hidden_size' is missing"),
        ({"hidden_size": "96"}, "config.json", "must be an integer"),
        ({"num_experts_per_tok": 8}, "config.json", "must be from 1 to 7"),
        ({"num_hidden_layers": 3}, "config.json", r"needs the tensor model\.layers\.2"),
        ({"intermediate_size": 48}, "model.safetensors", r"has the shape \[7, 80, 96\]"),
    ],
)
async def test_a_config_that_does_not_fit_is_explained(spare_folder, setting, file, cause):
    config = spare_folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | setting))
    await assert_refused(spare_folder, spare_folder / file, cause)


async def test_a_format_without_a_kernel_is_named(tmp_path):
    def store_ternary(writer):
        del writer.tensors[0]["output.weight"]
        data = np.zeros((tiny.VOCABULARY, 66), np.uint8)
        writer.add_tensor("output.weight", data, raw_dtype=gguf.GGMLQuantizationType.TQ2_0)

    reference = tiny.llama(hidden_size=256, num_attention_heads=4)
    file = tiny.save_gguf(reference, tmp_path / "model.gguf", edit=store_ternary)
    cause = "output.weight is stored as TQ2_0"
    await assert_refused(file, file, cause, moe_sdk.UnsupportedModelError)


async def test_pickled_weights_are_refused(spare_folder):
    (spare_folder / "model.safetensors").rename(spare_folder / "pytorch_model.bin")
    await assert_refused(spare_folder, spare_folder, "pickled", moe_sdk.UnsupportedModelError)

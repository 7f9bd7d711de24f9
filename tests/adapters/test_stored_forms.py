"""Tables, and matrices that are not stored the way they are multiplied."""

import numpy as np
import pytest

import moe_sdk
from tests.support import families, reference, tiny
from tests.support.measures import (
    FLOAT_TOLERANCE,
    QUANTIZED_TOLERANCE,
    relative_error,
    same_bits,
    typical_error,
)
from tests.support.scaled import SCHEMES
from tests.support.sessions import continuation, ids_of, logits_of, raw_session
from tests.support.sidecars import pack

pytestmark = pytest.mark.anyio

IDS = families.text_ids(100)


@pytest.mark.reference
async def test_a_latents_maps_may_be_in_fp8(tmp_path):
    made = families.save_official("deepseek_v2", tmp_path)

    def quantize(tensors):
        for name, values in made.tensors.items():
            if "kv_b_proj" in name:
                parts = families.random_like(values, SCHEMES["FP8 tiles"], np.random.default_rng(0))
                tensors[name], tensors[f"{name}_scale_inv"] = parts

    families.edit_tensors(tmp_path, quantize)
    logits = await logits_of(tmp_path, IDS, kv_dtype="f32")
    assert relative_error(reference.logits(made, IDS), logits) < FLOAT_TOLERANCE


@pytest.mark.reference
async def test_transposed_experts_of_several_pieces_load_and_pack(tmp_path):
    made = families.build("gpt_oss", intermediate_size=2400, num_local_experts=2)
    logits = await logits_of(tiny.save(made, tmp_path), IDS, kv_dtype="f32")
    assert relative_error(reference.logits(made, IDS), logits) < FLOAT_TOLERANCE
    pack(tmp_path)
    assert same_bits(await logits_of(tmp_path, IDS, kv_dtype="f32", experts="on_demand"), logits)
    pack(tmp_path, "q8_0")
    assert (
        0
        < typical_error(logits, await logits_of(tmp_path, IDS, sidecar="q8_0"))
        < QUANTIZED_TOLERANCE
    )


@pytest.mark.reference
async def test_an_ngram_table_may_be_in_fp8_with_one_scale(tmp_path):
    made = families.save_official("qwen4_exp", tmp_path)
    scale = 2.0**-8

    def quantize(tensors):
        for name in [name for name in tensors if ".shard_" in name]:
            tensors[name] = (tensors[name] / scale).astype(tiny.DTYPES["F8_E4M3"])
            made.tensors[name] = tensors[name].astype(np.float32) * scale
            tensors[f"{name.partition('.shard_')[0]}.weight_scale"] = np.float32([scale])

    families.edit_tensors(tmp_path, quantize)
    logits = await logits_of(tmp_path, IDS, kv_dtype="f32")
    assert relative_error(reference.logits(made, IDS), logits) < FLOAT_TOLERANCE


async def test_the_ngram_table_stays_on_disk_and_is_read_by_the_row(tmp_path):
    small, large = tmp_path / "small", tmp_path / "large"
    families.save_official("qwen4_exp", small)
    families.save_official("qwen4_exp", large, ngram_vocab_size_base=20000)
    async with moe_sdk.load(large) as model:
        assert model.plan.dense_bytes == (await moe_sdk.inspect(small)).dense_bytes
        before = model.stats().bytes_read
        await model.logits(IDS)
        assert model.stats().bytes_read - before == len(IDS) * 192 * 4


async def test_a_reply_resumes_once_the_table_is_back(tmp_path):
    families.save_official("qwen4_exp", tmp_path)
    file = tmp_path / "model.safetensors"
    content = file.read_bytes()
    async with moe_sdk.load(tmp_path) as model:
        expected = await continuation(model, IDS, 20)
        session = raw_session(model, IDS)
        await session.generate(max_tokens=10, ignore_eos=True)
        file.write_bytes(content[:1000])
        with pytest.raises(moe_sdk.ModelFileError, match=r"model\.safetensors"):
            await session.generate(max_tokens=10)
        file.write_bytes(content)
        assert ids_of(await session.generate()) == expected


@pytest.mark.parametrize(
    ("family", "name", "value", "cause"),
    [
        ("deepseek_v4", "tid2eid", 6, "the layer's Experts"),
        ("deepseek_v4", "tid2eid", -1, "the layer's Experts"),
        ("qwen4_exp", "ngram_heads_vocab_sizes", 0, "be positive"),
        ("qwen4_exp", "ngram_heads_offsets", 2**62, "within the n-gram table"),
    ],
)
async def test_a_table_that_points_outside_is_refused(family, name, value, cause, tmp_path):
    def damage(tensors):
        next(each for key, each in tensors.items() if key.endswith(name)).flat[-1] = value

    families.save_official(family, tmp_path)
    families.edit_tensors(tmp_path, damage)
    with pytest.raises(moe_sdk.ModelFileError, match=f"{name} must .*{cause}"):
        await logits_of(tmp_path, [1])


@pytest.mark.reference
async def test_a_table_may_give_a_token_one_expert_twice(tmp_path):
    made, ids = families.build("deepseek_v4"), families.text_ids(600)
    made.tensors["layers.0.ffn.gate.tid2eid"][1:] = 3
    logits = await logits_of(tiny.save(made, tmp_path), ids, kv_dtype="f32")
    assert relative_error(reference.logits(made, ids), logits) < FLOAT_TOLERANCE

"""Granite and Llama against NumPy and transformers, with every tensor random."""

import dataclasses
import json

import numpy as np
import pytest

import moe_sdk
from moe_adapters.llama import Llama
from tests.support import plain_llama, reference, tiny
from tests.support.measures import relative_error
from tests.support.sessions import logits_of

pytestmark = pytest.mark.anyio

# Past two spans of attention and into a second step.
IDS = tiny.random_ids(600)
# The sides differ only in float32's rounding.
ROUNDING = 2e-5
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
VARIANTS = {
    "granite": tiny.granite,
    "granite tied": lambda: tiny.granite(tie_word_embeddings=True),
    "granite top 1": lambda: tiny.granite(num_experts_per_tok=1),
    "granite all Experts": lambda: tiny.granite(num_experts_per_tok=7),
    "llama": tiny.llama,
    "llama biases": lambda: tiny.llama(attention_bias=True, mlp_bias=True),
    "llama wide heads": lambda: tiny.llama(head_dim=80, num_key_value_heads=6),
    "llama one KV head": lambda: tiny.llama(num_attention_heads=48, num_key_value_heads=1),
    "llama odd width": lambda: tiny.llama(hidden_size=60, intermediate_size=33),
    "llama 3 rope": lambda: tiny.llama(rope_parameters=LLAMA3_ROPE),
    "llama linear rope": lambda: tiny.llama(
        rope_parameters={"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
async def test_a_folder_agrees_with_numpy(variant, tmp_path):
    made = VARIANTS[variant]()
    logits = await logits_of(tiny.save(made, tmp_path), IDS, kv_dtype="f32")
    assert relative_error(plain_llama.logits(made, IDS), logits) < ROUNDING


@pytest.mark.reference
@pytest.mark.parametrize("variant", VARIANTS)
async def test_a_folder_from_save_pretrained_agrees_with_transformers(variant, tmp_path):
    theirs = reference.load(VARIANTS[variant]())
    logits = await logits_of(reference.save(theirs, tmp_path), IDS, kv_dtype="f32")
    assert relative_error(reference.logits(theirs, IDS), logits) < ROUNDING


@pytest.mark.parametrize("variant", ["granite", "granite tied", "llama"])
async def test_a_gguf_agrees(variant, oracle, tmp_path):
    made = VARIANTS[variant]()
    logits = await logits_of(tiny.save_gguf(made, tmp_path / "m.gguf"), IDS, kv_dtype="f32")
    assert relative_error(oracle.logits(made, IDS), logits) < ROUNDING


@pytest.mark.parametrize("dtype", ["F16", "BF16"])
async def test_half_precision_weights_are_widened_exactly(dtype, oracle, tmp_path):
    narrow = tiny.granite().astype(tiny.DTYPES[dtype])
    logits = await logits_of(tiny.save(narrow, tmp_path), IDS, kv_dtype="f32")
    assert relative_error(oracle.logits(narrow.astype(np.float32), IDS), logits) < ROUNDING


@pytest.mark.parametrize(
    ("kv_dtype", "precision"), [("f16", 2**-11), ("bf16", 2**-8), ("q8", 2**-7)]
)
async def test_a_narrow_cache_costs_no_more_than_its_precision(
    kv_dtype, precision, oracle, tmp_path
):
    made = tiny.llama()
    logits = await logits_of(tiny.save(made, tmp_path), IDS, kv_dtype=kv_dtype)
    # Keys and values are each rounded in two layers.
    assert ROUNDING < relative_error(oracle.logits(made, IDS), logits) < 4 * precision


async def test_the_comparison_notices_two_experts_swapped(oracle, tmp_path):
    made = tiny.granite()
    logits = await logits_of(tiny.save(made, tmp_path), IDS, kv_dtype="f32")
    down = made.tensors["model.layers.1.block_sparse_moe.output_linear.weight"]
    down[[0, 1]] = down[[1, 0]]
    assert relative_error(oracle.logits(made, IDS), logits) > 1000 * ROUNDING


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"model_type": "mamba"}, "no adapter handles the architecture 'mamba'.*granitemoe"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "'awq' is not supported"),
        ({"num_hidden_layers": 1}, r"tensor model\.layers\.1\..* has no place"),
    ],
)
async def test_a_variant_with_other_maths_is_refused(spare_folder, setting, cause):
    config = spare_folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | setting))
    with pytest.raises(moe_sdk.UnsupportedModelError, match=cause) as raised:
        await logits_of(spare_folder, [1])
    assert str(spare_folder) in str(raised.value)


async def test_an_application_can_bring_its_own_adapter(tmp_path):
    class Doubled:
        architectures = ()

        def describe(self, config):
            return dataclasses.replace(Llama().describe(config), logit_scale=2)

    tiny.save(tiny.llama(), tmp_path)
    doubled = await logits_of(tmp_path, IDS[:9], adapter=Doubled())
    assert (doubled == 2 * await logits_of(tmp_path, IDS[:9])).all()


async def test_an_adapter_that_raises_gives_a_typed_error(folder):
    class Broken:
        def describe(self, config):
            raise KeyError("oops")

    with pytest.raises(moe_sdk.UnsupportedModelError, match=r"Broken cannot describe.*oops"):
        await logits_of(folder, [1], adapter=Broken())

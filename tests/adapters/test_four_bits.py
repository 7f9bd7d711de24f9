"""NVFP4 and INT4 as the `compressed-tensors` package packs them, against what it unpacks."""

import math

import numpy as np
import pytest

import moe_sdk
from tests.support import compressed, damage, families, reference
from tests.support.measures import QUANTIZED_TOLERANCE, same_bits, typical_error
from tests.support.sessions import logits_of
from tests.support.sidecars import pack

pytestmark = [pytest.mark.anyio, pytest.mark.reference]

IDS = families.text_ids(100)
# Every Expert is used, so that no rounding can tip a router's choice.
ALL_USED = {"n_routed_experts": 3, "num_experts_per_tok": 3, "n_group": 1, "topk_group": 1}
GEMMA_ALL_USED = {"num_experts": 2}


@pytest.mark.parametrize(
    ("family", "preset", "options", "stored"),
    [
        ("glm4_moe_lite", "NVFP4A16", ALL_USED | {"kv_lora_rank": 128}, "NVFP4"),
        ("nemotron_h", "NVFP4A16", ALL_USED | {"as_modelopt": True}, "NVFP4"),
        ("gemma4", "NVFP4A16", GEMMA_ALL_USED | {"as_modelopt": True}, "NVFP4"),
        ("deepseek_v3", "W4A16", ALL_USED | {"scale_type": "bfloat16"}, "INT4"),
        ("glm4_moe", "W4A16", ALL_USED | {"scale_type": "float16"}, "INT4_F32"),
    ],
)
async def test_it_agrees_in_memory_from_disk_and_packed(family, preset, options, stored, tmp_path):
    made = compressed.save(family, tmp_path, preset, **options)
    assert stored in (await moe_sdk.inspect(tmp_path)).formats
    logits = await logits_of(tmp_path, IDS)
    assert typical_error(reference.logits(made, IDS), logits) < QUANTIZED_TOLERANCE
    assert same_bits(await logits_of(tmp_path, IDS, experts="on_demand"), logits)
    pack(tmp_path)
    assert same_bits(
        await logits_of(tmp_path, IDS, experts="on_demand", sidecar="lossless"), logits
    )


async def test_modelopts_names_for_gemmas_experts_and_its_caches_scales(tmp_path):
    compressed.save("gemma4", tmp_path, "NVFP4A16", as_modelopt=True)
    expected = await logits_of(tmp_path, IDS)

    def respell(tensors):
        for name in list(tensors):
            tensors[name.replace(".experts.", ".moe.experts.")] = tensors.pop(name)
        for part in ("q_scale", "k_proj.k_scale", "k_proj.k_bias"):
            tensors[f"model.language_model.layers.0.self_attn.{part}"] = np.ones(1, np.float32)

    families.edit_tensors(tmp_path, respell)
    assert same_bits(await logits_of(tmp_path, IDS), expected)


@pytest.mark.parametrize("part", ["weight_scale", "weight_global_scale"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
async def test_a_bad_scale_is_traced_to_its_expert(part, value, tmp_path):
    compressed.save("glm4_moe", tmp_path, "NVFP4A16", **ALL_USED)
    with (
        damage.spoiled(tmp_path, f"model.layers.2.mlp.experts.1.up_proj.{part}", value),
        pytest.raises(moe_sdk.NumericError, match="layer 2, Expert 1 "),
    ):
        await logits_of(tmp_path, IDS)


@pytest.mark.parametrize("part", ["weight_zero_point", "weight_g_idx", "weight_scale_2"])
async def test_a_tensor_that_changes_what_the_codes_mean_is_refused(part, tmp_path):
    compressed.save("glm4_moe", tmp_path, "W4A16")
    name = f"model.layers.0.self_attn.q_proj.{part}"
    families.edit_tensors(tmp_path, lambda tensors: tensors.update({name: np.ones(1, np.float32)}))
    with pytest.raises(moe_sdk.UnsupportedModelError, match=name):
        await moe_sdk.inspect(tmp_path)

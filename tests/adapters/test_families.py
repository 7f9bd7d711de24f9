"""The large families against transformers, with every parameter random."""

import numpy as np
import pytest

import moe_sdk
from examples.mixtral_adapter import Mixtral
from tests.support import families, reference, tiny
from tests.support.measures import (
    FLOAT_TOLERANCE,
    QUANTIZED_TOLERANCE,
    log_softmax,
    relative_error,
    typical_error,
)
from tests.support.sessions import logits_of, raw_session

pytestmark = [pytest.mark.anyio, pytest.mark.reference]

IDS = families.text_ids(300)
each_family = pytest.mark.parametrize("family", families.SETTINGS)
each_quantized = pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v4"])


async def error_of(made, folder, measure=relative_error, ids=IDS, **options):
    return measure(
        reference.logits(made, ids), await logits_of(folder, ids, kv_dtype="f32", **options)
    )


def transpose_an_expert(made):
    stack = next(
        each for name, each in made.named_parameters() if "down_proj" in name and each.ndim == 3
    )
    stack[1] = stack[1].T.reshape(stack[1].shape).clone()


@each_family
async def test_the_official_layout_agrees_unless_an_expert_is_transposed(family, tmp_path):
    # FP8 multiplies float32 activations, so it is held to the same tolerance.
    made = reference.load(families.save_official(family, tmp_path, fp4=False))
    assert await error_of(made, tmp_path) < FLOAT_TOLERANCE
    if family in families.DENSE:
        return
    transpose_an_expert(made)
    assert await error_of(made, tmp_path) > 100 * FLOAT_TOLERANCE


@each_family
async def test_what_save_pretrained_writes_agrees(family, tmp_path):
    made = reference.build(family)
    reference.save(made, tmp_path, max_shard_size="1MB")
    assert await error_of(made, tmp_path) < FLOAT_TOLERANCE


@each_family
async def test_an_embedding_is_the_last_hidden_state(family, tmp_path):
    made = reference.build(family)
    async with moe_sdk.load(reference.save(made, tmp_path), kv_dtype="f32") as model:
        rows = await model.embed([IDS, IDS[:9]])
    expected = reference.hidden_states(made, IDS)[[-1, 8]]
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    assert relative_error(expected, rows) < FLOAT_TOLERANCE


@pytest.mark.parametrize("family", [*families.WITH_VISION, "gemma4"])
async def test_a_text_only_fine_tune_agrees(family, tmp_path):
    made = reference.build(family, text_only=True)
    assert await error_of(made, reference.save(made, tmp_path)) < FLOAT_TOLERANCE


@each_family
async def test_a_fine_tune_in_bf16_agrees(family, tmp_path):
    made = reference.build(family)
    for values in made.state_dict().values():
        if values.is_floating_point():
            values.copy_(values.bfloat16())
    reference.save(made, tmp_path)
    families.edit_tensors(
        tmp_path,
        lambda tensors: tensors.update(
            {
                name: each.astype(tiny.DTYPES["BF16"])
                for name, each in tensors.items()
                if each.dtype == np.float32
            }
        ),
    )
    assert await error_of(made, tmp_path, experts="on_demand") < FLOAT_TOLERANCE


@each_family
async def test_decoding_agrees(family, tmp_path):
    """From inside the first window and group to past the second of 128."""
    made = reference.load(families.save_official(family, tmp_path, fp4=False))
    async with moe_sdk.load(tmp_path, kv_dtype="f32") as model:
        session = raw_session(model, IDS[:3])
        reply = await session.generate(max_tokens=270, ignore_eos=True, logprobs=5)
    logits = reference.logits(made, session.tokens[:-1])[2:]
    for token, expected in zip(reply.tokens, log_softmax(logits[:, : tiny.END + 1]), strict=True):
        ids, logprobs = zip(*token.top_logprobs, strict=True)
        assert np.abs(expected[list(ids)] - logprobs).max() < FLOAT_TOLERANCE * np.abs(logits).max()


@each_quantized
@pytest.mark.parametrize("fault", [None, "transposed", "nibbles"])
async def test_fp4_experts_agree_unless_they_are_misread(family, fault, tmp_path):
    def swap_nibbles(tensors):
        for name, values in tensors.items():
            if "experts" in name and values.dtype in (np.uint8, np.int8) and "scale" not in name:
                codes = values.view(np.uint8)
                codes[:] = codes << 4 | codes >> 4

    made = reference.load(families.save_official(family, tmp_path))
    if fault == "transposed":
        transpose_an_expert(made)
    elif fault == "nibbles":
        families.edit_tensors(tmp_path, swap_nibbles)
    error = await error_of(made, tmp_path, typical_error)
    assert error < QUANTIZED_TOLERANCE if fault is None else error > 2 * QUANTIZED_TOLERANCE


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
QWEN_ROPE = families.SETTINGS["qwen3_5_moe"]["rope_parameters"]
VARIANTS = {
    "a window over two spans": ("gpt_oss", {"sliding_window": 300}),
    "a window of one": ("gpt_oss", {"sliding_window": 1}),
    "an odd width of Expert": ("gpt_oss", {"intermediate_size": 42, "swiglu_limit": 2.0}),
    "windows only": ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 33}),
    "a dense layer": ("qwen3_moe", {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "YaRN": ("qwen3_moe", {"rope_scaling": YARN}),
    "YaRN on part of a head": ("qwen3_5_moe", {"rope_parameters": QWEN_ROPE | YARN}),
    "biases": ("qwen3_5_moe", {"attention_bias": True, "linear_conv_kernel_dim": 2}),
    "a query bottleneck": ("deepseek_v2", {"q_lora_rank": 48}),
    "18 heads": (
        "deepseek_v2",
        {"hidden_size": 144, "num_attention_heads": 18, "num_key_value_heads": 18},
    ),
    "sigmoid scores": ("deepseek_v4", {"scoring_func": "sigmoid", "hc_mult": 3}),
    "a long window": ("deepseek_v4", {"sliding_window": 270}),
    "a long choice": ("qwen4_exp", {"indexer_budget": 280, "indexer_compress_ratio": 2}),
    "a SiLU gate": ("qwen4_exp", {"output_gate_type": "silu", "norm_topk_prob": False}),
    "groups scored by their best": (
        "deepseek_v2",
        {
            "n_routed_experts": 12,
            "n_group": 4,
            "topk_group": 2,
            "topk_method": "group_limited_greedy",
        },
    ),
    "groups that are not used": ("deepseek_v2", {"n_group": 2}),
    "a latent rope paired by halves": ("deepseek_v3", {"rope_interleave": False}),
    "GLM-4.5-Air's plain heads": (
        "glm4_moe",
        {"use_qk_norm": False, "n_group": 1, "topk_group": 1},
    ),
    "a window in Mixtral": ("mixtral", {"sliding_window": 33}),
    "windows after a layer": (
        "qwen3",
        {
            "use_sliding_window": True,
            "sliding_window": 33,
            "max_window_layers": 1,
            "tie_word_embeddings": True,
        },
    ),
    "a dense layer among delta nets": (
        "qwen3_next",
        {"mlp_only_layers": [1], "norm_topk_prob": False},
    ),
    "Experts in a latent": ("nemotron_h", {"moe_latent_size": 40}),
    "dense layers without gates": (
        "nemotron_h",
        {
            "hybrid_override_pattern": "M-M*-",
            "mlp_bias": True,
            "use_bias": True,
            "use_conv_bias": False,
        },
    ),
    "limits on Mamba's step": ("nemotron_h", {"time_step_limit": [0.1, 0.3]}),
    "no attention": ("nemotron_h", {"hybrid_override_pattern": "EMEMM"}),
    "a dense hybrid with a rope": (
        "granitemoehybrid",
        {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2},
    ),
    "dense Gemma": ("gemma4", {"enable_moe_block": False, "final_logit_softcapping": None}),
    "values of their own": ("gemma4", {"attention_k_eq_v": False, "global_head_dim": 512}),
    "two n-gram layers": (
        "qwen4_exp",
        {"ple_layer_ids": [1, 3], "ngram_size": 4, "ple_embed_dim": 180},
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
async def test_a_variant_agrees(variant, tmp_path):
    family, changes = VARIANTS[variant]
    made = reference.build(family, **changes)
    reference.save(made, tmp_path)
    assert await error_of(made, tmp_path, ids=families.text_ids(600)) < FLOAT_TOLERANCE


async def test_dense_granite_agrees(tmp_path):
    made = tiny.dense_granite()
    assert await error_of(made, tiny.save(made, tmp_path)) < FLOAT_TOLERANCE


async def test_the_example_of_an_outside_adapter_agrees(tmp_path):
    made = reference.load(tiny.mixtral())
    assert await error_of(made, reference.save(made, tmp_path), adapter=Mixtral()) < FLOAT_TOLERANCE

"""A tiny model of each large family, with every tensor random, in its official layout.

The settings are spelled as the official configs spell them. Windows, groups and the indexers'
budgets are small, so that a few hundred tokens pass them all.
"""

import copy
import re
from types import SimpleNamespace

import numpy as np

from tests.support import layouts, tiny
from tests.support.scaled import RMS_OF_CODES, SCHEMES, random_matrix

_SHARED = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": tiny.END,
    "rms_norm_eps": 1e-6,
}
_YARN = {"factor": 16.0, "original_max_position_embeddings": 512, "beta_fast": 32, "beta_slow": 1}
_QWEN = {
    "head_dim": 64,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "num_experts": 6,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
SETTINGS = {
    "olmoe": {"intermediate_size": 96, "num_experts": 6, "norm_topk_prob": False},
    "qwen3_moe": {
        "head_dim": 64,
        "intermediate_size": 96,
        "moe_intermediate_size": 64,
        "num_experts": 6,
        "norm_topk_prob": True,
        "rope_theta": 1e6,
    },
    "gpt_oss": {
        "head_dim": 32,
        "intermediate_size": 128,  # as in the real ones, no shape can show a transposition
        "num_local_experts": 6,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 40,
        "rope_theta": 150000,
        "rope_scaling": _YARN | {"rope_type": "yarn", "truncate": False},
    },
    "deepseek_v2": {
        "num_hidden_layers": 3,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "intermediate_size": 160,
        "moe_intermediate_size": 64,
        "n_routed_experts": 6,
        "n_shared_experts": 2,
        "q_lora_rank": None,
        "kv_lora_rank": 96,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 32,
        "v_head_dim": 32,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "greedy",
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.25,
        "rope_theta": 10000,
        "rope_scaling": _YARN | {"type": "yarn", "mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "deepseek_v4": {
        "num_hidden_layers": 3,
        "compress_ratios": [0, 4, 128],
        "num_hash_layers": 1,
        "sliding_window": 24,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "qk_rope_head_dim": 32,
        "q_lora_rank": 128,
        "o_groups": 2,
        "o_lora_rank": 128,
        "index_n_heads": 20,  # with few, ReLU leaves many scores tied at 0
        "index_head_dim": 64,
        "index_topk": 24,
        "moe_intermediate_size": 128,
        "n_routed_experts": 6,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
        "scoring_func": "sqrtsoftplus",
        "hc_mult": 4,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
        "swiglu_limit": 1.5,
        "rope_theta": 10000,
        "compress_rope_theta": 160000,
        "rope_scaling": _YARN | {"type": "yarn"},
    },
    "qwen3_5_moe": _QWEN,
    "qwen4_exp": _QWEN
    | {
        "output_gate_type": "sigmoid",
        "hc_count": 4,
        "hc_lowrank": 32,
        "ple_layer_ids": [3],
        "ple_embed_dim": 192,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 3,
        "ngram_vocab_size_base": 200,
        "make_ngram_vocab_size_divisible_by": 96,
        "split_ngram_parts": 12,  # more than ten, to tell numeric order from alphabetic
        "indexer_n_heads": 20,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 96,
        "indexer_compress_ratio": 4,
    },
}
_ONLY_IN_MIXTURES = ("num_experts", "moe_intermediate_size", "shared_expert_intermediate_size")
_NOT_IN_DENSE_QWEN = re.compile("|".join([*_ONLY_IN_MIXTURES, ".*ngram.*", "ple_.*"]))


def _dense(settings):
    kept = {key: value for key, value in settings.items() if not _NOT_IN_DENSE_QWEN.fullmatch(key)}
    return kept | {"intermediate_size": 160}


_GROUPED = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 64,
    "n_shared_experts": 1,
}
_DEEPSEEK_V3 = SETTINGS["deepseek_v2"] | _GROUPED | {"q_lora_rank": 64, "topk_method": "noaux_tc"}
SETTINGS |= {
    "qwen4_moe": SETTINGS["qwen4_exp"] | {"output_gate_type": None},
    "qwen4": _dense(SETTINGS["qwen4_exp"]),
    "qwen3_5": _dense(_QWEN),
    "qwen3": _dense({"head_dim": 64, "rope_theta": 1e6}),
    "qwen3_next": {key: value for key, value in _QWEN.items() if key != "rope_parameters"}
    | {"partial_rotary_factor": 0.25, "rope_theta": 1e7, "intermediate_size": 160},
    "mixtral": {"intermediate_size": 96, "num_local_experts": 5, "rope_theta": 1e6},
    "deepseek_v3": _DEEPSEEK_V3 | {"scoring_func": "sigmoid"},
    "glm4_moe_lite": _DEEPSEEK_V3
    | {"n_group": 1, "topk_group": 1, "v_head_dim": 96, "rope_scaling": None, "rms_norm_eps": 1e-5},
    "glm4_moe": _GROUPED
    | {
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "intermediate_size": 160,
        "head_dim": 64,
        "attention_bias": True,
        "use_qk_norm": True,
        "partial_rotary_factor": 0.5,
        "rope_theta": 1e6,
    },
    "minimax_m2": {
        "head_dim": 64,
        "rotary_dim": 32,
        "rope_theta": 5e6,
        "intermediate_size": 64,
        "num_local_experts": 6,
        "scoring_func": "sigmoid",
        "use_qk_norm": True,
    },
    "nemotron_h": _GROUPED
    | {
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "MEM*E",
        "head_dim": 32,
        "layer_norm_epsilon": 1e-6,
        "mamba_num_heads": 8,
        "mamba_head_dim": 24,  # so that heads meet inside a strip, as those of 80 do
        "n_groups": 2,
        "ssm_state_size": 16,
        "conv_kernel": 4,
        "intermediate_size": 160,
        "moe_shared_expert_intermediate_size": 128,
        "mlp_hidden_act": "relu2",
    },
    "granitemoehybrid": {
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "position_embedding_type": "nope",
        "mamba_n_heads": 4,
        "mamba_d_head": 64,
        "mamba_expand": 2,
        "mamba_n_groups": 1,
        "mamba_d_state": 32,
        "mamba_d_conv": 4,
        "num_local_experts": 6,
        "intermediate_size": 64,
        "shared_intermediate_size": 96,
        "embedding_multiplier": 2.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.15,
        "logits_scaling": 0.5,
    },
    "gemma4": {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 40,
        "pad_token_id": 0,
        "head_dim": 32,
        "global_head_dim": 64,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
        "intermediate_size": 192,
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
        "final_logit_softcapping": 3.0,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "full_attention": {
                "rope_type": "proportional",
                "partial_rotary_factor": 0.25,
                "rope_theta": 1e6,
            },
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
}
# Their blocks all occur in other families, so they are spared the tests of scheduling.
RECOMBINED = ("qwen4_moe", "mixtral", "deepseek_v3", "glm4_moe_lite", "glm4_moe", "minimax_m2")
RECOMBINED += ("granitemoehybrid", "qwen3_next", "qwen3", "qwen3_5", "qwen4")
DENSE = ("qwen3", "qwen3_5", "qwen4")
WITH_VISION = ("qwen3_5_moe", "qwen3_5", "qwen4_exp", "qwen4_moe", "qwen4")
_ARCHITECTURES = {
    "olmoe": "OlmoeForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "deepseek_v2": "DeepseekV2ForCausalLM",
    "deepseek_v4": "DeepseekV4ForCausalLM",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "qwen4_exp": "Qwen4ExpForConditionalGeneration",
    "qwen4_moe": "Qwen4MoeForConditionalGeneration",
    "qwen4": "Qwen4ForConditionalGeneration",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_next": "Qwen3NextForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLM",
    "minimax_m2": "MiniMaxM2ForCausalLM",
    "nemotron_h": "NemotronHForCausalLM",
    "granitemoehybrid": "GraniteMoeHybridForCausalLM",
    "gemma4": "Gemma4ForConditionalGeneration",
}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}


def settings_of(family, **changes):
    settings = copy.deepcopy(_SHARED | SETTINGS[family] | changes)
    if family == "gemma4":
        return {"text_config": settings, "tie_word_embeddings": True}
    if family not in WITH_VISION:
        return settings
    vision = _VISION | {"out_hidden_size": settings["hidden_size"], "num_position_embeddings": 4}
    return {"text_config": settings, "vision_config": vision, "tie_word_embeddings": False}


def unusual_spread(family, name, shape):
    """The mean and deviation of a tensor for which `tiny.usual_spread` would test too little."""
    if family == "gemma4":
        if name.endswith(("scale", "layer_scalar")):
            return 1, 0.3
        # Its scores have no scale, and its embedding is also its head.
        return (0.4, 0.1) if name.endswith(("q_norm.weight", "k_norm.weight")) else None
    if name.endswith(("embed_tokens.weight", "embed.weight", "embeddings.weight")):
        return 0, 1  # or biases would outweigh the token, and every route be the same
    if name.endswith(("position_bias", "ffn.gate.bias", ".ape")):
        return 0, 0.5
    if name.endswith("correction_bias"):
        return 0, 0.1  # more would outweigh sigmoid scores, and leave some Experts unused
    if family in (*WITH_VISION, "qwen3_next") and re.search(
        r"(?<!linear_attn\.)norm(_\w+)?\.weight", name
    ):
        return 0, 0.3  # they are added to 1
    if family in ("nemotron_h", "granitemoehybrid") and name.endswith(("A_log", "dt_bias")):
        return -1.5, 1  # so that some heads remember far back
    if family == "gpt_oss" and name.endswith("gate_up_proj"):
        return 0, 3 * shape[-1] ** -0.5  # so that the limit bites
    return None


def _table(name, shape, settings, rng):
    """The integers of a tensor that holds indices, or None for any other."""
    if name.endswith("tid2eid"):
        return rng.random((shape[0], settings.n_routed_experts)).argsort()[:, : shape[1]].copy()
    if name.endswith("layer_multipliers"):
        return rng.integers(0, 2**63 // settings.vocab_size, shape) | 1
    if "ngram_heads" in name:
        sizes = np.array(layouts.ngram_table_sizes(settings))
        return sizes if name.endswith("sizes") else sizes.cumsum() - sizes
    return None


def build(family, **changes):
    """In float32. For changes that add or remove tensors, there is `reference.build`."""
    config = settings_of(family, **changes)
    settings = config.get("text_config", config)
    shapes, rng = layouts.shapes(family, settings), np.random.default_rng(0)
    tensors = tiny.random_tensors(
        shapes, lambda *tensor: unusual_spread(family, *tensor) or tiny.usual_spread(*tensor)
    )
    for name, shape in shapes.items():
        if (table := _table(name, shape, SimpleNamespace(**settings), rng)) is not None:
            tensors[name] = table
    names = {"model_type": family, "architectures": [_ARCHITECTURES[family]]}
    return tiny.Model(config | names, tensors)


def random_like(values, scheme, rng):
    """Codes and scales of the same size as `values`, which becomes what they mean."""
    size = float(values.std()) / RMS_OF_CODES[scheme[0]]
    codes, scales, weights = random_matrix(scheme, values.shape, [size * 0.7, size * 1.4], rng)
    values[:] = weights
    return codes, scales


def _quantize_gpt_oss(stored, rng):
    for name in [name for name in stored.tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        codes, scales = random_like(stored.tensors.pop(name).swapaxes(1, 2), SCHEMES["MXFP4"], rng)
        stored.tensors[f"{name}_blocks"] = codes.reshape(*codes.shape[:-1], -1, 16)
        stored.tensors[f"{name}_scales"] = scales.view(np.uint8)
    stored.config["quantization_config"] = {"quant_method": "mxfp4"}


_V4_IN_FP8 = re.compile(r"(attn\.w\w+|indexer\.wq_b|shared_experts\.w\d)\.weight")


def _quantize_deepseek_v4(stored, rng, fp8, fp4):
    for name, values in list(stored.tensors.items()):
        if fp8 and _V4_IN_FP8.search(name):
            codes, scales = random_like(values, SCHEMES["FP8 tiles of E8M0"], rng)
        elif fp4 and ".experts." in name:
            codes, scales = random_like(values, SCHEMES["MXFP4"], rng)
            codes = codes.view(np.int8)
        else:
            continue
        stored.tensors |= {name: codes, name.replace(".weight", ".scale"): scales}
    if fp8:
        scheme = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
        stored.config |= {"quantization_config": scheme, "expert_dtype": "fp4"}


def save_official(family, folder, *, fp8=True, fp4=True, **changes):
    """Returns the model that the files mean, in float32."""
    model, rng = build(family, **changes), np.random.default_rng(0)
    stored = tiny.Model(dict(model.config), dict(model.tensors))
    if family == "gpt_oss" and fp4:
        _quantize_gpt_oss(stored, rng)
    elif family == "deepseek_v4":
        _quantize_deepseek_v4(stored, rng, fp8, fp4)
    tiny.save(stored, folder)
    return model


def edit_tensors(folder, edit):
    tensors = tiny.read_tensors(folder / "model.safetensors")
    edit(tensors)
    tiny.write_tensors(tensors, folder / "model.safetensors")


def text_ids(count):
    """With an end token inside, where n-grams start afresh."""
    ids = tiny.random_ids(count)
    ids[40] = tiny.END
    return ids

"""A tiny model of each large family, with every parameter random, in transformers and on disk.

The settings are spelled as the official configs spell them. Windows, groups and the indexers'
budgets are small, so that a few hundred tokens pass them all.
"""

import copy
import json
import re

import numpy as np
import safetensors.torch
import torch
import transformers

from tests.support import tiny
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
WITH_VISION = ("qwen3_5_moe", "qwen4_exp")
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}


def settings_of(family, **changes):
    settings = copy.deepcopy(_SHARED | SETTINGS[family] | changes)
    if family not in WITH_VISION:
        return settings
    vision = _VISION | {"out_hidden_size": settings["hidden_size"], "num_position_embeddings": 4}
    return {"text_config": settings, "vision_config": vision, "tie_word_embeddings": False}


def build(family, *, text_only=False, **changes):
    config = transformers.AutoConfig.for_model(family, **settings_of(family, **changes))
    kind = transformers.AutoModelForCausalLM
    if text_only:
        config = config.text_config
    elif family in WITH_VISION:
        kind = transformers.AutoModelForImageTextToText
    model = tiny.randomised(lambda config: kind.from_config(config, **EAGER), config)
    for name, values in model.state_dict().items():
        if name.endswith("tid2eid"):
            experts = config.n_routed_experts
            values.copy_(torch.rand(len(values), experts).argsort()[:, : values.shape[1]])
        elif name.endswith("embed_tokens.weight"):
            values.normal_(0, 1)  # or biases would outweigh the token, and every route be the same
        elif name.endswith(("correction_bias", "position_bias")):
            values.normal_(0, 0.5)
        elif family in WITH_VISION and re.search(r"(?<!linear_attn\.)norm(_\w+)?\.weight", name):
            values.normal_(0, 0.3)  # they are added to 1
        elif family == "gpt_oss" and name.endswith("gate_up_proj"):
            values.mul_(3)  # so that the limit bites
    return model


def random_like(values, scheme, rng):
    """Codes and scales of the same size as `values`, which becomes what they mean."""
    size = float(values.std()) / RMS_OF_CODES[scheme[0]]
    codes, scales, weights = random_matrix(scheme, values.shape, [size * 0.7, size * 1.4], rng)
    values.copy_(weights)
    return codes, scales


def _official_gpt_oss(model, tensors, rng):
    for name, values in model.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            codes, scales = random_like(values.mT, SCHEMES["MXFP4"], rng)
            del tensors[name]
            tensors[f"{name}_blocks"] = codes.unflatten(-1, (-1, 16))
            tensors[f"{name}_scales"] = scales.view(torch.uint8)
    return {"quantization_config": {"quant_method": "mxfp4"}}


_V4_IN_FP8 = {
    "self_attn.q_a_proj": "attn.wq_a",
    "self_attn.q_b_proj": "attn.wq_b",
    "self_attn.kv_proj": "attn.wkv",
    "self_attn.o_a_proj": "attn.wo_a",
    "self_attn.o_b_proj": "attn.wo_b",
    "self_attn.compressor.indexer.q_b_proj": "attn.indexer.wq_b",
    "mlp.shared_experts.gate_proj": "ffn.shared_experts.w1",
    "mlp.shared_experts.up_proj": "ffn.shared_experts.w3",
    "mlp.shared_experts.down_proj": "ffn.shared_experts.w2",
}


def _official_deepseek_v4(model, tensors, rng, fp8, fp4):
    for name in list(tensors):
        official = name.removeprefix("model.").replace("embed_tokens", "embed")
        official = official.replace("hc_head.hc_", "hc_head_").replace("attn.norm", "attn.kv_norm")
        tensors[official] = tensors.pop(name)

    def pack(name, values, scheme):
        codes, scales = random_like(values, SCHEMES[scheme], rng)
        assert f"{name}.weight" in tensors
        tensors[f"{name}.weight"] = codes.view(torch.int8) if scheme == "MXFP4" else codes
        tensors[f"{name}.scale"] = scales

    for number, layer in enumerate(model.model.layers):
        own = layer.state_dict()
        for name, official in _V4_IN_FP8.items():
            if fp8 and f"{name}.weight" in own:
                pack(f"layers.{number}.{official}", own[f"{name}.weight"], "FP8 tiles of E8M0")
        stacks = (*layer.mlp.experts.gate_up_proj.chunk(2, 1), layer.mlp.experts.down_proj)
        for role, stack in zip(("w1", "w3", "w2"), stacks, strict=True):
            for expert, values in enumerate(stack if fp4 else ()):
                pack(f"layers.{number}.ffn.experts.{expert}.{role}", values, "MXFP4")
    quantization = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    return {"quantization_config": quantization, "expert_dtype": "fp4"} if fp8 else {}


def _official_qwen(model, tensors):
    for name in [name for name in tensors if ".mlp.experts." in name]:
        del tensors[name]
    tensors |= {name: each for name, each in model.state_dict().items() if ".mlp.experts." in name}
    return {}


def edit_tensors(folder, edit):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    result = edit(tensors)
    tensors = {name: values.contiguous().clone() for name, values in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return result


def save_official(family, folder, *, fp8=True, fp4=True, **changes):
    """Returns the model that the files mean, in float32."""
    model, rng = build(family, **changes), np.random.default_rng(0)

    def edit(tensors):
        if family == "gpt_oss" and fp4:
            return _official_gpt_oss(model, tensors, rng)
        if family == "deepseek_v4":
            return _official_deepseek_v4(model, tensors, rng, fp8, fp4)
        return _official_qwen(model, tensors) if family in WITH_VISION else {}

    extra = edit_tensors(tiny.save(model, folder), edit)
    names = {"model_type": family, "architectures": [type(model).__name__]}
    (folder / "config.json").write_text(json.dumps(settings_of(family, **changes) | names | extra))
    return model


def text_ids(count):
    """With an end token inside, where n-grams start afresh."""
    ids = tiny.random_ids(count)
    ids[40] = tiny.END
    return ids

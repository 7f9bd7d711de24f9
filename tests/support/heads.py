"""Tiny models with draft heads in the official layouts, and the heads' own logits."""

import itertools
import json
from array import array
from dataclasses import dataclass, replace

import numpy as np

import moe_sdk
from moe_sdk._native.protocol import HeadRequest
from moe_sdk.drafting import HeadDrafter
from tests.support import families, layouts, tiny

SIZE, STREAMS, RANK = 128, 4, 32
DSPARK = {
    "dspark_block_size": 5,
    "dspark_noise_token_id": 299,
    "dspark_target_layer_ids": [1, 2],
    "dspark_markov_rank": RANK,
}


def matrix(rng, *shape):
    return rng.standard_normal(shape, np.float32) * shape[-1] ** -0.5


def norm(rng, size, mean=1):
    return mean + 0.3 * rng.standard_normal(size, np.float32)


def copy_shuffled(rng, tensors, old, new):
    """Other weights of the same shapes and sizes."""
    for name in [name for name in tensors if name.startswith(old) and "tid2eid" not in name]:
        tensors[new + name.removeprefix(old)] = rng.permuted(tensors[name])


def save_qwen(family, folder):
    model = families.save_official(family, folder, mtp_num_hidden_layers=1)
    body = "model." if family == "qwen3_next" else "model.language_model."
    last = model.config.get("text_config", model.config)["num_hidden_layers"] - 1

    def add(tensors):
        rng = np.random.default_rng(1)
        copy_shuffled(rng, tensors, f"{body}layers.{last}.", "mtp.layers.0.")
        own = {"pre_fc_norm_embedding": norm(rng, SIZE, 0)}
        if family != "qwen4_exp":
            own |= {"fc": matrix(rng, SIZE, 2 * SIZE), "norm": norm(rng, SIZE, 0)}
            own["pre_fc_norm_hidden"] = norm(rng, SIZE, 0)
        else:
            own |= {"fc_embedding": matrix(rng, SIZE, SIZE), "fc_hidden": matrix(rng, SIZE, SIZE)}
            own["pre_fc_norm_hidden"] = norm(rng, STREAMS * SIZE, 0)
            mixer = "hyper_connection_mixer."
            copy_shuffled(rng, tensors, f"model.language_model.{mixer}", f"mtp.{mixer}")
        tensors |= {f"mtp.{name}.weight": values for name, values in own.items()}

    families.edit_tensors(folder, add)
    return model


def save_with_last_layer(family, folder):
    """GLM and DeepSeek-V3 store their head as one more layer, with copies of what it borrows."""
    model = families.save_official(family, folder, num_nextn_predict_layers=1)
    count = model.config["num_hidden_layers"]

    def add(tensors):
        rng, head = np.random.default_rng(1), f"model.layers.{count}."
        copy_shuffled(rng, tensors, f"model.layers.{count - 1}.", head)
        own = {name: norm(rng, SIZE) for name in ("enorm", "hnorm", "shared_head.norm")}
        own["eh_proj"] = matrix(rng, SIZE, 2 * SIZE)
        own["embed_tokens"] = tensors["model.embed_tokens.weight"].copy()
        own["shared_head.head"] = tensors["lm_head.weight"].copy()
        tensors |= {f"{head}{name}.weight": values for name, values in own.items()}

    families.edit_tensors(folder, add)
    return model


def save_with_mtp(family, folder):
    return (save_qwen if family.startswith("qwen") else save_with_last_layer)(family, folder)


def save_deepseek(folder, *, dspark, fp4=False):
    model = families.save_official("deepseek_v4", folder, fp8=False, fp4=fp4)
    last = 2 if dspark else 0

    def add(tensors):
        rng = np.random.default_rng(1)
        for stage in range(last + 1):
            for part in ("attn", "hc_"):
                copy_shuffled(rng, tensors, f"layers.0.{part}", f"mtp.{stage}.{part}")
            copy_shuffled(rng, tensors, "layers.1.ffn", f"mtp.{stage}.ffn")
        copy_shuffled(rng, tensors, "hc_head", f"mtp.{last}.hc_head")
        own = {f"{last}.norm": norm(rng, SIZE)}
        if dspark:
            own |= {"0.main_proj": matrix(rng, SIZE, 2 * SIZE), "0.main_norm": norm(rng, SIZE)}
            own["2.markov_head.markov_w1"] = rng.standard_normal(
                (tiny.VOCABULARY, RANK), np.float32
            )
            own["2.markov_head.markov_w2"] = matrix(rng, tiny.VOCABULARY, RANK)
            own["2.confidence_head.proj"] = matrix(rng, 1, SIZE + RANK) / 4
        else:
            own |= {"0.e_proj": matrix(rng, SIZE, SIZE), "0.h_proj": matrix(rng, SIZE, SIZE)}
            own |= {"0.enorm": norm(rng, SIZE), "0.hnorm": norm(rng, SIZE)}
        tensors |= {f"mtp.{name}.weight": values for name, values in own.items()}

    families.edit_tensors(folder, add)
    config = json.loads((folder / "config.json").read_text())
    own = DSPARK if dspark else {"num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config | own))
    return model


DFLASH = {
    "hidden_size": SIZE,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 3e4},
    "layer_types": ["full_attention"] * 2,
    "sliding_window": 20,
}
DFLASH_BLOCK = {"block_size": 6, "mask_token_id": 299, "target_layer_ids": [0, 2, 3]}


DFLASH_2 = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 24, "selector_top_k": 5}


def _save(folder, tensors, settings):
    folder.mkdir(exist_ok=True)
    tiny.write_tensors(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))
    return tensors


def save_dflash(folder, **changes):
    """Returns its tensors."""
    tensors = tiny.random_tensors(layouts.shapes("dflash", DFLASH | DFLASH_BLOCK))
    names = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3"}
    return _save(folder, tensors, DFLASH | names | {"dflash_config": DFLASH_BLOCK} | changes)


def save_dflash2(folder):
    tensors, rng = save_dflash(folder), np.random.default_rng(2)
    for layer, part in itertools.product(range(2), ("attention", "mlp")):
        prefix = f"layers.{layer}.{part}_conv."
        tensors[f"{prefix}base_kernel"] = rng.standard_normal((2, 3, SIZE), np.float32) / 2
        tensors[f"{prefix}kernel_projection.weight"] = matrix(rng, 2 * 3 * SIZE // 16, SIZE) / 2
    for name in ("predecessor_codebook", "successor_codebook"):
        tensors[f"candidate_selector.{name}"] = 2 * matrix(rng, tiny.VOCABULARY, 24)
    tensors["candidate_selector.hidden_projection.weight"] = matrix(rng, 24, SIZE)
    names = {"architectures": ["DFlash2DraftModel"], "model_type": "qwen3"}
    own = {"dflash_config": DFLASH_BLOCK | DFLASH_2, "vocab_size": tiny.VOCABULARY}
    return _save(folder, tensors, DFLASH | names | own)


DRAFT_TOKENS = np.delete(np.arange(tiny.VOCABULARY), np.s_[::3])
"""The part of the vocabulary that some heads have."""


def save_eagle3(folder, **changes):
    """In the layout of EAGLE's authors and of SpecForge."""
    rng, count = np.random.default_rng(3), len(DRAFT_TOKENS)
    shapes = {"fc": (SIZE, 3 * SIZE), "lm_head": (count, SIZE)}
    shapes |= {f"midlayer.self_attn.{name}_proj": (SIZE, 2 * SIZE) for name in "kv"}
    shapes |= {
        "midlayer.self_attn.q_proj": (256, 2 * SIZE),
        "midlayer.self_attn.o_proj": (SIZE, 256),
    }
    shapes |= {f"midlayer.mlp.{name}_proj": (96, SIZE) for name in ("gate", "up")}
    shapes["midlayer.mlp.down_proj"] = (SIZE, 96)
    tensors = {f"{name}.weight": matrix(rng, *shape) for name, shape in shapes.items()}
    norms = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
    for name in ("norm", *(f"midlayer.{each}" for each in norms)):
        tensors[f"{name}.weight"] = norm(rng, SIZE)
    tensors["d2t"] = DRAFT_TOKENS - np.arange(count)
    tensors["t2d"] = np.isin(np.arange(tiny.VOCABULARY), DRAFT_TOKENS)
    settings = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"}
    settings |= {"num_hidden_layers": 1, "layer_types": None, "sliding_window": None}
    settings |= {"vocab_size": tiny.VOCABULARY, "draft_vocab_size": count}
    return _save(folder, tensors, DFLASH | settings | changes)


@dataclass
class Drafted:
    tokens: list[int]
    logits: np.ndarray
    chances: list[float]


async def draft_logits(model, ids, count):
    """Of a greedy draft."""
    drafter = HeadDrafter(model)
    logits = np.zeros((count, model.plan.vocabulary_size), np.float32)
    rules = replace(drafter._rules(None), stop_tokens=frozenset())
    request = HeadRequest(tokens=array("i", ids), count=count, rules=rules, logits=logits)
    draws = await drafter._draft(request, None)
    return Drafted([draw.token for draw in draws], logits, [draw.logprob for draw in draws])


async def draft_logits_of(source, ids, count, **options):
    async with moe_sdk.load(source, kv_dtype="f32", **options) as model:
        return await draft_logits(model, ids, count)

"""Tiny models with draft heads in the official layouts, and the heads' own logits."""

import json
from array import array
from dataclasses import dataclass, replace

import numpy as np

import moe_sdk
from moe_sdk._native.step import HeadRequest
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

    def add(tensors):
        rng = np.random.default_rng(1)
        copy_shuffled(rng, tensors, "model.language_model.layers.3.", "mtp.layers.0.")
        own = {"pre_fc_norm_embedding": norm(rng, SIZE, 0)}
        if family == "qwen3_5_moe":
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


def save_deepseek(folder, *, dspark):
    model = families.save_official("deepseek_v4", folder, fp8=False, fp4=False)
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
    (folder / "config.json").write_text(json.dumps(config | (DSPARK if dspark else {})))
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


def save_dflash(folder, **changes):
    """Returns its tensors."""
    tensors = tiny.random_tensors(layouts.shapes("dflash", DFLASH | DFLASH_BLOCK))
    folder.mkdir(exist_ok=True)
    tiny.write_tensors(tensors, folder / "model.safetensors")
    names = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3"}
    settings = DFLASH | names | {"dflash_config": DFLASH_BLOCK} | changes
    (folder / "config.json").write_text(json.dumps(settings))
    return tensors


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

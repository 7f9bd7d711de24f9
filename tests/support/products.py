"""A model whose one layer adds nothing gives `head @ norm(embedding)`, which shows one product."""

import json

import gguf
import numpy as np

import moe_sdk
from moe_sdk._native.engine import instruction_sets
from tests.support import blocks, tiny
from tests.support.measures import same_bits
from tests.support.scaled import SCHEMES, random_matrix

ROWS = 45
EPSILON = 2.0**-24
_NAMES = {
    "gguf": [
        ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"],
        [f"blk.0.{name}" for name in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up")],
        ["blk.0.attn_output", "blk.0.ffn_down"],
    ],
    "safetensors": [
        ["model.norm", "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm"],
        [
            f"model.layers.0.{name}_proj"
            for name in ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
        ],
        ["model.layers.0.self_attn.o_proj", "model.layers.0.mlp.down_proj"],
    ],
}


def layer_that_adds_nothing(columns, container):
    kinds = (np.ones(columns), np.zeros((2, columns)), np.zeros((columns, 2)))
    return {
        f"{name}.weight": values.astype(np.float32)
        for names, values in zip(_NAMES[container], kinds, strict=True)
        for name in names
    }


def write_gguf_product(path, embedding, head):
    """Each argument is a format and its bytes."""
    kind, data = embedding
    columns = data.shape[1] // kind.block_bytes * kind.block_weights
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_embedding_length(columns)
    writer.add_feed_forward_length(2)
    writer.add_head_count(1)
    writer.add_key_length(2)
    writer.add_layer_norm_rms_eps(1e-30)
    blocks.add_tensor(writer, "token_embd.weight", *embedding)
    blocks.add_tensor(writer, "output.weight", *head)
    for name, values in layer_that_adds_nothing(columns, "gguf").items():
        writer.add_tensor(name, values)
    blocks.finish(writer)
    return path


def as_stored(values):
    return blocks.FORMATS["F32"], values.astype(np.float32).view(np.uint8)


def extreme_matrix(kind, columns, rng):
    """Random rows, and rows of the bytes that give the largest and smallest codes. Scales run
    from zero through float16's subnormals to its largest value, of either sign."""
    codes = blocks.random_codes(kind, (ROWS, columns), rng)
    for row, byte in enumerate((0x00, 0xFF, 0x7F, 0x80, 0x77, 0x88)):
        codes[row] = byte
    sizes = rng.choice([2.0**-24, 2.0**-15, 1e-3, 1, 65504], (ROWS, 1))
    scales = sizes * rng.choice([0, 1, -1, 0.7, -0.6], (ROWS, columns // kind.block_weights))
    return blocks.with_scales(kind, codes, scales.flatten())


def write_scaled_product(folder, embedding, codes, scales):
    config = {
        "model_type": "llama",
        "hidden_size": embedding.shape[1],
        "num_hidden_layers": 1,
        "intermediate_size": 2,
        "num_attention_heads": 1,
        "head_dim": 2,
        "rms_norm_eps": 1e-30,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tensors = layer_that_adds_nothing(embedding.shape[1], "safetensors")
    tensors["model.embed_tokens.weight"] = embedding.astype(np.float32)
    tensors |= {"lm_head.weight": codes, "lm_head.weight_scale": scales}
    tiny.write_tensors(tensors, folder / "model.safetensors")
    return folder


def write_damaged_product(folder, damaged):
    rng = np.random.default_rng(0)
    scheme = SCHEMES["MXFP4" if "MXFP4" in damaged else "FP8 tiles of E8M0"]
    codes, scales, _ = random_matrix(scheme, (ROWS, 256), [1.0], rng)
    (codes if "code" in damaged else scales).view(np.uint8)[-1, -1] = 0xFF
    return write_scaled_product(folder, exact_inputs(256, rng), codes, scales)


def normalised(rows):
    rows = rows.astype(np.float64)
    return rows / np.sqrt(np.mean(rows**2, -1, keepdims=True))


def exact_inputs(columns, rng):
    """Rows that int8 holds exactly, the first two of them with every code at its limit."""
    codes = rng.integers(-127, 128, (ROWS, columns // 32, 32))
    codes[..., 5] = 127
    codes[0], codes[1] = 127, -127
    return (codes * rng.uniform(0.1, 1, (ROWS, columns // 32, 1))).reshape(ROWS, columns)


def error_bound(inputs, weights, block_weights):
    # A sum of n roundings strays by about sqrt(n) of them, each relative to the terms' sizes.
    # A zero point is added apart from its codes, so a block's largest weight stands for all.
    largest = np.abs(weights).reshape(ROWS, -1, block_weights).max(-1)
    sizes = np.abs(inputs) @ np.repeat(largest, block_weights, -1).T
    return 2 * np.sqrt(inputs.shape[1]) * EPSILON * sizes + 1e-36


async def check_product(source, weights, embedding, block_weights):
    """For all of the embedding's rows at once and for one alone.

    It runs on the scalar set and on two of the others, which take turns from one shape to the next.
    The native tests compare every set with the scalar one, for every format.
    """
    vector_sets = instruction_sets()[:-1]
    turn = len(embedding) + weights.shape[1] // 32
    inputs, ids = normalised(embedding), range(len(embedding))
    tolerance = error_bound(inputs, weights, block_weights)
    logits = {}
    for isa in ["scalar", *(vector_sets[turn % 2 :: 2] if len(vector_sets) > 2 else vector_sets)]:
        async with moe_sdk.load(source, isa=isa) as model:
            logits[isa] = await model.logits(ids)
            assert same_bits(await model.logits([0]), logits[isa][:1])
    assert (np.abs(logits["scalar"] - inputs @ weights.T) <= tolerance).all()
    assert all(same_bits(each, logits["scalar"]) for each in logits.values())

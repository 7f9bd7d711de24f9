"""A model whose one layer adds nothing gives `head @ norm(embedding)`, which shows one product."""

import numpy as np

from moe_sdk._engine.core import instruction_sets
from tests.support.measures import same_bits
from tests.support.sessions import logits_of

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


def normalised(rows):
    rows = rows.astype(np.float64)
    return rows / np.sqrt(np.mean(rows**2, -1, keepdims=True))


def exact_inputs(columns, rng):
    """Rows that int8 holds exactly, the first two of them with every code at its limit."""
    codes = rng.integers(-127, 128, (ROWS, columns // 32, 32))
    codes[..., 5] = 127
    codes[0], codes[1] = 127, -127
    return (codes * rng.uniform(0.1, 1, (ROWS, columns // 32, 1))).reshape(ROWS, columns)


async def check_product(source, weights, embedding, block_weights):
    """On every instruction set, for all of the embedding's rows at once and for one alone."""
    inputs, ids = normalised(embedding), range(len(embedding))
    # A sum of n roundings strays by about sqrt(n) of them, each relative to the terms' sizes.
    # A zero point is added apart from its codes, so a block's largest weight stands for all.
    largest = np.abs(weights).reshape(ROWS, -1, block_weights).max(-1)
    sizes = np.abs(inputs) @ np.repeat(largest, block_weights, -1).T
    tolerance = 2 * np.sqrt(inputs.shape[1]) * EPSILON * sizes + 1e-36

    scalar = await logits_of(source, ids, isa="scalar")
    assert (np.abs(scalar - inputs @ weights.T) <= tolerance).all()
    for isa in instruction_sets():
        assert same_bits(await logits_of(source, ids, isa=isa), scalar)
        assert same_bits(await logits_of(source, [0], isa=isa), scalar[:1])

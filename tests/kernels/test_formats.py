"""Every GGUF format on every instruction set, against the `gguf` package's dequantizer."""

import anyio
import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_sdk._engine.core import instruction_sets
from tests.support import blocks, tiny
from tests.support.measures import mean_divergence
from tests.support.products import (
    EPSILON,
    ROWS,
    check_product,
    exact_inputs,
    layer_that_adds_nothing,
    normalised,
)
from tests.support.sessions import logits_of

each_format = pytest.mark.parametrize("kind", blocks.FORMATS.values(), ids=blocks.FORMATS)


def write_product(path, embedding, head):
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


@each_format
@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(
    length=st.sampled_from([32, 640, 1408, 2880]),
    tokens=st.sampled_from([2, 3, 4, 5, 7, 9, 16, ROWS]),
    seed=st.integers(0, 2**32),
)
def test_products_match_the_dequantized_matrix(kind, length, tokens, seed, tmp_path_factory):
    rng = np.random.default_rng(seed)
    columns = length + -length % kind.block_weights
    data, inputs = extreme_matrix(kind, columns, rng), exact_inputs(columns, rng)
    path = tmp_path_factory.mktemp("product") / "model.gguf"
    write_product(path, as_stored(inputs), (kind, data))
    weights = blocks.dequantize(kind, data).astype(np.float64)
    anyio.run(check_product, path, weights, inputs[:tokens], kind.block_weights)


@each_format
@pytest.mark.anyio
@pytest.mark.parametrize("isa", instruction_sets())
async def test_embedding_rows_match_the_dequantized_matrix(kind, isa, tmp_path):
    data = blocks.typical(kind, (512, 512), np.random.default_rng(1))
    path = write_product(tmp_path / "model.gguf", (kind, data), as_stored(np.eye(512)))
    rows = await logits_of(path, range(0, 512, 7), isa=isa)
    expected = normalised(blocks.dequantize(kind, data))[::7]
    np.testing.assert_allclose(rows, expected, rtol=0, atol=8 * EPSILON * np.abs(expected).max())


@each_format
@pytest.mark.anyio
async def test_a_whole_model_agrees_with_transformers(kind, tmp_path):
    # Every Expert is used, so that no rounding can tip a router's choice.
    reference = tiny.granite(
        hidden_size=256,
        num_attention_heads=4,
        intermediate_size=256,
        num_local_experts=3,
        logits_scaling=1.0,
    )
    names = ("attn_q", "attn_k", "attn_v", "output.weight", "exps", "token_embd")
    path = tiny.save_gguf(reference, tmp_path / "model.gguf", dict.fromkeys(names, kind.name))
    ids = tiny.random_ids(64)
    # Rounding to int8 adds about 0.5% of noise to each product, which comes to 1e-4 nats.
    assert mean_divergence(tiny.logits(reference, ids), await logits_of(path, ids)) < 5e-4

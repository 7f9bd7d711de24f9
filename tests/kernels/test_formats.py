"""Every GGUF format on every instruction set, against the `gguf` package's dequantizer."""

import anyio
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_sdk._native.engine import instruction_sets
from tests.support import blocks, tiny
from tests.support.measures import mean_divergence
from tests.support.products import (
    EPSILON,
    ROWS,
    as_stored,
    check_product,
    exact_inputs,
    extreme_matrix,
    normalised,
    write_gguf_product,
)
from tests.support.sessions import logits_of

each_format = pytest.mark.parametrize("kind", blocks.FORMATS.values(), ids=blocks.FORMATS)


@pytest.mark.slow
@each_format
@settings(max_examples=10)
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
    write_gguf_product(path, as_stored(inputs), (kind, data))
    weights = blocks.dequantize(kind, data).astype(np.float64)
    anyio.run(check_product, path, weights, inputs[:tokens], kind.block_weights)


@pytest.mark.slow
@each_format
@pytest.mark.anyio
@pytest.mark.parametrize("isa", instruction_sets())
async def test_embedding_rows_match_the_dequantized_matrix(kind, isa, tmp_path):
    data = blocks.typical(kind, (512, 512), np.random.default_rng(1))
    path = write_gguf_product(tmp_path / "model.gguf", (kind, data), as_stored(np.eye(512)))
    rows = await logits_of(path, range(0, 512, 7), isa=isa)
    expected = normalised(blocks.dequantize(kind, data))[::7]
    np.testing.assert_allclose(rows, expected, rtol=0, atol=8 * EPSILON * np.abs(expected).max())


@each_format
@pytest.mark.anyio
async def test_a_whole_model_agrees(kind, oracle, tmp_path):
    # Every Expert is used, so that no rounding can tip a router's choice.
    made = tiny.granite(
        hidden_size=256,
        num_attention_heads=4,
        intermediate_size=256,
        num_local_experts=3,
        logits_scaling=1.0,
    )
    names = ("attn_q", "attn_k", "attn_v", "output.weight", "exps", "token_embd")
    path = tiny.save_gguf(made, tmp_path / "model.gguf", dict.fromkeys(names, kind.name))
    ids = tiny.random_ids(64)
    # Rounding to int8 adds about 0.5% of noise to each product, which comes to 1e-4 nats.
    assert mean_divergence(oracle.logits(made, ids), await logits_of(path, ids)) < 5e-4

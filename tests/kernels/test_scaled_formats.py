"""The formats of safetensors files, against the types of `ml_dtypes` and PyTorch."""

import anyio
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moe_sdk
from tests.support import tiny
from tests.support.measures import mean_divergence
from tests.support.products import (
    ROWS,
    check_product,
    exact_inputs,
    write_damaged_product,
    write_scaled_product,
)
from tests.support.scaled import each_scheme, random_matrix, save_granite
from tests.support.sessions import logits_of


@pytest.mark.reference
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e8m0fnu", "bfloat16"])
def test_every_code_means_the_same_to_ml_dtypes_and_pytorch(name):
    import torch

    dtype = np.dtype(getattr(ml_dtypes, name))
    codes = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
    theirs = torch.from_numpy(codes).view(getattr(torch, name)).float().numpy()
    np.testing.assert_array_equal(codes.view(dtype).astype(np.float32), theirs)


@pytest.mark.slow
@each_scheme
@settings(max_examples=10)
@given(
    columns=st.sampled_from([32, 640, 1408, 2880]),
    tokens=st.sampled_from([2, 3, 5, 7, 9, ROWS]),
    seed=st.integers(0, 2**32),
)
def test_products_match_the_dequantized_matrix(scheme, columns, tokens, seed, tmp_path_factory):
    rng = np.random.default_rng(seed)
    columns += -columns % 64 if scheme[0] in ("NVFP4", "INT4_F32") else 0
    sizes = [2.0**-127, 2.0**-24, 1e-3, 0.7, 65504]
    extreme_rows = (0x7E, 0xFE, 0x7F, 0x80, 0x77, 0x01)
    codes, scales, weights = random_matrix(scheme, (ROWS, columns), sizes, rng, extreme_rows)
    inputs = exact_inputs(columns, rng)
    folder = write_scaled_product(tmp_path_factory.mktemp("product"), inputs, codes, scales)
    anyio.run(check_product, folder, weights, inputs[:tokens], 32)


@each_scheme
@pytest.mark.anyio
async def test_a_whole_model_agrees(scheme, oracle, tmp_path):
    made = save_granite(scheme, tmp_path)
    ids = tiny.random_ids(64)
    async with moe_sdk.load(tmp_path) as model:
        assert model.plan.formats[0] == scheme[0]
        assert mean_divergence(oracle.logits(made, ids), await model.logits(ids)) < 5e-4


@pytest.mark.anyio
@pytest.mark.parametrize("damaged", ["FP8 code", "FP8 scale", "MXFP4 scale"])
async def test_a_nan_is_an_error_and_not_a_number(damaged, tmp_path):
    with pytest.raises(moe_sdk.NumericError):
        await logits_of(write_damaged_product(tmp_path, damaged), [3])


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("dtype", "grid", "cause"),
    [
        (np.int8, (ROWS, 2), r"weight_scale has the shape \[45, 2\].*INT8 can be.*\[45, 1\]"),
        (ml_dtypes.float8_e5m2, (1,), "lm_head.weight is F8_E5M2 with F32 scales"),
    ],
)
async def test_another_scheme_is_refused(dtype, grid, cause, tmp_path):
    write_scaled_product(
        tmp_path, np.ones((ROWS, 256)), np.ones((ROWS, 256), dtype), np.ones(grid, np.float32)
    )
    with pytest.raises(moe_sdk.UnsupportedModelError, match=cause):
        await logits_of(tmp_path, [0])

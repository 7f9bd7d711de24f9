"""FP8, INT8 and MXFP4 in safetensors, against PyTorch's own types and the values of E2M1."""

import json

import anyio
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import moe_sdk
from tests.support import tiny
from tests.support.measures import mean_divergence
from tests.support.products import ROWS, check_product, exact_inputs, layer_that_adds_nothing
from tests.support.sessions import logits_of

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
# The format, the rows and columns of a tile (0 for all), and the type of the scales.
SCHEMES = {
    "FP8 tiles": ("FP8", 128, 128, torch.float32),
    "FP8 tiles of E8M0": ("FP8", 128, 128, torch.float8_e8m0fnu),
    "FP8 rows": ("FP8", 1, 0, torch.bfloat16),
    "FP8 whole": ("FP8", 0, 0, torch.float32),
    "INT8 rows": ("INT8", 1, 0, torch.float16),
    "INT8 whole": ("INT8", 0, 0, torch.bfloat16),
    "MXFP4": ("MXFP4", 1, 32, torch.float8_e8m0fnu),
}
RMS_OF_CODES = {"FP8": 100, "INT8": 74, "MXFP4": 3}
each_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)


def random_matrix(scheme, shape, sizes, rng, extreme_rows=()):
    """Its codes, its scales, and the weights that they mean."""
    kind, tile_rows, tile_columns, scale_type = scheme
    *stack, rows, columns = shape
    data = rng.integers(0, 256, (*stack, rows, columns // (2 if kind == "MXFP4" else 1)), np.uint8)
    for row, byte in enumerate(extreme_rows):
        data[row] = byte
    if kind == "FP8":
        data[data & 0x7F == 0x7F] -= 1  # NaN
        # Floats cannot saturate, and equal terms would all round the same way.
        data ^= rng.choice(np.array([0, 0x80], np.uint8), data.shape)
    codes = torch.from_numpy(data)
    if kind == "MXFP4":
        values = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
    else:
        codes = codes.view(torch.float8_e4m3fn if kind == "FP8" else torch.int8)
        values = codes.float()
    tile_rows, tile_columns = tile_rows or rows, tile_columns or columns
    grid = (*stack, -(-rows // tile_rows), -(-columns // tile_columns))
    scales = torch.tensor(rng.choice(sizes, grid)).to(scale_type)
    spread = scales.double().repeat_interleave(tile_rows, -2).repeat_interleave(tile_columns, -1)
    return codes, scales, values * spread[..., :rows, :columns]


def write_product(folder, embedding, codes, scales):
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
    tensors = {name: torch.from_numpy(values) for name, values in tensors.items()}
    tensors |= {"lm_head.weight": codes, "lm_head.weight_scale": scales}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return folder


@each_scheme
@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(
    columns=st.sampled_from([32, 640, 1408, 2880]),
    tokens=st.sampled_from([2, 3, 5, 7, 9, ROWS]),
    seed=st.integers(0, 2**32),
)
def test_products_match_the_dequantized_matrix(scheme, columns, tokens, seed, tmp_path_factory):
    rng = np.random.default_rng(seed)
    sizes = [2.0**-127, 2.0**-24, 1e-3, 0.7, 65504]
    extreme_rows = (0x7E, 0xFE, 0x7F, 0x80, 0x77, 0x01)
    codes, scales, weights = random_matrix(scheme, (ROWS, columns), sizes, rng, extreme_rows)
    inputs = exact_inputs(columns, rng)
    folder = write_product(tmp_path_factory.mktemp("product"), inputs, codes, scales)
    anyio.run(check_product, folder, weights.numpy(), inputs[:tokens], 32)


@each_scheme
@pytest.mark.anyio
async def test_a_whole_model_agrees_with_transformers(scheme, tmp_path):
    # A fused gate and up whose halves meet inside a tile. Every Expert is used, so that no
    # rounding can tip a router's choice.
    reference = tiny.granite(
        hidden_size=192, intermediate_size=160, num_local_experts=3, logits_scaling=1.0
    )
    tiny.save(reference, tmp_path)
    tensors, rng = reference.state_dict(), np.random.default_rng(0)
    for name, values in list(tensors.items()):
        if values.dim() > 1 and "router" not in name:
            size = values.shape[-1] ** -0.5 / RMS_OF_CODES[scheme[0]]
            codes, scales, weights = random_matrix(
                scheme, values.shape, [size / 2, size * 1.3], rng
            )
            values.copy_(weights)
            if scheme[0] == "MXFP4":  # as compressed-tensors and GPT-OSS spell it
                del tensors[name]
                tensors[f"{name}_packed"] = codes.unflatten(
                    -1, (-1, 16) if "exp" in name else (-1,)
                )
                tensors[f"{name}_scale"] = scales.view(torch.uint8)
            else:
                tensors |= {name: codes, f"{name}_scale_inv": scales}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")

    ids = tiny.random_ids(64)
    async with moe_sdk.load(tmp_path) as model:
        assert model.plan.formats[0] == scheme[0]
        assert mean_divergence(tiny.logits(reference, ids), await model.logits(ids)) < 5e-4


@pytest.mark.anyio
@pytest.mark.parametrize("damaged", ["FP8 code", "FP8 scale", "MXFP4 scale"])
async def test_a_nan_is_an_error_and_not_a_number(damaged, tmp_path):
    rng = np.random.default_rng(0)
    scheme = SCHEMES["MXFP4" if "MXFP4" in damaged else "FP8 tiles of E8M0"]
    codes, scales, _ = random_matrix(scheme, (ROWS, 256), [1.0], rng)
    (codes if "code" in damaged else scales).view(torch.uint8)[-1, -1] = 0xFF
    with pytest.raises(moe_sdk.NumericError):
        await logits_of(write_product(tmp_path, exact_inputs(256, rng), codes, scales), [3])


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("dtype", "grid", "cause"),
    [
        (torch.int8, (ROWS, 2), r"weight_scale has the shape \[45, 2\].*INT8 can be.*\[45, 1\]"),
        (torch.float8_e5m2, (1,), "lm_head.weight is F8_E5M2 with F32 scales"),
    ],
)
async def test_another_scheme_is_refused(dtype, grid, cause, tmp_path):
    write_product(tmp_path, np.ones((ROWS, 256)), torch.ones(ROWS, 256).to(dtype), torch.ones(grid))
    with pytest.raises(moe_sdk.UnsupportedModelError, match=cause):
        await logits_of(tmp_path, [0])

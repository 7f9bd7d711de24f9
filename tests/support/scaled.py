"""Random quantized matrices with scales apart from them, by the types of `ml_dtypes`."""

import ml_dtypes
import numpy as np
import pytest

from tests.support import tiny

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
# The format, the rows and columns of a tile (0 for all), and the type of the scales.
SCHEMES = {
    "FP8 tiles": ("FP8", 128, 128, np.float32),
    "FP8 tiles of E8M0": ("FP8", 128, 128, ml_dtypes.float8_e8m0fnu),
    "FP8 rows": ("FP8", 1, 0, ml_dtypes.bfloat16),
    "FP8 whole": ("FP8", 0, 0, np.float32),
    "INT8 rows": ("INT8", 1, 0, np.float16),
    "INT8 whole": ("INT8", 0, 0, ml_dtypes.bfloat16),
    "MXFP4": ("MXFP4", 1, 32, ml_dtypes.float8_e8m0fnu),
    "NVFP4": ("NVFP4", 1, 16, ml_dtypes.float8_e4m3fn),
    "INT4 groups": ("INT4", 1, 32, ml_dtypes.bfloat16),
    "INT4 wide groups": ("INT4_F32", 1, 64, np.float16),
}
RMS_OF_CODES = {"FP8": 100, "INT8": 74, "MXFP4": 3, "NVFP4": 3, "INT4": 4.6, "INT4_F32": 4.6}
each_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)


def random_matrix(scheme, shape, sizes, rng, extreme_rows=()):
    """Its codes, its scales, and the weights that they mean."""
    kind, tile_rows, tile_columns, scale_type = scheme
    *stack, rows, columns = shape
    data = rng.integers(0, 256, (*stack, rows, columns // (2 if "4" in kind else 1)), np.uint8)
    for row, byte in enumerate(extreme_rows):
        data[row] = byte
    if kind == "FP8":
        data[data & 0x7F == 0x7F] -= 1  # NaN
        # Floats cannot saturate, and equal terms would all round the same way.
        data ^= rng.choice(np.array([0, 0x80], np.uint8), data.shape)
    nibbles = np.stack([data & 15, data >> 4], -1).reshape(*stack, rows, -1)
    if kind.endswith("FP4"):
        codes, values = data, E2M1[nibbles]
    elif kind.startswith("INT4"):
        codes, values = data.view(np.int32), nibbles - 8.0
    else:
        codes = data.view(ml_dtypes.float8_e4m3fn if kind == "FP8" else np.int8)
        values = codes.astype(np.float64)
    tile_rows, tile_columns = tile_rows or rows, tile_columns or columns
    grid = (*stack, -(-rows // tile_rows), -(-columns // tile_columns))
    scales = np.minimum(rng.choice(sizes, grid), ml_dtypes.finfo(scale_type).max).astype(scale_type)
    spread = scales.astype(np.float64).repeat(tile_rows, -2).repeat(tile_columns, -1)
    return codes, scales, values * spread[..., :rows, :columns]


# A quantizer writes the names that the tensors have inside transformers.
_LOADED_NAMES = {
    "input_linear.weight": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
    "router.layer": "router",
}


def save_granite(scheme, folder):
    """Returns the same model in floats."""
    # A fused gate and up whose halves meet inside a tile. Every Expert is used, so that no
    # rounding can tip a router's choice.
    model = tiny.granite(
        hidden_size=192, intermediate_size=320, num_local_experts=3, logits_scaling=1.0
    )
    tensors, rng = {}, np.random.default_rng(0)
    for name, values in model.tensors.items():
        for old, new in _LOADED_NAMES.items():
            name = name.replace(old, new)
        if values.ndim == 1 or "router" in name:
            tensors[name] = values
            continue
        size = values.shape[-1] ** -0.5 / RMS_OF_CODES[scheme[0]]
        codes, scales, values[:] = random_matrix(scheme, values.shape, [size / 2, size * 1.3], rng)
        if scheme[0] == "MXFP4":  # as compressed-tensors and GPT-OSS spell it
            packed = codes.reshape(*codes.shape[:-1], -1, 16) if "exp" in name else codes
            tensors |= {f"{name}_packed": packed, f"{name}_scale": scales.view(np.uint8)}
        elif "4" in scheme[0]:
            tensors |= {f"{name}_packed": codes, f"{name}_scale": scales}
        else:
            tensors |= {name: codes, f"{name}_scale_inv": scales}
    tiny.save(tiny.Model(model.config, tensors), folder)
    return model

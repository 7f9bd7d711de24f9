"""Random FP8, INT8 and MXFP4 matrices with their scales, by PyTorch's types and E2M1's values."""

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.support import tiny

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


def save_granite(scheme, folder):
    """Returns the same model in floats."""
    # A fused gate and up whose halves meet inside a tile. Every Expert is used, so that no
    # rounding can tip a router's choice.
    reference = tiny.granite(
        hidden_size=192, intermediate_size=160, num_local_experts=3, logits_scaling=1.0
    )
    tiny.save(reference, folder)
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
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return reference

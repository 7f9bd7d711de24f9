"""Random blocks of each GGUF format, and what they mean according to the `gguf` package."""

from dataclasses import dataclass

import gguf
import numpy as np


@dataclass(frozen=True)
class Format:
    name: str
    number: int
    block_weights: int
    block_bytes: int
    factors: tuple[int, ...]
    """The offsets of a block's float16 factors."""


def _known(name, *factors):
    number = gguf.GGMLQuantizationType[name]
    return Format(name, number, *gguf.GGML_QUANT_SIZES[number], factors)


_ALL = [
    *(_known(name) for name in ("F32", "F16", "BF16", "MXFP4")),
    _known("Q8_0", 0),
    _known("Q4_K", 0, 2),
    _known("Q6_K", 208),
]
FORMATS = {kind.name: kind for kind in _ALL}


def dequantize(kind, data):
    return gguf.quants.dequantize(data, gguf.GGMLQuantizationType(kind.number)).astype(np.float32)


def _put(blocks, offset, values):
    blocks[:, offset : offset + values.itemsize] = values.view(np.uint8).reshape(len(blocks), -1)


def with_scales(kind, codes, scales):
    """`codes`, which are any bytes, with each block's factors set to one of `scales`."""
    blocks = codes.reshape(-1, kind.block_bytes).copy()
    if kind.block_weights == 1:
        values = blocks[:, 0].view(np.int8) * scales.astype(np.float32) / 128
        blocks = gguf.quants.quantize(values, kind.number).view(np.uint8)
    elif kind.name == "MXFP4":
        blocks[:, 0] = np.log2(np.maximum(np.abs(scales), 2.0**-127)).round() + 127
    for index, offset in enumerate(kind.factors):
        _put(blocks, offset, np.roll(scales, index).astype(np.float16))
    return blocks.reshape(codes.shape)


def random_codes(kind, shape, rng):
    row_bytes = shape[-1] // kind.block_weights * kind.block_bytes
    return rng.integers(0, 256, (*shape[:-1], row_bytes), np.uint8)


def typical(kind, shape, rng):
    """A matrix that keeps its inputs' size, as a trained one roughly does."""
    codes = random_codes(kind, shape, rng)
    count = codes.size // kind.block_bytes
    scales = rng.uniform(0.5, 1.5, count) * rng.choice([-1, 1], count)
    size = np.sqrt(np.mean(dequantize(kind, with_scales(kind, codes, scales)) ** 2) * shape[-1])
    return with_scales(kind, codes, scales / size)

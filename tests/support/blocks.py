"""Random blocks of each GGUF format, and what they mean according to the `gguf` package."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import gguf
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class Format:
    name: str
    number: int
    block_weights: int
    block_bytes: int
    factors: tuple[int, ...] = ()
    """The offsets of a block's float16 factors."""


def _known(name: str, *factors: int) -> Format:
    number = gguf.GGMLQuantizationType[name]
    return Format(name, number, *gguf.GGML_QUANT_SIZES[number], factors)


_ALL = [
    *(_known(name) for name in ("F32", "F16", "BF16", "MXFP4", "NVFP4", "Q8_K", "IQ1_M")),
    *(_known(name, 0) for name in ("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS", "IQ1_S")),
    *(_known(name, 0) for name in ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")),
    *(_known(name, 0, 2) for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")),
    _known("Q2_K", 80, 82),
    _known("Q3_K", 108),
    _known("Q6_K", 208),
    Format("Q2_0", 42, 64, 18, (0,)),
]
FORMATS = {kind.name: kind for kind in sorted(_ALL, key=lambda kind: kind.name)}


def dequantize(kind: Format, data: Array) -> Array:
    """The package has no dequantizer for Q2_0 or Q8_K, so those follow their definitions."""
    blocks = data.reshape(-1, kind.block_bytes)
    if kind.name == "Q2_0":
        codes = blocks[:, 2:, None] >> np.array([0, 2, 4, 6], np.uint8) & 3
        values = blocks[:, :2].view(np.float16) * (codes.reshape(-1, 64).astype(np.float32) - 1)
    elif kind.name == "Q8_K":
        values = blocks[:, :4].view(np.float32) * blocks[:, 4:260].view(np.int8)
    else:
        values = gguf.quants.dequantize(data, gguf.GGMLQuantizationType(kind.number))
    if kind.name == "NVFP4":  # the package reads a scale that is NaN as zero, and drops a sign
        values.reshape(-1, 64)[(blocks[:, :4] >= 0x7F).any(-1)] = np.nan
    return np.asarray(values, np.float32).reshape(*data.shape[:-1], -1)


def _put(blocks: Array, offset: int, values: Array) -> None:
    blocks[:, offset : offset + values.itemsize] = values.view(np.uint8).reshape(len(blocks), -1)


def with_scales(kind: Format, codes: Array, scales: Array) -> Array:
    """`codes`, which are any bytes, with each block's factors set to one of `scales`."""
    blocks = codes.reshape(-1, kind.block_bytes).copy()
    if kind.block_weights == 1:
        values = blocks[:, 0].view(np.int8) * scales.astype(np.float32) / 128
        blocks = gguf.quants.quantize(values, gguf.GGMLQuantizationType(kind.number)).view(np.uint8)
    elif kind.name == "MXFP4":
        blocks[:, 0] = np.log2(np.maximum(np.abs(scales), 2.0**-127)).round() + 127
    elif kind.name == "NVFP4":
        sizes = np.minimum(np.abs(scales[:, None]) * [1, 0.6, 1.5, 0.8], 448)
        blocks[:, :4] = sizes.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    elif kind.name == "Q8_K":
        _put(blocks, 0, scales.astype(np.float32))
    elif kind.name == "IQ1_M":
        nibbles = scales.astype(np.float16).view(np.uint16)[:, None] >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    for index, offset in enumerate(kind.factors):
        _put(blocks, offset, np.roll(scales, index).astype(np.float16))
    return blocks.reshape(codes.shape)


def random_codes(kind: Format, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    row_bytes = shape[-1] // kind.block_weights * kind.block_bytes
    return rng.integers(0, 256, (*shape[:-1], row_bytes), np.uint8)


def typical(kind: Format, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """A matrix that keeps its inputs' size, as a trained one roughly does."""
    codes = random_codes(kind, shape, rng)
    count = codes.size // kind.block_bytes
    scales = rng.uniform(0.5, 1.5, count) * rng.choice([-1, 1], count)
    size = np.sqrt(np.mean(dequantize(kind, with_scales(kind, codes, scales)) ** 2) * shape[-1])
    return with_scales(kind, codes, scales / size)


def add_tensor(writer: gguf.GGUFWriter, name: str, kind: Format, data: Array) -> None:
    """`data` is bytes, with one row of the tensor in its last dimension."""
    shape = (*data.shape[:-1], data.shape[-1] // kind.block_bytes * kind.block_weights)
    number: Any = kind.number  # the package's enum lacks Q2_0
    writer.add_tensor(name, data.view(np.int8), raw_shape=shape, raw_dtype=number)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

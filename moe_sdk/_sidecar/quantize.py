"""Rounds float weights to blocks of 32, in the layouts that GGUF gives Q8_0 and MXFP4."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

_BLOCK = 32
_FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
# The boundaries between those values are multiples of 1/4, so a table can do the rounding.
_FP4_CODES = np.searchsorted(
    (_FP4_VALUES[1:] + _FP4_VALUES[:-1]) / 2, np.arange(33) / 4, side="right"
).astype(np.uint8)


def _widen(stored: bytes, source_format: str) -> Floats:
    if source_format == "BF16":
        return (np.frombuffer(stored, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(stored, "<f2" if source_format == "F16" else "<f4").astype(np.float32)


def _q8_0(blocks: Floats, largest: Floats) -> Bytes:
    with np.errstate(over="ignore"):
        scales = (largest / 127).astype("<f2")
    if not np.isfinite(scales).all():
        raise OverflowError
    # Against the scale as it is stored, which for small weights can be far from the exact one.
    codes = np.rint(blocks / np.where(scales > 0, scales, np.inf).astype(np.float32))
    return np.hstack([scales.view(np.uint8), codes.clip(-127, 127).astype(np.int8).view(np.uint8)])


def _mxfp4(blocks: Floats, largest: Floats) -> Bytes:
    # The specification's exponent clips a block's largest weights above 6. The next one does not
    # but is coarser, so each block takes whichever gives the smaller error.
    exponents = np.maximum(np.frexp(largest)[1] - 3, -126)
    sizes = np.abs(blocks) * np.ldexp(np.float32(1), -exponents)
    fine, coarse = (_FP4_CODES[(sizes * quarters).astype(np.uint8)] for quarters in (4, 2))
    fine_error, coarse_error = sizes - _FP4_VALUES[fine], sizes - 2 * _FP4_VALUES[coarse]
    use_coarse = np.square(coarse_error).sum(1, keepdims=True) < np.square(fine_error).sum(
        1, keepdims=True
    )
    codes = np.where(use_coarse, coarse, fine) | (blocks < 0).view(np.uint8) << 3
    stored_exponents = (exponents + use_coarse + 127).astype(np.uint8)
    return np.hstack([stored_exponents, codes[:, :16] | codes[:, 16:] << 4])


def quantize(stored: bytes, source_format: str, target_format: str) -> bytes:
    """Raises OverflowError for a weight that is not finite, or too large for the format."""
    blocks = _widen(stored, source_format).reshape(-1, _BLOCK)
    largest = np.abs(blocks).max(1, keepdims=True)
    if not np.isfinite(largest).all():
        raise OverflowError
    return (_q8_0 if target_format == "Q8_0" else _mxfp4)(blocks, largest).tobytes()

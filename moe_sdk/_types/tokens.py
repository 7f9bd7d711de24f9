"""Compares runs of token ids."""

import numpy as np

from moe_sdk._base.validate import TokenArray


def common_prefix_length(first: TokenArray, second: TokenArray) -> int:
    length = min(len(first), len(second))
    if not length:
        return 0
    differs = np.frombuffer(first, np.int32, length) != np.frombuffer(second, np.int32, length)
    at = int(differs.argmax())
    return at if differs[at] else length

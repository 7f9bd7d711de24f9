"""Parses the JSON of a file, once it is known to be neither too large nor too deep to."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from moe_sdk._base import limits
from moe_sdk._base.errors import ModelFileError

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_AS_ARRAYS = bytes.maketrans(b"{}", b"[]")
_MARKS_AT_A_TIME = 1 << 16


def check_structure(path: Path, content: bytes, values: limits.Limit) -> None:
    """By the brackets and commas outside strings, so nothing is built. `content` is UTF-8."""
    if b"\\" in content:
        content = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = np.frombuffer(content.translate(_AS_ARRAYS, _NOT_STRUCTURE), np.uint8)
    in_string, depth, count = False, 0, 0
    for start in range(0, len(structure), _MARKS_AT_A_TIME):
        marks = structure[start : start + _MARKS_AT_A_TIME]
        quoted = np.logical_xor.accumulate(marks == ord('"')) ^ in_string
        opens, closes, commas = ((marks == mark) & ~quoted for mark in b"[],")
        depths = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32)
        limits.JSON_NESTING.check(path, depth + int(depths.max()))
        count += int(np.count_nonzero(opens | commas))
        values.check(path, count)
        in_string, depth = bool(quoted[-1]), depth + int(depths[-1])


def _parse(content: bytes) -> Any:
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError:
        if b"NaN" not in content and b"Infinity" not in content:
            raise
    value = json.loads(content.decode())  # Python writes those two, which are not JSON
    json.dumps(value, ensure_ascii=False).encode()  # which refuses lone surrogates, as orjson does
    return value


def parse_object(path: Path, content: bytes, values: limits.Limit) -> dict[str, Any]:
    check_structure(path, content, values)
    try:
        value = _parse(content)
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"{path}: is truncated or is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelFileError(f"{path}: must hold a JSON object")
    return value

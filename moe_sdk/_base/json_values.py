"""JSON as users give it and as models write it."""

import json
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import orjson

Json: TypeAlias = dict[str, Any]

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_STRING_OR_WORD = re.compile(r"""(["'])((?:(?!\1)[^\\]|\\.)*+)(\1?)|True|False|None""", re.DOTALL)
_IN_STRING = re.compile(r'\\x([0-9a-fA-F]{2})|\\U([0-9a-fA-F]{8})|\\.|"', re.DOTALL)


def to_json(value: object) -> str:
    """Writes a space after each comma and colon, as in the text that models were trained on."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def copied_json(name: str, value: object) -> Json:
    """A copy of an object, which later changes by the caller cannot reach."""
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict, not {type(value).__name__}")
    try:
        copy: Json = orjson.loads(orjson.dumps(dict(value)))
    except orjson.JSONEncodeError as error:
        raise TypeError(f"{name} must hold only JSON values: {error}") from None
    return copy


def from_json(text: str) -> Any:
    """Accepts raw newlines within strings, which models write. Raises only ValueError."""
    try:
        value = json.loads(text, strict=False)
        to_json(value).encode()  # refuses NaN, infinities and lone surrogates
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    return value


def _json_escape(hit: re.Match[str]) -> str:
    if code := hit[1] or hit[2]:
        return json.dumps(chr(min(int(code, 16), 0x110000)))[1:-1]
    return {"\\'": "'", '"': '\\"'}.get(hit[0], hit[0])


def _respelled(hit: re.Match[str]) -> str:
    if hit[1] is None:
        return _PYTHON_WORDS[hit[0]]
    return '"' + _IN_STRING.sub(_json_escape, hit[2]) + '"' * len(hit[3])


def from_json_or_python(text: str) -> Any:
    """Also takes Python's strings and words, which templates print and models therefore write."""
    try:
        return from_json(text)
    except ValueError:
        return from_json(_STRING_OR_WORD.sub(_respelled, text))


def object_from_json(text: str) -> Json | None:
    try:
        value = from_json(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def whole(value: Any) -> Any:
    """JSON does not tell 32.0 from 32, and some programs write every number in the first way."""
    return int(value) if isinstance(value, float) and value.is_integer() else value

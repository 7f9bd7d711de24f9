"""JSON as users give it and as models write it."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

import orjson

Json: TypeAlias = dict[str, Any]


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


def object_from_json(text: str) -> Json | None:
    try:
        value = from_json(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None

"""Reads a request's JSON, and names the parameter in each complaint.

Plain Python on purpose: in a thread it keeps offering the GIL, which a native validator would
hold for the whole of a large body.
"""

import json
import math
from collections.abc import Collection, Iterator
from typing import Any, TypeVar, cast

from moe_sdk.integrations.server._errors import ApiError, invalid, unsupported
from moe_sdk.integrations.server._generation import Json

T = TypeVar("T")

# The parser has no hook for arrays, and millions of them would hold the GIL for a second.
_MOST_BRACKETS = 200_000

_KINDS: dict[type, str] = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    float: "a number",
    list: "an array",
    dict: "an object",
}


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return value


def parse(body: bytes) -> "Fields":
    if body.count(b"[") > _MOST_BRACKETS:
        raise ApiError(413, f"the body has more than {_MOST_BRACKETS} '['", "request_too_large")
    try:
        # The hooks are where the parser lets other threads run.
        value = json.loads(
            body.decode("utf-8-sig"),
            object_hook=lambda value: value,
            parse_int=lambda text: int(text),
            parse_float=_finite,
            parse_constant=_finite,
        )
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}", "invalid_json") from None
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object", "invalid_json")
    return Fields(value)


class Fields:
    """One JSON object. Null is the same as absent, and `finish` refuses what nobody read."""

    def __init__(self, values: object, path: str = "") -> None:
        if not isinstance(values, dict):
            raise invalid(path, "must be an object", "invalid_type")
        self.values: Json = values
        self._prefix = f"{path}." if path else ""
        self._read: set[str] = set()

    def param(self, name: str) -> str:
        return self._prefix + name

    def raw(self, name: str) -> Any:
        self._read.add(name)
        return self.values.get(name)

    def get(self, name: str, kind: type[T]) -> T | None:
        value = self.raw(name)
        if value is None or type(value) is kind or (kind is float and type(value) is int):
            return cast("T | None", value)
        raise invalid(self.param(name), f"must be {_KINDS[kind]}", "invalid_type")

    def missing(self, name: str) -> ApiError:
        return invalid(self.param(name), "is required", "missing_required_parameter")

    def need(self, name: str, kind: type[T]) -> T:
        if (value := self.get(name, kind)) is None:
            raise self.missing(name)
        return value

    def integer(self, name: str, least: int, most: int = 2**31 - 1) -> int | None:
        value = self.get(name, int)
        if value is not None and not least <= value <= most:
            raise invalid(self.param(name), f"must be from {least} to {most}")
        return value

    def number(self, name: str, least: float, most: float) -> float | None:
        value = self.get(name, float)
        if value is not None and not least <= value <= most:
            raise invalid(self.param(name), f"must be from {least:g} to {most:g}")
        return value

    def choice(self, name: str, options: Collection[str], *, required: bool = False) -> str | None:
        value = self.need(name, str) if required else self.get(name, str)
        if value is not None and value not in options:
            problem = f"is {value[:80]!r}, and this server supports {', '.join(options)}"
            raise invalid(self.param(name), problem, "unsupported_value")
        return value

    def child(self, name: str, *, required: bool = False) -> "Fields":
        values = self.need(name, dict) if required else self.get(name, dict)
        return Fields(values or {}, self.param(name))

    def children(self, name: str) -> Iterator["Fields"]:
        for index, values in enumerate(self.get(name, list) or ()):
            yield Fields(values, f"{self.param(name)}[{index}]")

    def text(self, name: str, part_types: Collection[str]) -> str | None:
        """Content, which is a string or an array of parts."""
        if isinstance(value := self.raw(name), str | None):
            return value
        texts = []
        for part in self.children(name):
            kind = part.choice("type", part_types, required=True)
            texts.append(part.need("refusal" if kind == "refusal" else "text", str))
        return "".join(texts)

    def allow(self, *names: str) -> None:
        """For hints that a server is free not to follow."""
        self._read.update(names)

    def refuse(self, name: str, reason: str) -> None:
        if self.raw(name) not in (None, False, []):
            raise unsupported(self.param(name), reason)

    def finish(self) -> None:
        for name, value in self.values.items():
            if value is not None and name not in self._read:
                raise unsupported(self.param(name[:80]), "this server has no such parameter")

"""Reads a request's JSON, and the parameters that the APIs have in common.

Each error names its parameter. This is plain Python on purpose: in a thread it keeps yielding the
GIL, where pydantic would hold it, and stall every stream, until a large body is validated.
"""

import itertools
import json
import math
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar, cast, get_args

from moe_sdk import Sampling
from moe_sdk._text.messages import Effort
from moe_sdk.integrations._completion import Json
from moe_sdk.integrations.server._protocol import ApiError, invalid, unsupported

T = TypeVar("T")

EFFORTS = get_args(Effort)
MOST_TOP_LOGPROBS = 20
MOST_CHOICES = 16

# These are bounded because a session copies them on the event loop.
_MOST_MESSAGES = 8192
_MOST_STOPS = 64
_MOST_BIASES = 4096
_MOST_BIAS = 100
# The parser has no hook for arrays, and millions of them would hold the GIL for a second.
_MOST_BRACKETS = 200_000

# Other servers' constraints, without which a reply would not be what its client expects.
_CONSTRAINTS: tuple[str, ...] = ("grammar", "json_schema", "structured_outputs")
_CONSTRAINTS += tuple(f"guided_{kind}" for kind in ("json", "regex", "choice", "grammar"))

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
    """One JSON object. Null is the same as absent, and `finish` notes what nobody read."""

    def __init__(self, values: object, path: str = "", ignored: set[str] | None = None) -> None:
        if not isinstance(values, dict):
            raise invalid(path, "must be an object", "invalid_type")
        self.values: Json = values
        self._prefix = f"{path}." if path else ""
        self._read: set[str] = set()
        self.ignored = set() if ignored is None else ignored
        """The names of what was passed over, in the whole body."""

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

    def limit(self, name: str, least: int, most: int = 2**31 - 1) -> int | None:
        """An integer for which other servers take -1 to mean none."""
        return None if self.get(name, int) == -1 else self.integer(name, least, most)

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
        return Fields(values or {}, self.param(name), self.ignored)

    def children(self, name: str) -> Iterator["Fields"]:
        for index, values in enumerate(self.get(name, list) or ()):
            yield Fields(values, f"{self.param(name)}[{index}]", self.ignored)

    def text(self, name: str, part_types: Collection[str], between: str = "\n") -> str | None:
        """Reads content, which is a string or an array of parts."""
        if isinstance(value := self.raw(name), str | None):
            return value
        texts = []
        for part in self.children(name):
            kind = part.choice("type", part_types, required=True)
            texts.append(part.need("refusal" if kind == "refusal" else "text", str))
        return between.join(texts)

    def allow(self, *names: str) -> None:
        """Accepts and ignores hints that a server is free not to follow."""
        self._read.update(names)

    def refuse(self, name: str, reason: str) -> None:
        if self.raw(name) not in (None, False, [], ""):
            raise unsupported(self.param(name), reason)

    def ignore(self, name: str) -> None:
        self.ignored.add(re.sub(r"\[\d+\]", "", name[:80]))

    def finish(self) -> None:
        unread = (key for key, value in self.values.items() if value is not None)
        for name in itertools.islice(itertools.filterfalse(self._read.__contains__, unread), 64):
            self.ignore(self.param(name))


Unwrap = Callable[[Fields, str], Fields]
"""Chat Completions nests a value under the name of its type, where Responses keeps it flat."""


def check_length(param: str, length: int, most: int) -> None:
    if length > most:
        problem = f"has {length} items, and may have {most}"
        raise invalid(param, problem, "array_above_max_length")


def checked_messages(param: str, messages: list[Json]) -> list[Json]:
    if not messages:
        raise invalid(param, "must have at least one message", "missing_required_parameter")
    check_length(param, len(messages), _MOST_MESSAGES)
    return messages


def can_continue(messages: list[Json]) -> bool:
    last = messages[-1]
    return len(messages) > 1 and last["role"] == "assistant" and "tool_calls" not in last


def template_variables(body: Fields) -> Json:
    switch = body.get("enable_thinking", bool)
    given = body.get("chat_template_kwargs", dict) or {}
    return given if switch is None else {"enable_thinking": switch} | given


def _logit_bias(body: Fields) -> dict[int, float] | None:
    given = body.child("logit_bias")
    check_length("logit_bias", len(given.values), _MOST_BIASES)
    biases = {}
    for token in given.values:
        if not (token.isdecimal() and len(token) < 10):
            raise invalid("logit_bias", f"must have token ids as keys, not {token[:80]!r}")
        bias = given.number(token, -_MOST_BIAS, _MOST_BIAS) or 0
        biases[int(token)] = -math.inf if bias == -_MOST_BIAS else bias
    return biases or None


def sampling(body: Fields) -> Sampling:
    top_p = body.number("top_p", 0, 1)
    return Sampling(
        temperature=body.number("temperature", 0, 2),
        top_p=None if top_p is None else max(top_p, 1e-9),  # 0 keeps the best token
        top_k=0 if body.get("top_k", int) == -1 else body.integer("top_k", 0),
        min_p=body.number("min_p", 0, 1),
        seed=body.limit("seed", -(2**63), 2**64 - 1),
        repetition_penalty=body.number("repetition_penalty", 0.01, 100)
        or body.number("repeat_penalty", 0.01, 100),
        presence_penalty=body.number("presence_penalty", -2, 2),
        frequency_penalty=body.number("frequency_penalty", -2, 2),
        logit_bias=_logit_bias(body),
    )


def stops(body: Fields, name: str) -> list[str]:
    given = body.raw(name)
    listed = [] if given is None else given if isinstance(given, list) else [given]
    check_length(name, len(listed), _MOST_STOPS)
    if not all(isinstance(stop, str) and stop for stop in listed):
        raise invalid(name, "must be a string or an array of strings, none of them empty")
    return listed


def response_format(given: Fields, unwrap: Unwrap) -> Json | None:
    kinds = ["text", "json_object", "json_schema"]
    kind = given.choice("type", kinds, required=bool(given.values))
    if kind == "json_schema":
        return {"type": kind, kind: {"schema": unwrap(given, kind).need("schema", dict)}}
    # llama.cpp's clients give a schema in this place.
    return {"type": kind, "schema": given.get("schema", dict)} if kind == "json_object" else None


def shared(body: Fields) -> dict[str, Any]:
    """The fields of ApiRequest that OpenAI's APIs spell alike."""
    for name in _CONSTRAINTS:
        body.refuse(name, "use response_format")
    body.get("model", str)  # there is one model, whatever a client calls it
    body.get("metadata", dict)
    body.allow("service_tier", "safety_identifier")
    body.allow("prompt_cache_retention", "prompt_cache_options")
    return {
        "template_variables": template_variables(body),
        "max_reasoning_tokens": body.integer("max_reasoning_tokens", 0),
        "sampling": sampling(body),
        "stop": stops(body, "stop"),
        "cache_key": body.get("prompt_cache_key", str),
        "user": body.get("user", str),
    }

"""Reads and rewrites the JSON schemas of tools' parameters."""

from collections.abc import Callable, Iterator
from typing import Any

from moe_sdk._base.json_values import Json, from_json

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# Templates print these as Python does, so models write them too.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_UNIONS = ("anyOf", "oneOf", "allOf")  # the last, as a wrapper of one reference
_MOST_DEPTH = 4


def _target(root: Json, reference: str) -> object:
    found: object = root
    for key in reference.split("/")[1:]:
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _without(schema: Json, key: str) -> Json:
    return {name: value for name, value in schema.items() if name != key}


def mapped(value: Any, change: Callable[[Json], Json]) -> Any:
    """A copy with each of its objects changed."""
    if isinstance(value, list):
        return [mapped(item, change) for item in value]
    if isinstance(value, dict):
        return change({key: mapped(item, change) for key, item in value.items()})
    return value


def resolved(root: Json) -> Json:
    """That of a recursive model is only a reference."""
    reference = root.get("$ref")
    target = _target(root, reference) if isinstance(reference, str) else None
    is_sound = isinstance(target, dict) and isinstance(target.get("properties", {}), dict)
    return target | _without(root, "$ref") if isinstance(target, dict) and is_sound else root


def standalone(part: Json, root: Json) -> Json:
    """A part of `root` as a schema of its own, in which its references still hold."""

    def moved(schema: Json) -> Json:
        if not isinstance(reference := schema.get("$ref"), str):
            return schema
        return schema | {"$ref": reference.replace("#", "#/$defs/root", 1)}

    whole: Json = mapped(part | {"$defs": {"root": root}}, moved)
    return whole


def alternatives(schema: object, root: Json, depth: int = 0) -> Iterator[Json]:
    """The schemas of which a value matches one, with references followed."""
    if not isinstance(schema, dict) or depth > _MOST_DEPTH:
        yield {}
    elif isinstance(reference := schema.get("$ref"), str):
        yield from alternatives(_target(root, reference), root, depth + 1)
    elif key := next((key for key in _UNIONS if isinstance(schema.get(key), list)), None):
        for inner in schema[key]:
            for each in alternatives(inner, root, depth + 1):
                yield from alternatives(_without(schema, key) | each, root, depth + 1)
    elif isinstance(kinds := schema.get("type"), list):
        for each in (schema | {"type": kind} for kind in kinds):
            listed = choices(each)
            fitting = [value for value in listed or () if _TYPES[type(value)] in types_of(each)]
            if listed is None or fitting:
                yield each if listed is None else each | {"enum": fitting}
    else:
        yield schema


def choices(schema: Json) -> list[object] | None:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else None


def types_of(schema: Json) -> set[str]:
    """Of one alternative; empty if it does not say."""
    if isinstance(kind := schema.get("type"), str):
        return {kind, "integer"} if kind == "number" else {kind}
    return {_TYPES[type(value)] for value in choices(schema) or ()}


def typed_value(text: str, name: str, parameters: Json) -> object:
    schema = parameters.get("properties", {}).get(name)
    types = {kind for each in alternatives(schema, parameters) for kind in types_of(each)}
    try:
        value = from_json(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    stays_text = isinstance(value, str) or ("string" in types and _TYPES[type(value)] not in types)
    return text if stays_text else value

"""What a tool's schema says about one parameter, for markups that write strings bare."""

from collections.abc import Iterator

from moe_sdk._text.json_values import Json, from_json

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
_MOST_DEPTH = 8


def _target(root: Json, reference: str) -> object:
    found: object = root
    for key in reference.split("/")[1:]:
        found = found.get(key) if isinstance(found, dict) else None
    return found


def alternatives(schema: object, root: Json, depth: int = 0) -> Iterator[Json]:
    """The schemas of which a value matches one, with references followed."""
    if not isinstance(schema, dict) or depth > _MOST_DEPTH:
        yield {}
    elif isinstance(reference := schema.get("$ref"), str):
        yield from alternatives(_target(root, reference), root, depth + 1)
    elif isinstance(kinds := schema.get("type"), list):
        yield from (schema | {"type": kind} for kind in kinds)
    elif isinstance(
        inner := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"), list
    ):
        for each in inner:
            yield from alternatives(each, root, depth + 1)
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

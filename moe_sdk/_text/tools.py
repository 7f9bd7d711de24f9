"""Tools, from JSON schemas or typed functions, in the one shape that templates take.

The schemas of their parameters are also read here, for parsing calls and for grammars.
"""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import orjson

from moe_sdk._base.json_values import Json, copied_json, from_json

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
_UNIONS = ("anyOf", "oneOf", "allOf")  # allOf, since it often wraps a single reference
_MOST_DEPTH = 4


def _target(root: Json, reference: str) -> object:
    found: object = root
    for key in reference.split("/")[1:]:
        found = found.get(key) if isinstance(found, dict) else None
    return found


def without(schema: Mapping[str, Any], key: str) -> Json:
    return {name: value for name, value in schema.items() if name != key}


def mapped(value: Any, change: Callable[[Json], Json]) -> Any:
    """A copy of a JSON value, with `change` applied to each object in it."""
    if isinstance(value, list):
        return [mapped(item, change) for item in value]
    if isinstance(value, dict):
        return change({key: mapped(item, change) for key, item in value.items()})
    return value


def resolved(root: Json) -> Json:
    """Follows a reference at the root, which is all that a recursive model's schema has there."""
    reference = root.get("$ref")
    target = _target(root, reference) if isinstance(reference, str) else None
    is_sound = isinstance(target, dict) and isinstance(target.get("properties", {}), dict)
    return target | without(root, "$ref") if isinstance(target, dict) and is_sound else root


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
                yield from alternatives(without(schema, key) | each, root, depth + 1)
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
    """The JSON types that one alternative allows; empty if it names none."""
    if isinstance(kind := schema.get("type"), str):
        return {kind, "integer"} if kind == "number" else {kind}
    return {_TYPES[type(value)] for value in choices(schema) or ()}


def typed_value(text: str, name: str, parameters: Json) -> object:
    """Reads a parameter's bare text as JSON, unless its schema wants a string instead."""
    schema = parameters.get("properties", {}).get(name)
    types = {kind for each in alternatives(schema, parameters) for kind in types_of(each)}
    try:
        value = from_json(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    stays_text = isinstance(value, str) or ("string" in types and _TYPES[type(value)] not in types)
    return text if stays_text else value


ToolLike: TypeAlias = Mapping[str, Any] | Callable[..., object]

# Each family's markup can spell these without escapes.
_NAME = re.compile(r"[\w.:/-]{1,128}")
_NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    function: Json = field(compare=False)
    """The tool's name, description and parameters, as they were given. It never changes."""
    spelling: bytes
    """`function` as JSON. Tools are compared by this, since the order of keys shows in a prompt."""

    @property
    def parameters(self) -> Json:
        return resolved(self.function.get("parameters") or _NO_PARAMETERS)

    def schema(self) -> Json:
        return {"type": "function", "function": self.function}


def function_name(function: Callable[..., object]) -> str:
    inner = function.func if isinstance(function, functools.partial) else function
    return str(getattr(inner, "__name__", type(inner).__name__))


def _described(function: Any) -> Json:
    # Imported here, since they are slow to import and most programs never need them.
    import docstring_parser
    import pydantic
    from pydantic.json_schema import GenerateJsonSchema

    class Untitled(GenerateJsonSchema):
        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    name = function_name(function)
    remedy = "annotate its parameters with types that JSON has, or give its schema as a dict"
    try:
        schema = pydantic.TypeAdapter(function).json_schema(schema_generator=Untitled)
    except (pydantic.PydanticUserError, NameError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise TypeError(f"{name} cannot be a tool ({cause}); {remedy}") from error
    if schema.get("type") != "object" and "$ref" not in schema:
        raise TypeError(f"{name} cannot be a tool: it must take its arguments by name")
    schema.pop("title", None)
    schema.pop("description", None)

    inner = function.func if isinstance(function, functools.partial) else function
    text = docstring_parser.parse(inspect.cleandoc(inner.__doc__ or ""))
    properties = schema.get("properties", {})
    for parameter in text.params:
        if parameter.description and parameter.arg_name in properties:
            properties[parameter.arg_name].setdefault("description", parameter.description)
    return {"name": name, "description": (text.description or "").strip(), "parameters": schema}


def _tool(given: object) -> Tool:
    if isinstance(given, Mapping):
        if given.get("type", "function") != "function":
            raise ValueError(f"only tools of type 'function' are supported, not {given['type']!r}")
        function = copied_json("a tool", given.get("function", without(given, "type")))
    elif callable(given):
        function = copied_json("a tool", _described(given))
    else:
        raise TypeError(f"a tool must be a dict or a function, not {type(given).__name__}")
    name = function.get("name")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            f"a tool needs a name of up to 128 letters, digits and _.:/-, not {name!r:.140}"
        )
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, dict) or not isinstance(parameters.get("properties", {}), dict):
        raise TypeError(f"the parameters of the tool {name} must be the JSON schema of an object")
    if not isinstance(function.get("description"), str | None):
        raise TypeError(f"the description of the tool {name} must be a string")
    return Tool(name, function, orjson.dumps(function))


def checked_tools(tools: object) -> tuple[Tool, ...]:
    if tools is None:
        return ()
    if isinstance(tools, str | bytes | Mapping) or not isinstance(tools, Iterable):
        raise TypeError(f"tools must be a list of dicts or functions, not {type(tools).__name__}")
    by_name: dict[str, Tool] = {}
    for tool in map(_tool, tools):
        if by_name.setdefault(tool.name, tool) is not tool:
            raise ValueError(f"two tools are named {tool.name}")
    return tuple(by_name.values())

"""Reads JSON schemas: follows references, opens unions, and fits values to their types.

Schemas come from other people's programs, so a keyword of the wrong type is passed over here.
Compiling a grammar is what refuses it.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

import orjson

from moe_sdk._base.json_values import Json, from_json_or_python

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_DATA = ("const", "enum", "default", "examples", "discriminator")
_ANNOTATIONS = ("title", "description", "default", "examples", "$defs", "definitions", "$schema")
_UNIONS = ("anyOf", "oneOf")
_MOST_ALTERNATIVES = 4096


def without(schema: Mapping[str, Any], *keys: str) -> Json:
    return {name: value for name, value in schema.items() if name not in keys}


def mapped(schema: Any, change: Callable[[Json], Json]) -> Any:
    """A copy of a schema, with `change` applied to it and to each schema within it."""
    if isinstance(schema, list):
        return [mapped(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {}
    for key, value in schema.items():
        if key in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            copy[key] = {name: mapped(inner, change) for name, inner in value.items()}
        else:
            copy[key] = value if key in _DATA else mapped(value, change)
    return change(copy)


def properties_of(schema: Json) -> Json:
    return listed if isinstance(listed := schema.get("properties"), dict) else {}


def required_of(schema: Json) -> list[str]:
    listed = schema.get("required")
    return [name for name in listed if isinstance(name, str)] if isinstance(listed, list) else []


def items_of(schema: Json) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and that of the others, in either draft's spelling."""
    if isinstance(first := schema.get("items", True), list):
        return first, schema.get("additionalItems", True)
    return listed if isinstance(listed := schema.get("prefixItems"), list) else [], first


def _by_type(schema: Json) -> list[Json]:
    named = schema.get("type", _ALL_TYPES)
    named = named if isinstance(named, list | tuple) else [named]
    kinds = [kind for kind in named if kind in (*_ALL_TYPES, "integer")] or _ALL_TYPES
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(listed, list):
        return [schema | {"type": kind} for kind in kinds]
    values: dict[str, list[object]] = {}
    for value in listed:
        is_whole = isinstance(value, float) and value.is_integer()
        kind = "integer" if is_whole and "number" not in kinds else _TYPES[type(value)]
        if kind in kinds or (kind == "integer" and "number" in kinds):
            values.setdefault(kind, []).append(value)
    return [without(schema, "const") | {"type": kind, "enum": values[kind]} for kind in values]


def _both(first: Json, second: Json) -> Json | None:
    """The alternative that a value of both matches. What cannot be merged stays under "allOf"."""
    kinds = {first["type"], second["type"]}
    if len(kinds) > 1 and kinds != {"integer", "number"}:
        return None
    merged = first | second | {"type": min(kinds)}
    shared = {key for key in first.keys() & second.keys() if first[key] != second[key]}
    if "enum" in shared:
        merged["enum"] = [value for value in first["enum"] if value in second["enum"]]
    if "required" in shared:
        merged["required"] = list(dict.fromkeys(required_of(first) + required_of(second)))
    if "properties" in shared:
        ours, theirs = properties_of(first), properties_of(second)
        twice = {name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs}
        merged["properties"] = ours | theirs | twice
    # What counts as additional depends on the keywords that stand beside it.
    is_widened = any(
        (
            "additionalProperties" in each
            and properties_of(each).keys() != properties_of(merged).keys()
        )
        or ("items" in each and each.get("prefixItems") != merged.get("prefixItems"))
        for each in (first, second)
    )
    if is_widened or shared - {"type", "enum", "required", "properties"}:
        merged["allOf"] = [first, second]
    return None if merged.get("enum") == [] else merged


class Schemas:
    """One schema, and all that its references lead to."""

    def __init__(self, root: Json) -> None:
        self.root = root
        self._alternatives: dict[bytes, list[Json]] = {}

    def target(self, reference: str) -> object:
        """What a JSON pointer or an anchor in this schema names, or else None."""
        address, _, fragment = reference.partition("#")
        found: Any = self.root
        if address or fragment[:1] not in ("", "/"):
            named: list[Json] = []
            key, name = ("$id", address) if address else ("$anchor", fragment)

            def note(schema: Json) -> Json:
                if schema.get(key) == name or schema.get("$id") == reference:
                    named.append(schema)
                return schema

            mapped(self.root, note)
            found = next(iter(named), None)
        for step in unquote(fragment).split("/")[1:]:
            if isinstance(found, list):
                found = {str(index): item for index, item in enumerate(found)}
            step = step.replace("~1", "/").replace("~0", "~")
            found = found.get(step) if isinstance(found, dict) else None
        return found

    def standalone(self, part: Json) -> Json:
        """A part as a schema of its own, in which its references still hold."""

        def moved(schema: Json) -> Json:
            reference = schema.get("$ref")
            if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
                return schema
            return schema | {"$ref": "#/$defs/root" + reference[1:]}

        if b'"$ref"' not in orjson.dumps(part):
            return part
        whole: Json = mapped(part | {"$defs": {"root": without(self.root, "$id")}}, moved)
        return whole

    def alternatives(self, schema: object) -> list[Json]:
        """The schemas of which a value matches one. Each has one type, and no union or reference.

        Raises ValueError if there are too many.
        """
        key = orjson.dumps(schema)
        if key not in self._alternatives:
            self._alternatives[key] = []  # so a reference back to here adds nothing
            try:
                self._alternatives[key] = [] if schema is False else self._opened(schema)
            except BaseException:
                del self._alternatives[key]
                raise
        return self._alternatives[key]

    def _opened(self, given: object) -> list[Json]:
        schema = given if isinstance(given, dict) else {}
        factors = []
        if isinstance(reference := schema.get("$ref"), str):
            factors.append(self.alternatives(self.target(reference)))
        if isinstance(parts := schema.get("allOf"), list):
            factors += map(self.alternatives, parts)
        for parts in (schema[key] for key in _UNIONS if isinstance(schema.get(key), list)):
            factors.append([each for part in parts for each in self.alternatives(part)])
        found = _by_type(without(schema, "$ref", "allOf", *_UNIONS, *_ANNOTATIONS))
        for factor in factors:
            pairs = filter(None, itertools.starmap(_both, itertools.product(found, factor)))
            found = list(itertools.islice(pairs, _MOST_ALTERNATIVES + 1))
            if len(found) > _MOST_ALTERNATIVES:
                raise ValueError(f"its unions have more than {_MOST_ALTERNATIVES} alternatives")
        return found

    def types(self, schema: object) -> set[str]:
        return {each["type"] for each in self.alternatives(schema)}

    def member(self, option: Json, name: str) -> object:
        """The schema of an object's member. A name that is not expected may have any value."""
        others = option.get("additionalProperties") if "patternProperties" not in option else None
        return properties_of(option).get(name, others or True)


class Fitter:
    """Gives a call's arguments the types that its tool's schema names, or raises ValueError.

    A value is converted only where nothing is lost: "7" and 7.0 to 7, or 7 to "7".
    """

    def __init__(self, schemas: Schemas) -> None:
        self._schemas = schemas
        # Without this, nested unions would take exponential time. The values keep their ids alive.
        self._tried: dict[tuple[int, int], tuple[object, list[object]]] = {}

    def arguments(self, given: Json) -> Json:
        root = self._schemas.root
        fitted: Json = self.fitted(given, root) if "object" in self._schemas.types(root) else given
        return fitted

    def bare_value(self, text: str, name: str) -> object:
        """A parameter whose markup does not tell a string from any other value."""
        schemas = self._schemas
        objects = (each for each in schemas.alternatives(schemas.root) if each["type"] == "object")
        schema = {"anyOf": [schemas.member(each, name) for each in objects]}
        types = schemas.types(schema)
        if "string" not in types:
            return text if text.strip() else None
        with contextlib.suppress(ValueError):
            kind = _TYPES[type(value := from_json_or_python(text))]
            if kind != "string" and (kind in types or (kind == "integer" and "number" in types)):
                return self.fitted(value, schema)
        return text

    def fitted(self, value: object, schema: object) -> Any:
        key = (id(value), id(options := self._schemas.alternatives(schema)))
        if key not in self._tried:
            self._tried[key] = (value, list(self._fits(value, options)))
        if not (fits := self._tried[key][1]):
            raise ValueError("a value does not have the type that its schema names")
        return next((each for each in fits if each == value), fits[0])

    def _fits(self, value: object, options: list[Json]) -> Iterator[object]:
        types, kind = {each["type"] for each in options}, _TYPES[type(value)]
        if isinstance(value, dict | list):
            alike = [each for each in options if each["type"] == kind]
            for option in [each for each in alike if self._is_meant(value, each)] or alike:
                with contextlib.suppress(ValueError):
                    yield self._with_fitted_parts(value, option)
        elif kind in types or (kind == "integer" and "number" in types):
            yield value
        elif isinstance(value, float) and value.is_integer() and "integer" in types:
            yield int(value)
        elif kind == "integer" and "string" in types:
            yield str(value)
        elif isinstance(value, str):
            with contextlib.suppress(ValueError):
                yield from self._fits(from_json_or_python(value), options)

    def _is_meant(self, value: Json | list[object], option: Json) -> bool:
        """Whether an object has the members, and the tag, of this alternative of a union."""
        if isinstance(value, list):
            return True
        for name in value.keys() & properties_of(option).keys():
            choices = self._schemas.alternatives(option["properties"][name])
            if all("enum" in each and value[name] not in each["enum"] for each in choices):
                return False
        return value.keys() >= set(required_of(option))

    def _with_fitted_parts(self, value: Json | list[object], option: Json) -> object:
        if isinstance(value, list):
            first, others = items_of(option)
            schemas = itertools.chain(first, itertools.repeat(others or True))
            return list(map(self.fitted, value, schemas))
        members = {}
        for name, member in value.items():
            schema = self._schemas.member(option, name)
            if member is not None or "null" in self._schemas.types(schema):
                members[name] = self.fitted(member, schema)
            elif isinstance(schema, dict) and schema.get("nullable") is True:  # OpenAPI's spelling
                members[name] = None
            elif name in required_of(option):
                raise ValueError(f"{name} has no value")
        return members

"""A request's tools. A model calls only plain functions, so the other kinds become those.

A tool in a namespace gets a joined name. A custom tool, whose input is free text, gets one string
parameter. A hosted tool cannot run here, and is left out.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from moe_sdk._base.json_values import object_from_json, to_json
from moe_sdk._text.partial_json import closed_json
from moe_sdk.integrations._completion import Json, tool_call
from moe_sdk.integrations.server._parsing import Fields, Unwrap, check_length
from moe_sdk.integrations.server._protocol import Call, invalid

# A session copies them on the event loop.
_MOST_TOOLS = 512
_KINDS = ("function", "custom")


@dataclass(frozen=True, slots=True)
class Origin:
    """A tool as the client gave it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def _joined(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def listed(parent: Fields) -> Iterator[Fields]:
    check_length(parent.param("tools"), len(parent.get("tools", list) or ()), _MOST_TOOLS)
    return parent.children("tools")


def read_call(call_id: str, given: Fields, *, is_custom: bool) -> Json:
    name = _joined(given.get("namespace", str), given.need("name", str))
    if is_custom:
        return tool_call(call_id, name, to_json({"input": given.need("input", str)}))
    return tool_call(call_id, name, given.need("arguments", str))


class CallText:
    """A call's arguments or a custom tool's input, in pieces and whole."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.whole = ""
        self._arguments = ""

    def add(self, call: Call) -> str:
        """Gives the next piece. An invalid call keeps its text, for the model to be told of it."""
        if not self.origin.is_custom:
            self.whole = call.arguments or ""
            return call.piece
        self._arguments += call.piece
        arguments = closed_json(self._arguments).whole if call.arguments is None else call.arguments
        text, sent = (object_from_json(arguments) or {}).get("input"), self.whole
        self.whole = text if isinstance(text, str) else call.arguments or sent
        return self.whole[len(sent) :] if self.whole.startswith(sent) else ""


class Tools:
    def __init__(self) -> None:
        self._functions: dict[str, Json] = {}
        self._origins: dict[str, Origin] = {}

    def origin(self, call: Call) -> Origin:
        return self._origins.get(call.name, Origin(call.name))

    def _add(self, given: Fields, origin: Origin, parameters: Json) -> None:
        function: Json = {"name": (name := _joined(origin.namespace, origin.name))}
        if name in self._functions:
            raise invalid(given.param("name"), "is the name of an earlier tool")
        check_length("tools", len(self._functions) + 1, _MOST_TOOLS)
        if (description := given.get("description", str)) is not None:
            function["description"] = description
        if given.get("strict", bool):
            function["strict"] = True
        self._functions[name] = {
            "type": "function",
            "function": function | {"parameters": parameters},
        }
        self._origins[name] = origin
        given.allow("type", "output_schema", "cache_control")
        given.finish()

    def add_function(self, given: Fields, schema_key: str, namespace: str | None = None) -> None:
        parameters = given.get(schema_key, dict) or {"type": "object", "properties": {}}
        self._add(given, Origin(given.need("name", str), namespace), parameters)

    def _add_custom(self, given: Fields, unwrap: Unwrap, namespace: str | None) -> None:
        text: Json = {"type": "string"}
        if (form := given.child("format")).get("type", str) == "grammar":
            grammar = unwrap(form, "grammar")
            syntax, definition = grammar.need("syntax", str), grammar.need("definition", str)
            text["description"] = f"Text in this {syntax} grammar:\n{definition}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        self._add(given, Origin(given.need("name", str), namespace, is_custom=True), parameters)

    def add_all(self, parent: Fields, unwrap: Unwrap, namespace: str | None = None) -> None:
        for tool in listed(parent):
            match tool.need("type", str):
                case "function":
                    self.add_function(unwrap(tool, "function"), "parameters", namespace)
                case "custom":
                    self._add_custom(unwrap(tool, "custom"), unwrap, namespace)
                case "namespace" if namespace is None:
                    self.add_all(tool, unwrap, tool.need("name", str))
                case kind:
                    parent.ignore(f"tools.{kind}")

    def named(self, reference: Fields) -> Json:
        name = _joined(reference.get("namespace", str), reference.need("name", str))
        if name not in self._functions:
            raise invalid(reference.param("name"), f"is {name[:80]!r}, which is not in tools")
        return {"type": "function", "function": {"name": name}}

    def fields(self, choice: str | Json | None) -> dict[str, Any]:
        """Those of ApiRequest."""
        if choice == "required" and not self._functions:
            raise invalid("tool_choice", "asks for a call, and there are no tools")
        tools = list(self._functions.values())
        return {"tools": tools, "tool_choice": choice if tools else None}

    def read(self, body: Fields, unwrap: Unwrap) -> dict[str, Any]:
        """Reads the tools of either of OpenAI's APIs, and gives the fields of ApiRequest."""
        self.add_all(body, unwrap)
        choice: str | Json | None
        if not isinstance(body.raw("tool_choice"), dict):
            choice = body.choice("tool_choice", ["auto", "none", "required"])
        elif (given := body.child("tool_choice")).get("type", str) != "allowed_tools":
            given.choice("type", [*_KINDS, "allowed_tools"], required=True)
            choice = self.named(unwrap(given, given.need("type", str)))
        else:
            allowed = unwrap(given, "allowed_tools")
            choice = allowed.choice("mode", ["auto", "required"])
            kinds = ((each, each.need("type", str)) for each in allowed.children("tools"))
            named = [self.named(unwrap(each, kind)) for each, kind in kinds if kind in _KINDS]
            names = (each["function"]["name"] for each in named)
            self._functions = {name: self._functions[name] for name in names}
        is_parallel = body.get("parallel_tool_calls", bool) is not False
        return self.fields(choice) | {"parallel_tool_calls": is_parallel}

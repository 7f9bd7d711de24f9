"""Tools, from JSON schemas or typed functions, in the one shape that templates take."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import anyio.to_thread
import orjson

from moe_sdk._base.errors import InvalidCallError
from moe_sdk._base.json_values import Json, copied_json
from moe_sdk._text.schemas import without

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
    source: Callable[..., object] | None = field(default=None, compare=False)
    """The function or class that it was made from."""

    @property
    def parameters(self) -> Json:
        parameters: Json = self.function.get("parameters") or _NO_PARAMETERS
        return parameters

    @property
    def is_strict(self) -> bool:
        return self.function.get("strict") is True

    def loose(self) -> "Tool":
        """A tool of this name that takes any arguments."""
        return _tool({"name": self.name, "parameters": {"type": "object"}})

    def schema(self) -> Json:
        return {"type": "function", "function": self.function}

    async def run(self, arguments: str) -> Any:
        if (source := self.source) is None:
            raise InvalidCallError(
                f"the tool {self.name} was given as a schema, so there is no function to run"
            )
        work = await anyio.to_thread.run_sync(
            _with_arguments, source, arguments, abandon_on_cancel=True
        )
        if inspect.iscoroutinefunction(source):
            result = work()
        else:
            result = await anyio.to_thread.run_sync(work, abandon_on_cancel=True)
        return await result if inspect.isawaitable(result) else result


def _with_arguments(source: Any, arguments: str) -> Callable[[], object]:
    """pydantic would run a function as it validates, so it is given only the arguments' schema."""
    import pydantic
    import pydantic_core

    adapter: Any = pydantic.TypeAdapter(source)
    try:
        if isinstance(source, type):
            instance = adapter.validate_json(arguments)
            return lambda: instance
        schema = adapter.core_schema
        if schema["type"] == "definitions":
            schema = schema | {"schema": schema["schema"]["arguments_schema"]}
        else:
            schema = schema["arguments_schema"]
        places, names = pydantic_core.SchemaValidator(schema).validate_json(arguments)
    except pydantic.ValidationError as error:
        faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise InvalidCallError(
            f"the arguments for {function_name(source)} are not valid: {'; '.join(faults)}"
        ) from error
    return functools.partial(source, *places, **names)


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
    return Tool(name, function, orjson.dumps(function), given if callable(given) else None)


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

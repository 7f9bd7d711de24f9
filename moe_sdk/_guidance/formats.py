"""The `response_format` and `tool_choice` keywords, checked."""

import functools
import inspect
import logging
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Any, Literal, TypeAlias, get_origin

from typing_extensions import TypeForm

from moe_sdk._base import validate
from moe_sdk._base.json_values import Json, copied_json
from moe_sdk._text.markup.protocol import Wanted
from moe_sdk._text.schemas import mapped, without
from moe_sdk._text.tools import Tool, ToolLike, function_name
from moe_sdk._types.reply import Answer_co

FormatLike: TypeAlias = (
    "type[Answer_co] | TypeForm[Answer_co] | UnionType | Mapping[str, Any] | str | re.Pattern[str]"
)
ChoiceLike: TypeAlias = str | ToolLike

ResponseFormat: TypeAlias = Json | str
"""A JSON schema, or a regular expression."""

_FLAGS = {re.IGNORECASE: "i", re.DOTALL: "s"}
_WRAPPER_KEYS = {"name", "description", "schema", "strict"}
_KEY_PATTERNS = {
    "int": "^-?(0|[1-9][0-9]*)$",
    "float": r"^-?(0|[1-9][0-9]*)(\.[0-9]+)?$",
    "bool": "^(true|false)$",
}
_UUID = "^H{8}-H{4}-VH{3}-[89abAB]H{3}-H{12}$".replace("H", "[0-9a-fA-F]")
_TRAPS = (
    (r"(?i)json(_object|_mode)?\Z", 'for any JSON object, give {"type": "json_object"}'),
    (r"(?i)json_schema\Z", "give the schema itself, as a dict or a Pydantic model's class"),
    (r"text\Z", "for free text, give None"),
    (r'\s*\{\s*"[$\w]+"\s*:', "give a JSON schema as a dict, such as json.loads() returns"),
    (
        r"(?ms).*?^\s*([\w-]+\s*::=|start\s*:\s)",
        "GBNF and Lark grammars are not read; give a JSON schema, or a regular expression",
    ),
)

_log = logging.getLogger(__name__)


def _from_pattern(pattern: re.Pattern[Any]) -> str:
    source = validate.text("the pattern of response_format", pattern.pattern)
    if pattern.flags & re.VERBOSE:  # its comments and lines would not survive in a grammar
        keep = r"(\\.|\[\^?\]?(?:\\.|[^\]])*\])"
        source = re.sub(keep + r"|\s|#.*|\(\?x\)", lambda hit: hit[1] or "", source)
    flags = "".join(letter for flag, letter in _FLAGS.items() if pattern.flags & flag)
    return f"(?{flags}){source}" if flags else source


def _from_dict(given: Json) -> Json | None:
    """Unwraps OpenAI's forms, which are told from a JSON schema by their "type"."""
    kind = given.get("type")
    if kind == "json_schema":
        inner = copied_json("response_format's json_schema", given.get("json_schema", given))
        return copied_json("response_format's schema", inner.get("schema"))
    if kind == "json_object":
        return copied_json("response_format's schema", given.get("schema") or {"type": "object"})
    if isinstance(given.get("schema"), dict) and given.keys() <= _WRAPPER_KEYS:
        return copied_json("response_format's schema", given["schema"])
    return None if kind == "text" else given


def _is_type(given: object) -> bool:
    is_alias = type(given).__name__ in ("NewType", "TypeAliasType", "TypeAdapter")
    return isinstance(given, type) or get_origin(given) is not None or is_alias


def _adapter(given: Any) -> Any:
    import pydantic  # slow to import

    return given if isinstance(given, pydantic.TypeAdapter) else pydantic.TypeAdapter(given)


def parser_of(given: Any) -> Callable[[str], Any] | None:
    """What makes an instance of a `response_format` from an answer, if it is a type."""
    return (
        functools.cache(lambda text: _adapter(given).validate_json(text))
        if _is_type(given)
        else None
    )


def _from_type(given: Any) -> Json:
    """The schema of what the type accepts, which can say more and less than pydantic's own."""
    from pydantic import PydanticUserError
    from pydantic.json_schema import GenerateJsonSchema

    class Accepted(GenerateJsonSchema):
        def dict_schema(self, schema: Any) -> Json:
            pattern = _KEY_PATTERNS.get(schema.get("keys_schema", {}).get("type"))
            names = {"propertyNames": {"pattern": pattern}} if pattern else {}
            return super().dict_schema(schema) | names

        def decimal_schema(self, schema: Any) -> Json:
            number, *_ = super().decimal_schema(schema)["anyOf"]
            as_text = [{"type": "string", "pattern": _KEY_PATTERNS["float"]}]
            return {"anyOf": [number, *as_text * (len(number) == 1)]}  # text has no bounds

        def uuid_schema(self, schema: Any) -> Json:
            pattern = _UUID.replace("V", str(schema.get("version")))
            versioned = {"type": "string", "pattern": pattern}
            return versioned if schema.get("version") else super().uuid_schema(schema)

    def relaxed(schema: Json) -> Json:
        """A set takes items twice, and a union takes a value that several of its types fit."""
        if "oneOf" in schema and "discriminator" not in schema:
            schema = without(schema, "oneOf") | {"anyOf": schema["oneOf"]}
        return schema if schema.get("minItems", 0) > 1 else without(schema, "uniqueItems")

    try:
        describe = getattr(given, "model_json_schema", None) if isinstance(given, type) else None
        describe = describe or _adapter(given).json_schema
        takes_generator = "schema_generator" in inspect.signature(describe).parameters
        schema = describe(**{"schema_generator": Accepted} if takes_generator else {})
    except (PydanticUserError, NameError) as error:
        cause = str(error).partition("\n")[0]
        raise TypeError(f"{given!r:.80} cannot be a response_format: {cause}") from error
    return copied_json("response_format", mapped(schema, relaxed))


def warn_of_traps(given: object) -> None:
    """Other libraries give some strings a meaning. Here they are regular expressions."""
    if not isinstance(given, str):
        return
    remedy = next((remedy for trap, remedy in _TRAPS if re.match(trap, given)), None)
    if remedy is not None:
        message = f"response_format={given!r:.60} is taken as a regular expression; {remedy}"
        _log.warning("%s", message)
        warnings.warn(message, stacklevel=3)


def checked_format(given: object) -> ResponseFormat | None:
    if given is None:
        return None
    if isinstance(given, str):
        return validate.text("response_format", given)
    if isinstance(given, re.Pattern):
        return _from_pattern(given)
    if isinstance(given, Mapping):
        return _from_dict(copied_json("response_format", given))
    if _is_type(given):
        return _from_type(given)
    raise TypeError(
        "response_format must be a JSON schema, a type or a regular expression, "
        f"not {type(given).__name__}"
    )


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: Literal["none", "required"]
    name: str | None = None


def checked_choice(given: object) -> ToolChoice | None:
    """Gives None for "auto"."""
    if given is None or given == "auto":
        return None
    if given in ("none", "required"):
        return ToolChoice("none" if given == "none" else "required")
    if isinstance(given, Mapping):
        inner = given.get("function", given)
        given = inner.get("name") if isinstance(inner, Mapping) else None
    elif callable(given):
        given = function_name(given)
    if not isinstance(given, str):
        raise TypeError("tool_choice must be 'auto', 'none', 'required', or a tool or its name")
    return ToolChoice("required", given)


def check_choice(choice: ToolChoice | None, tools: Sequence[Tool]) -> None:
    names = [tool.name for tool in tools]
    if choice is None or choice.mode == "none" or (names and choice.name in (None, *names)):
        return
    raise ValueError(
        f"tool_choice asks for {choice.name or 'a tool'}, and the tools of this reply are: "
        f"{', '.join(names) or 'none'}"
    )


def wanted_reply(
    form: ResponseFormat | None, choice: ToolChoice | None, tools: Sequence[Tool]
) -> Wanted:
    forbids, name = choice is not None and choice.mode == "none", choice and choice.name
    return Wanted(
        tools={tool.name: tool for tool in tools if not forbids and name in (None, tool.name)},
        answer=form,
        must_call=choice is not None and not forbids,
        one_call=name is not None,
        forbids_calls=forbids and bool(tools),
    )

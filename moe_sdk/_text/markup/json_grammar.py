"""Compiles a JSON schema to a grammar that allows each value in all its spellings.

Strings, arrays and objects are compiled here, since llguidance's own compiler fixes the order of
members and knows few escapes. It gets the rest: ranges of numbers, formats, and any part with a
rarer keyword, which it enforces or refuses.
"""

import enum
import json
import logging
import math
import re

import orjson

from moe_sdk._base.json_values import Json, whole
from moe_sdk._text.markup import spellings
from moe_sdk._text.markup.lark import MOST_TRACKED, AnyOrder, Lark, either
from moe_sdk._text.markup.spellings import RawStrings, Strings, any_of, escaped
from moe_sdk._text.schemas import Schemas, items_of, mapped, properties_of, required_of, without

_log = logging.getLogger(__name__)

# Enough for deeply indented JSON, and an end to a model that would write spaces for ever.
SPACE = r"[ \t\r\n]{0,64}"
_OPEN, _CLOSE = rf"/\{{{SPACE}/", rf"/{SPACE}\}}/"
COMMA, COLON = f"/{SPACE},{SPACE}/", f"/{SPACE}:{SPACE}/"

_FORMATS = (
    *("date-time", "time", "date", "duration", "uuid"),
    *("email", "hostname", "ipv4", "ipv6", "uri"),
)
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[bB1-9]")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_UNENFORCED = (
    *("not", "if", "uniqueItems", "contains", "dependencies", "dependentRequired"),
    *("dependentSchemas", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef"),
)
_RARE = (*_UNENFORCED, "allOf", "patternProperties", "minProperties", "maxProperties")
_KINDS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), int),
    **dict.fromkeys(_BOUNDS, (int, float)),
    **{"pattern": str, "properties": dict, "required": list, "enum": list, "prefixItems": list},
    **dict.fromkeys(("anyOf", "oneOf", "allOf"), list),
}
# An escape, or a character that would end a regular expression in a grammar.
_IN_REGEX = re.compile(r"\\.|[/\n\r]", re.DOTALL)
_RESPELLED = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\\\n": r"\n", r"\Z": r"\z"}
# In JSON schemas and most programs, these two classes mean ASCII digits and not all of Unicode's.
_RESPELLED |= {r"\d": "[0-9]", r"\D": "[^0-9]"}

_BARE_KEY = r"[^\s:,{}\[\]\x22<]+"
# A raw string is one terminal, which takes memory for each character that it counts.
_MOST_COUNTED = 512


class Dialect(enum.Enum):
    ANSWER = enum.auto()
    """Strict JSON, with members in the schema's order, on which its author may count."""
    CALL = enum.auto()
    """What the parser of calls reads. Tools often come from elsewhere, so what cannot be enforced
    is passed over."""
    PYTHON = enum.auto()
    """The same, with Python's strings and words too."""


def braced(inner: str) -> str:
    return f"{_OPEN} {inner} {_CLOSE}"


def bracketed(inner: str) -> str:
    return rf"/\[{SPACE}/ {inner} /{SPACE}\]/"


def _looks_around(schema: object) -> bool:
    pattern = schema.get("pattern") if isinstance(schema, dict) else None
    return isinstance(pattern, str) and _LOOKS_AROUND.search(pattern) is not None


def _without_annotations(schema: Json) -> Json:
    """Leaves out what constrains nothing, and says what a tagged union means."""
    schema = schema | {key: whole(schema[key]) for key in schema if _KINDS.get(key) is int}
    if schema.get("format") not in _FORMATS:
        schema = without(schema, "format")
    if schema.get("uniqueItems") is False:
        schema = without(schema, "uniqueItems")
    match schema:
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": list(options)}:
            # A tag with a default is not listed as required, but nothing else tells the type.
            tagged = [{"allOf": [each], "required": [tag]} for each in options]
            return without(schema, "oneOf", "discriminator") | {"anyOf": tagged}
    return schema


def _for_answer(schema: Json) -> Json:
    """Of a union, such as pydantic's for a Decimal, the alternatives that can be enforced."""
    if isinstance(options := schema.get("anyOf"), list) and not all(map(_looks_around, options)):
        schema = schema | {"anyOf": [False if _looks_around(each) else each for each in options]}
    return _without_annotations(schema)


def _for_call(schema: Json) -> Json:
    if _looks_around(schema):
        _log.info("a pattern in a tool's schema looks around or back, and is not enforced")
        schema = without(schema, "pattern")
    schema = _without_annotations(schema)
    malformed = (key for key, kind in _KINDS.items() if not _is_sound(schema, key, kind))
    return without(schema, *_UNENFORCED, *malformed)


def _is_sound(schema: Json, key: str, kind: type | tuple[type, ...]) -> bool:
    value = schema.get(key)
    is_negative = kind is int and isinstance(value, int) and value < 0
    return key not in schema or (isinstance(value, kind) and not is_negative and value is not True)


class JsonGrammar:
    """The rules for one schema. Its methods raise ValueError for a schema that cannot be met."""

    def __init__(self, lark: Lark, root: Json, dialect: Dialect, quote: str | None = None) -> None:
        """With `quote`, keys may be bare, and strings stand unescaped between two of it."""
        self._lark = lark
        self._dialect = dialect
        self._is_answer = dialect is Dialect.ANSWER
        self.schemas = Schemas(mapped(root, _for_answer if self._is_answer else _for_call))
        self._rules: dict[bytes, str] = {}
        self._strings = [Strings(has_raw_controls=not self._is_answer)]
        self._quote = quote and escaped(quote)
        if self._quote:
            self._strings = [RawStrings(self._quote)]
        elif dialect is Dialect.PYTHON:
            self._strings = [Strings(each, True, True) for each in "\"'"]
        self._check_references()

    def _check_references(self) -> None:
        """A reference must lead somewhere, and to a value that can end."""
        pending: set[str] = set()

        def note(schema: Json) -> Json:
            if isinstance(schema.get("$ref"), str):
                pending.add(schema["$ref"])
            return schema

        def ends(schema: object) -> bool:
            if not isinstance(schema, dict):
                return True
            parts = [properties_of(schema).get(name) for name in required_of(schema)]
            parts += [schema.get("items")] if schema.get("minItems") else []
            parts = [] if isinstance(schema.get("type"), list) else parts
            lists = {key: each for key, each in schema.items() if isinstance(each, list)}
            unions = [lists[key] for key in ("anyOf", "oneOf") if key in lists]
            return (
                str(schema.get("$ref")) not in pending
                and all(map(ends, [*parts, *lists.get("allOf", ())]))
                and all(any(map(ends, options)) for options in unions)
            )

        mapped(self.schemas.root, note)
        targets = {reference: self.schemas.target(reference) for reference in sorted(pending)}
        while ending := [each for each in pending if ends(targets[each])]:
            pending.difference_update(ending)
        self._lost = {each for each, target in targets.items() if target is None}
        if not ends(self.schemas.root):
            raise ValueError(f"the reference {min(pending)!r} never ends, so no value fits it")
        self._endless = pending

    def value(self, schema: object) -> str | None:
        """The rule for a part of the schema, or None if no value fits it."""
        if (key := orjson.dumps(schema)) not in self._rules:
            if isinstance(schema, dict) and self._needs_library(schema):
                self._rules[key] = self._by_library(schema)
                return self._rules[key]
            reference = schema.get("$ref") if isinstance(schema, dict) else None
            if str(reference) in self._endless or not self.schemas.alternatives(schema):
                return None
            name = self._rules[key] = self._lark.new_name()
            self._lark.define(name, *map(self.option, self.schemas.alternatives(schema)))
        return self._rules[key]

    def needed(self, schema: object, what: str = "the schema") -> str:
        if (rule := self.value(schema)) is None:
            raise ValueError(f"Unsatisfiable schema: no value fits {what}")
        return rule

    def _needs_library(self, schema: object, depth: int = 0) -> bool:
        """For what opening a union would hide: a mistake, or that only one alternative may fit."""
        if not isinstance(schema, dict) or depth > 8 or not self._is_answer:
            return False
        if str(reference := schema.get("$ref")) in self._lost:
            raise ValueError(f"the reference {reference!r} leads nowhere")
        if not all(_is_sound(schema, key, kind) for key, kind in _KINDS.items()):
            return True
        named = schema.get("type", [])
        types = named if isinstance(named, list) else [named]
        inner = [*schema.get("anyOf", ()), *schema.get("allOf", ())]
        inner += [self.schemas.target(reference)] if isinstance(reference, str) else []
        return (
            bool(schema.keys() & {"oneOf", "x-guidance"})
            or any(self.schemas.types({"type": each}) != {str(each)} for each in types)
            or any(self._needs_library(each, depth + 1) for each in inner)
        )

    def _by_library(self, schema: Json, *, has_spaces: bool = True) -> str:
        """Without spaces, its terminals can stand in a choice with ours."""
        guidance = {"json_allow_general_unicode_escapes": True, "lenient": not self._is_answer}
        spaces = {"whitespace_pattern": SPACE.replace("{0", "{1")} if has_spaces else {}
        options = {"x-guidance": guidance | {"whitespace_flexible": False} | spaces}
        rule = self._lark.rule("%json " + json.dumps(options | self.schemas.standalone(schema)))
        self._lark.note_pattern(rule, str(schema.get("pattern")))
        return rule

    def _without_library(self, option: Json) -> Json:
        """Leaves out what only llguidance's compiler enforces, since that writes JSON's strings."""
        keys = [*_RARE, "format"]
        keys += ["enum"] * (option["type"] in ("array", "object"))
        keys += ["additionalProperties"] * ("patternProperties" in option)
        keys += ["pattern"] * (self._strings[0].matching(option.get("pattern", "")) is None)
        keys += (key for key in ("minLength", "maxLength") if option.get(key, 0) > _MOST_COUNTED)
        return without(option, *keys)

    def option(self, option: Json) -> str:
        """The expression for one of a schema's alternatives."""
        option = self._without_library(option) if self._quote else option
        kind = option["type"]
        is_rare = any(key in option for key in _RARE)
        if kind in ("array", "object"):
            if is_rare or "enum" in option:
                return self._by_library(option)
            return self._array(option) if kind == "array" else self._object(option)
        if option.keys() & {"allOf", "not", "if", "$dynamicRef"}:
            return self._by_library(option, has_spaces=False)
        option = without(option, *_RARE, "properties", "additionalProperties", "propertyNames")
        option = without(option, "items", "prefixItems")
        if kind == "string":
            return self._string(option)
        if kind in ("integer", "number"):
            return self._number(option)
        values = option.get("enum", [None] if kind == "null" else [True, False])
        words = [*map(json.dumps, values), *map(repr, values * (self._dialect is Dialect.PYTHON))]
        return f"/{any_of(words)}/"

    def _exactly(self, texts: list[str], strings: list[Strings]) -> str:
        spelled = (each.exactly(text) for text in texts for each in strings)
        return self._lark.terminal(f"/{any_of(spelled)}/")

    def names(self, names: list[str]) -> str:
        """A terminal for these keys."""
        quoted = self._exactly(names, self._strings)
        bare = [name for name in names if re.fullmatch(f"{_BARE_KEY}(?: {_BARE_KEY})*", name)]
        if not (self._quote and bare):
            return quoted
        return self._lark.terminal(f"{quoted} | {self._exactly(bare, [RawStrings('')])}")

    def _string_terminal(self, option: Json, *, is_bare: bool = False) -> str | None:
        least, most = option.get("minLength", 0), option.get("maxLength")
        if "format" in option or (most is not None and least > most):
            return None
        strings: list[Strings] = [RawStrings("")] if is_bare else self._strings
        parts = [self._exactly(option["enum"], strings)] if "enum" in option else []
        if "pattern" in option:
            found = [each.matching(option["pattern"]) for each in strings]
            if None in found:
                return None
            parts.append(f"/{any_of(map(str, found))}/")
        if least or most is not None or not parts:
            parts.append(f"/{any_of(each.of_length(least, most) for each in strings)}/")
        if quote := self._quote:
            self._lark.counted += max(least, most or 0)
            parts.append(f"/{_BARE_KEY}/" if is_bare else f"~/{quote}(?s:.*){quote}(?s:.+)/")
        terminal = self._lark.terminal(" & ".join(parts))
        self._lark.note_pattern(terminal, option.get("pattern", ""))
        return terminal

    def _string(self, option: Json) -> str:
        run: tuple[str | None, int, int | None] | None
        run = None, option.get("minLength", 0), option.get("maxLength")
        if (pattern := option.get("pattern")) is not None:
            is_whole = pattern[:1] + pattern[-1:] == "^$" and run[1:] == (0, None)
            run = spellings.as_run(pattern) if is_whole else None
            run = run if self._strings[0].matching(pattern) else None
        if (
            run is None
            or self._quote
            or option.keys() & {"enum", "format"}
            or (run[2] is not None and run[1] > run[2])
        ):
            return self._string_terminal(option) or self._by_library(option, has_spaces=False)
        atom, least, most = run
        return either(
            self._lark.repeated(each.character(atom), least, most, each.quote)
            for each in self._strings
        )

    def _number(self, option: Json) -> str:
        is_whole, plain = option["type"] == "integer", self._by_library(option, has_spaces=False)
        if is_whole and self._is_answer:
            return plain  # many programs would not take 1.0 for an integer
        if is_whole:
            plain += r" /\.0+/?"
        least, most = spellings.inclusive_bounds(option)
        is_bounded = math.isfinite(least * 2) or math.isfinite(most * 2)
        if option.keys() & {"enum", "multipleOf"} or not (is_whole or is_bounded):
            return plain
        scientific = spellings.with_exponent(least, most, whole=is_whole)
        return plain if scientific is None else either([plain, f"/{scientific}/"])

    def _array(self, option: Json) -> str:
        first, others = items_of(option)
        rules, least = [self.value(each) for each in (*first, others)], option.get("minItems", 0)
        most = min(
            option.get("maxItems", math.inf), rules.index(None) if None in rules else math.inf
        )
        if least > most:
            raise ValueError(f"Unsatisfiable schema: an array cannot have {least} items")
        listed = int(min(max(len(first), 1), most))
        tail = ""
        if most > listed:
            bounds = f"{max(least - listed, 0)},{'' if most == math.inf else most - listed}"
            tail = f"({COMMA} {rules[-1]}){{{bounds}}}"
        for number in reversed(range(listed)):
            tail = f"({COMMA if number else ''} {rules[number]} {tail}){'?' * (number >= least)}"
        return bracketed(tail)

    def _object(self, option: Json) -> str:
        required, others = required_of(option), option.get("additionalProperties", True)
        listed = properties_of(option)
        listed = listed | {name: others for name in required if name not in listed}
        members = {}
        for name, schema in listed.items():
            if rule := self.needed(schema, repr(name)) if name in required else self.value(schema):
                members[name] = f"{self.names([name])} {COLON} {rule}"
        extra = None
        if (rule := self.value(others)) and (key := self._other_key(option, list(listed))):
            extra = f"{key} {COLON} {rule}"
        if not members:
            return braced(f"({extra} ({COMMA} {extra})*)?" if extra else "")
        keeps_order = self._is_answer or len(required) > MOST_TRACKED
        first = (self._in_order if keeps_order else self._in_any_order)(members, required, extra)
        return f"{_OPEN} {first if required else either([first, _CLOSE])}"

    def _other_key(self, option: Json, taken: list[str]) -> str | None:
        allowed = self.schemas.alternatives(option.get("propertyNames", True))
        strings = [each for each in allowed if each["type"] == "string"]
        strings = list(map(self._without_library, strings)) if self._quote else strings
        terminals = [self._string_terminal(each) for each in strings]
        terminals += (self._string_terminal(each, is_bare=True) for each in strings if self._quote)
        if None in terminals:
            return either(map(self._string, strings))
        keys = either(map(str, terminals)) + (f" & ~{self.names(taken)}" if taken else "")
        return self._lark.terminal(keys) if terminals else None

    def _in_order(self, members: dict[str, str], required: list[str], extra: str | None) -> str:
        """Members, and the closing brace. It is built from the last member to the first."""
        rule, may_close = self._lark.rule, True
        rest = extra and rule(f"{extra} ({COMMA} {extra})* {_CLOSE}")
        for name, member in reversed(members.items()):
            after = either([f"{COMMA} {rest}"] * bool(rest) + [_CLOSE] * may_close)
            skipped = [rest] if rest and name not in required else []
            rest = rule(" | ".join([f"{member} {rule(after)}", *skipped]))
            may_close &= name not in required
        return str(rest)

    def _in_any_order(self, members: dict[str, str], required: list[str], extra: str | None) -> str:
        lark, order = self._lark, AnyOrder(members, required, has_others=extra is not None)
        member, after = lark.new_name(), lark.new_name()
        choices = [f"{members[name]} {order.then(n, after)}" for n, name in enumerate(order.names)]
        lark.define(f"{member}::_", *choices, *[f"{extra} {after}::_"] * bool(extra))
        lark.define(
            f"{after}::_",
            f"{COMMA} {member}::_ %if {order.has_more}",
            f"{_CLOSE} %if {order.is_complete}",
        )
        return f"{member}::0x0"

    def parameters(self) -> list[Json]:
        """The objects that a call's arguments may be. If one lists parameters, it has no others."""
        found = self.schemas.alternatives(self.schemas.root)
        objects = [each for each in found if each["type"] == "object"] or [{"type": "object"}]
        closed = {"additionalProperties": False}
        return [
            closed
            | each
            | {"properties": dict.fromkeys(required_of(each), True) | each["properties"]}
            if "properties" in each
            else each
            for each in objects
        ]

    def arguments(self) -> str:
        return self._lark.rule(either(map(self.option, self.parameters())))


def answer_rule(lark: Lark, answer: Json | str | None) -> str:
    """The rule for an answer that follows a schema, or a regular expression."""
    if isinstance(answer, str):
        respelled = _IN_REGEX.sub(lambda hit: _RESPELLED.get(hit[0], hit[0]), answer)
        if run := spellings.as_run(respelled):
            return lark.repeated(*run)
        lark.note_pattern(terminal := lark.terminal(f"/{respelled or '(?:)'}/"), answer)
        return terminal
    grammar = JsonGrammar(lark, answer or {}, Dialect.ANSWER)
    return grammar.needed(grammar.schemas.root)

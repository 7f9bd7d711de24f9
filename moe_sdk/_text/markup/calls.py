"""The two ways to write a tool call between tags: as a JSON object, or as nested tags.

Each form can find a call's end in a stream, parse the call, and give the grammar that forces it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from moe_sdk._base.json_values import Json, from_json, object_from_json, to_json
from moe_sdk._text.markup.lark import Lark, arguments, either, tool_value
from moe_sdk._text.markup.protocol import Call, Wanted
from moe_sdk._text.tools import Tool, alternatives, choices, standalone, typed_value, types_of
from moe_sdk.ir import JsonCalls, TaggedCalls

_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"'\\]*)["']""")


@dataclass(frozen=True, slots=True)
class Scan:
    """How far the search for a call's end has come."""

    position: int = 0
    depth: int = 0
    in_string: bool = False


class CallForm(Protocol):
    """One way to write calls between tags."""

    starts: tuple[str, ...]
    end: str
    heads: tuple[str, ...]
    """The ways in which a call can begin after its start tag, with whitespace removed."""

    def is_in(self, template: str) -> bool: ...

    def find_end(self, body: str, scan: Scan) -> int | Scan:
        """The length of the call that `body` begins with, or a Scan to resume with more text."""

    def read(self, raw: str, tools: Mapping[str, Tool]) -> list[Call]: ...

    def write(self, functions: Sequence[Json]) -> str:
        """The text of these calls, for a template that leaves calls out."""

    def grammar(self, lark: Lark, wanted: Wanted) -> str: ...


def _call(item: object, raw: str) -> Call:
    if isinstance(item, dict) and isinstance(item.get("function"), dict):
        item = item["function"]
    if not isinstance(item, dict) or not isinstance(item.get("name"), str):
        named = _NAME.search(raw)
        return Call(named[1] if named else "", None, raw)
    given = item.get("arguments", item.get("parameters", {} if len(item) == 1 else None))
    given = object_from_json(given) if isinstance(given, str) else given
    return Call(item["name"], given if isinstance(given, dict) else None, raw)


class JsonForm:
    heads: tuple[str, ...] = ('{"', '[{"', "{'", "[{'")

    def __init__(self, calls: JsonCalls) -> None:
        self.starts: tuple[str, ...] = (calls.start, *calls.other_starts)
        self.end = calls.end or ""
        end = f"|{re.escape(self.end)}" if self.end else ""
        self._landmarks = re.compile(r'\\[\\"]|["{}\[\]]' + end)

    def is_in(self, template: str) -> bool:
        return self.starts[0] in template

    def find_end(self, body: str, scan: Scan) -> int | Scan:
        position, depth, in_string = scan.position, scan.depth, scan.in_string
        for hit in self._landmarks.finditer(body, position):
            position = hit.end()
            if hit[0] == '"':
                in_string = not in_string
            elif in_string:
                continue
            elif hit[0] == self.end:
                return hit.start()
            elif hit[0] in "{[":
                depth += 1
            elif hit[0] in "}]" and (depth := depth - 1) <= 0:
                return position
        # The last characters may be the start of a landmark.
        return Scan(max(position, len(body) - len(self.end) - 1), depth, in_string)

    def read(self, raw: str, tools: Mapping[str, Tool]) -> list[Call]:
        if self.end:
            raw = raw.removesuffix(self.end).rstrip()
        try:
            value = from_json(raw)
        except ValueError:
            value = None
        if isinstance(value, list):
            return [_call(item, raw if len(value) == 1 else to_json(item)) for item in value]
        return [_call(value, raw)]

    def write(self, functions: Sequence[Json]) -> str:
        if not self.end:
            return self.starts[0] + to_json(functions)
        return "\n".join(f"{self.starts[0]}\n{to_json(each)}\n{self.end}" for each in functions)

    def grammar(self, lark: Lark, wanted: Wanted) -> str:
        def call_of(tool: Tool) -> str:
            head = lark.literal(f'{{"name": "{tool.name}", "arguments": ')
            return f'{head} {lark.rule(arguments(tool.parameters))} "}}"'

        call = lark.rule(either(map(call_of, wanted.tools.values())))
        if not self.end:
            more = "" if wanted.one_call else f'(", " {call})*'
            return f'{lark.literal(self.starts[0] + "[")} {call} {more} "]"'
        start, end = lark.literal(self.starts[0] + "\n"), lark.literal("\n" + self.end)
        block = lark.rule(f"{start} {call} {end}")
        return block if wanted.one_call else f'{block} ("\\n" {block})*'


def _opening_pattern(tag: str) -> str:
    return re.escape(tag.strip()).replace(re.escape("{name}"), r'([^<>"\n]*)')


class TaggedForm:
    def __init__(self, calls: TaggedCalls) -> None:
        self._calls = calls
        self.starts: tuple[str, ...] = (calls.start,)
        self.end = calls.end
        self._head = calls.function[0].partition("{")[0]
        self.heads: tuple[str, ...] = ("".join(self._head.split()),)

        function = _opening_pattern(calls.function[0])
        tags = filter(None, (calls.parameter[0], calls.json_parameter))
        parameter = "|".join(map(_opening_pattern, tags))
        value_end, function_end, end = (
            re.escape(tag.strip()) for tag in (calls.parameter[1], calls.function[1], calls.end)
        )
        self._function = re.compile(rf"{function}\s*")
        self._parameter = re.compile(parameter)
        self._unclosed = re.compile(rf"\n(?:{parameter})")
        # A closing tag that the next tag does not follow is part of the value.
        self._value_end = re.compile(rf"{value_end}\s*(?={parameter}|{function_end}|\Z)")
        self._closings = re.compile(f"{function_end}|{end}")

    def is_in(self, template: str) -> bool:
        # A template may put a tag together from its tokens.
        return all(word in template for word in re.findall(r"\w+=?", self._head + self.starts[0]))

    def find_end(self, body: str, scan: Scan) -> int | Scan:
        """A closing tag counts only where a value has ended. A missing one is forgiven."""
        value_end, function_end = self._calls.parameter[1].strip(), self._calls.function[1]
        for hit in self._closings.finditer(body, scan.position):
            before = body[: hit.start()].strip()
            is_whole = before.endswith(value_end) or self._function.fullmatch(before)
            if hit[0] == function_end:
                if is_whole:
                    return hit.end()
            elif is_whole or before.endswith(function_end) or not self._function.match(before):
                return hit.start()
        return Scan(max(0, len(body) - max(len(function_end), len(self.end))))

    def _value(self, opening: re.Match[str], text: str, tool: Tool | None) -> object:
        calls = self._calls
        text = text.removeprefix("\n") if calls.parameter[0].endswith("\n") else text
        text = text.removesuffix("\n") if calls.parameter[1].startswith("\n") else text
        if calls.json_parameter is None:
            return typed_value(text, opening[1].strip(), tool.parameters if tool else {})
        return text if opening[1] is not None else from_json(text)

    def _arguments(self, raw: str, position: int, tool: Tool | None) -> Json | None:
        arguments = {}
        while opening := self._parameter.match(raw, position):
            if (closing := self._value_end.search(raw, opening.end())) is None:
                return None
            text = raw[opening.end() : closing.start()]
            if self._unclosed.search(text):
                return None
            try:
                arguments[opening[opening.lastindex or 0].strip()] = self._value(
                    opening, text, tool
                )
            except ValueError:
                return None
            position = closing.end()
        return arguments if raw[position:] in ("", self._calls.function[1]) else None

    def read(self, raw: str, tools: Mapping[str, Tool]) -> list[Call]:
        if (function := self._function.match(raw)) is None:
            return [Call("", None, raw)]
        name = function[1].strip()
        return [Call(name, self._arguments(raw, function.end(), tools.get(name)), raw)]

    def write(self, functions: Sequence[Json]) -> str:
        raise ValueError("the chat template does not write tool calls")

    def _values(self, lark: Lark, name: str, parameters: Json) -> Iterator[str]:
        """An expression for each way to write the parameter."""
        opening, closing = self._calls.parameter
        string_opening = lark.literal(opening.format(name=name))
        json_opening = lark.literal((self._calls.json_parameter or opening).format(name=name))
        schemas = list(alternatives(parameters["properties"][name], parameters))
        strings = [each for each in schemas if "string" in (types_of(each) or {"string"})]
        if any(choices(each) is None for each in strings):
            yield f"{string_opening} {lark.text_until(closing)}"
            if self._calls.json_parameter is None:
                return  # any other value is such text too
        else:
            for choice in (choice for each in strings for choice in choices(each) or ()):
                is_text = isinstance(choice, str)
                text = lark.literal((str(choice) if is_text else to_json(choice)) + closing)
                yield f"{string_opening if is_text else json_opening} {text}"
        if others := [each for each in schemas if each not in strings or not types_of(each)]:
            value = lark.rule(tool_value(standalone({"anyOf": others}, parameters)))
            yield f"{json_opening} {value} {lark.literal(closing)}"

    def _function_grammar(self, lark: Lark, tool: Tool) -> str:
        opening, closing = self._calls.function
        parameters = tool.parameters
        required = listed if isinstance(listed := parameters.get("required"), list) else []
        lines = [
            f'({either(self._values(lark, name, parameters))} "\\n")' + "?" * (name not in required)
            for name in parameters.get("properties", {})
        ]
        head = lark.literal(opening.format(name=tool.name) + "\n")
        return " ".join([head, *lines, lark.literal(closing + "\n")])

    def grammar(self, lark: Lark, wanted: Wanted) -> str:
        calls = self._calls
        call = lark.rule(
            either(self._function_grammar(lark, each) for each in wanted.tools.values())
        )
        lead, start, end = map(lark.literal, (calls.lead, calls.start + "\n", calls.end))
        if wanted.one_call or calls.shares_block:
            return f"{lead} {start} {call}{'' if wanted.one_call else '+'} {end}"
        block = lark.rule(f"{start} {call} {end}")
        return f'{lead} {block} ("\\n" {block})*'

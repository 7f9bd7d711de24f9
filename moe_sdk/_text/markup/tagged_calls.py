"""Calls that are nested tags, in which strings stand bare."""

import re
from collections.abc import Iterator, Mapping, Sequence

from moe_sdk._base.json_values import Json, from_json, to_json
from moe_sdk._text.markup.lark import Lark, either, tool_value
from moe_sdk._text.markup.protocol import Call, Scan, Wanted
from moe_sdk._text.schemas import alternatives, choices, standalone, typed_value, types_of
from moe_sdk._text.tools import Tool
from moe_sdk.ir import TaggedCalls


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

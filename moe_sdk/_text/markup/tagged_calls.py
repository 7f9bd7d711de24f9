"""Tool calls that are written as nested tags, with one for each parameter.

Strings stand bare and have no escapes. So a closing tag ends a value only if the next tag follows.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from moe_sdk._base.json_values import Json, from_json_or_python
from moe_sdk._text.markup.calls import (
    GAP,
    Scan,
    checked_call,
    compact,
    fitter_for,
    spaced,
    spaced_pattern,
)
from moe_sdk._text.markup.json_grammar import Dialect, JsonGrammar
from moe_sdk._text.markup.lark import AnyOrder, Lark, either
from moe_sdk._text.markup.protocol import Call, Wanted, partial_match
from moe_sdk._text.markup.spellings import any_of, escaped
from moe_sdk._text.partial_json import Closed
from moe_sdk._text.schemas import Fitter, properties_of, required_of
from moe_sdk._text.tools import Tool
from moe_sdk.ir import TaggedCalls

# A shorter bare value may yet be a word such as null.
_SHORTEST_STREAMED_VALUE = 8
_NAME = r'[^<>"\n]*'
_BARE_NAME = r"([\w.:/-]+)"


def _opening_pattern(tag: str) -> str:
    return spaced_pattern(tag.strip()).replace(re.escape("{name}"), f"({_NAME})")


class TaggedForm:
    needs_end_if_untagged = False
    takes_one_call = False

    def __init__(self, calls: TaggedCalls) -> None:
        self._calls = calls
        self.starts: tuple[str, ...] = (calls.start,)
        self.end = calls.end
        self._head = calls.function[0].partition("{")[0]
        self.heads: tuple[str, ...] = (compact(self._head),) if self._head else ()
        self.tags: tuple[str, ...] = (calls.start, calls.end, *calls.function, *calls.parameter)
        self.name_end = re.escape(calls.function[0].partition("}")[2][:1]) or r"[\s<]"
        # What may follow the function's name, or a value.
        following = (calls.parameter[0].partition("{")[0], calls.function[1], calls.end)
        self._following = tuple(filter(None, following))

        function = _opening_pattern(calls.function[0]) if self._head else _BARE_NAME
        tags = filter(None, (calls.parameter[0], calls.json_parameter))
        parameter = "|".join(map(_opening_pattern, tags))
        value_end = re.escape(calls.parameter[1].strip())
        opening, *closings = map(re.escape, self._following)
        self._function = re.compile(rf"{function}\s*")
        self._parameter = re.compile(parameter)
        self._unclosed = re.compile(rf"\n{opening}")
        self._value_end = re.compile(rf"{value_end}\s*(?={'|'.join([opening, *closings[:-1]])}|\Z)")
        self._closings = re.compile("|".join(closings))

    def is_in(self, template: str) -> bool:
        # A template may put a tag together from its tokens.
        words = re.findall(r"\w+=?", (self._head or self._following[0]) + self.starts[0])
        return all(word in template for word in words)

    def untagged_start(self, wanted: Wanted) -> str:
        return self._head if wanted.answer is None else ""

    def untagged_heads(self, tools: Mapping[str, Tool]) -> tuple[str, ...]:
        heads = (self._calls.function[0].format(name=name) for name in tools)
        return tuple(compact(head + tag) for head in heads for tag in self._following)

    def find_end(self, body: str, scan: Scan) -> int | Scan:
        """A closing tag counts only where a value has ended. A missing one is forgiven."""
        value_end, function_end = self._calls.parameter[1].strip(), self._calls.function[1]
        for hit in self._closings.finditer(body, scan.position):
            before = body[: hit.start()].strip()
            is_whole = before.endswith(value_end) or self._function.fullmatch(before)
            is_closed = bool(function_end) and before.endswith(function_end)
            if hit[0] == function_end:
                if is_whole:
                    return hit.end()
            elif is_whole or is_closed or not self._function.match(before):
                return hit.start()
        return Scan(max(0, len(body) - max(len(function_end), len(self.end))))

    def is_in_value(self, body: str, scan: Scan) -> bool:
        return self._parameter.search(body) is not None

    def _value(self, opening: re.Match[str], text: str, fitter: Fitter) -> object:
        calls = self._calls
        text = text.removeprefix("\n") if calls.parameter[0].endswith("\n") else text
        text = text.removesuffix("\n") if calls.parameter[1].startswith("\n") else text
        if calls.json_parameter is None:
            return fitter.bare_value(text, opening[1].strip())
        if opening[1] is not None:
            return text
        return from_json_or_python(text) if text.strip() else None

    def _arguments(self, raw: str, position: int, tool: Tool | None) -> Json | None:
        arguments, fitter = {}, fitter_for(tool)
        while opening := self._parameter.match(raw, position):
            if (closing := self._value_end.search(raw, opening.end())) is None:
                return None
            text = raw[opening.end() : closing.start()]
            if self._unclosed.search(text):
                return None
            name = opening[opening.lastindex or 0].strip()
            try:
                arguments[name] = self._value(opening, text, fitter)
            except (ValueError, RecursionError):
                return None
            position = closing.end()
        return arguments if raw[position:] in ("", self._calls.function[1]) else None

    def closed(self, body: str) -> Closed:
        if not (openings := list(self._parameter.finditer(body))):
            head = self._function.match(body)
            return Closed(head[0] if head else "", "")
        first, value_end = openings[-1].end(), self._calls.parameter[1].strip()
        end = partial_match(body, [value_end])
        if (closing := body.rfind(value_end, first)) >= 0:
            after = body[closing + len(value_end) :].lstrip()
            if any(tag.startswith(after) or after.startswith(tag) for tag in self._following):
                end = closing
        if end - first <= _SHORTEST_STREAMED_VALUE:
            return Closed(body[: openings[-1].start()].rstrip(), "")
        return Closed(body[:end], value_end, in_string=True)

    def read(self, raw: str, tools: Mapping[str, Tool]) -> list[Call]:
        if (function := self._function.match(raw)) is None:
            return [Call("", None, raw)]
        name = function[1].strip()
        arguments = self._arguments(raw, function.end(), tools.get(name))
        return [checked_call(name, arguments, raw, tools)]

    def write(self, functions: Sequence[Json]) -> str:
        raise ValueError("the chat template does not write tool calls")

    def grammar(self, lark: Lark, wanted: Wanted) -> str:
        calls, functions = self._calls, _Functions(lark, self._calls)
        call = lark.rule(either(map(functions.of, wanted.tools.values())))
        start, end = (f"/{escaped(tag)}/" for tag in (calls.start, calls.end))
        lead = lark.literal(calls.lead) if wanted.answer is not None else ""
        if calls.function[1]:
            more = f"(/{GAP}/ {call})*" * (not wanted.one_call)
            opening = f"({start} /{GAP}/)" + "?" * bool(self.untagged_start(wanted))
            block = lark.rule(f"{opening} {call} {more} /{GAP}/ {end}")
        else:  # the call's own rule takes the end tag
            block = lark.rule(f"{lark.literal(calls.start)} /{GAP}/ {call}")
        return f"{lead} {block}" + f" (/{GAP}/ {block})*" * (not wanted.one_call)


class _Functions:
    """Writes the rules for calls. Parameters come in any order, and the required ones all come.

    A bare string is one terminal with the tags that end it, up to the next parameter's name.
    """

    def __init__(self, lark: Lark, calls: TaggedCalls) -> None:
        self._lark = lark
        self._calls = calls
        opening, closing = calls.parameter
        self._next = escaped(opening.partition("{")[0])
        self._value_end = escaped(closing.strip())
        self._function_end = escaped(calls.function[1] or calls.end)
        end = escaped(calls.end)
        self._ends = [
            rf"{self._value_end}\s*{any_of([self._next, self._function_end, end])}",
            *[rf"{self._function_end}\s*{end}"] * bool(calls.function[1]),
            rf"\n{self._next}",
        ]
        # With a required parameter still to come, the usual closing tag must lead to it.
        self._usual_end = escaped(f"{closing}\n{opening[0]}")

    def _text_then(self, following: str, *more_ends: str) -> str:
        text = f"(/(?s:.*)/ & ~/(?s:.*){any_of([*self._ends, *more_ends])}(?s:.*)/)"
        return self._lark.terminal(f"{text} /{self._value_end}{GAP}{following}/")

    def _values(
        self, grammar: JsonGrammar, name: str, schema: object, *, is_optional: bool
    ) -> Iterator[tuple[str, bool]]:
        """Each way to write a parameter from its name on, and whether a bare string follows."""
        calls, options = self._calls, grammar.schemas.alternatives(schema)
        as_text, as_json = (
            escaped(name) + spaced(tag.partition("}")[2].strip())
            for tag in (calls.parameter[0], calls.json_parameter or calls.parameter[0])
        )
        newline = r"\n?" if calls.parameter[0].endswith("\n") else ""
        strings = [each for each in options if each["type"] == "string"]
        if any("enum" not in each for each in strings):
            yield f"/{as_text}/", True
            if calls.json_parameter is None:
                return  # any other value is such text too
        elif choices := [escaped(choice) for each in strings for choice in each["enum"]]:
            choice = f"{as_text}{newline}{any_of(choices)}{newline}{self._value_end}"
            yield f"/{choice}/", False
        others = [each for each in options if calls.json_parameter or each not in strings]
        values = [grammar.option(each) for each in others]
        may_be_empty = not strings and (is_optional or "null" in grammar.schemas.types(schema))
        if values:
            value = either(values) + "?" * may_be_empty
            yield f"/{as_json}{GAP}/ {value} /{GAP}{self._value_end}/", False

    def _parameters(self, grammar: JsonGrammar, option: Json) -> str:
        """All that follows the tag that names the function."""
        lark, listed, required = self._lark, properties_of(option), required_of(option)
        listed = {name: each for name, each in listed.items() if grammar.schemas.alternatives(each)}
        others = option.get("additionalProperties", True)
        order = AnyOrder(listed, required, has_others=others is not False)
        named, text, after = lark.new_name(), lark.new_name(), lark.new_name()
        choices = [
            f"{value} {order.then(number, text if is_text else after)}"
            for number, name in enumerate(order.names)
            for value, is_text in self._values(
                grammar, name, listed[name], is_optional=name not in required
            )
        ]
        if others is not False:
            taken = any_of(map(escaped, listed))
            name = lark.terminal(rf"/[^<>\x22\s]+/ & ~/{taken}/")
            for value, is_text in self._values(grammar, "", others, is_optional=True):
                choices.append(f"{name} {value} {text if is_text else after}::_")
        closing = f"/{GAP}{self._function_end}/"
        if not choices:
            return closing
        lark.define(f"{named}::_", *choices)
        lark.define(
            f"{after}::_",
            f"/{GAP}{self._next}/ {named}::_ %if {order.has_more}",
            f"{closing} %if {order.is_complete}",
        )
        is_complete, strictly = order.is_complete, self._text_then(self._next, self._usual_end)
        lark.define(
            f"{text}::_",
            f"{strictly} {named}::_ %if not({is_complete})",
            f"{self._text_then(self._next)} {named}::_ %if and({is_complete}, {order.has_more})",
            f"{self._text_then(self._function_end)} %if {is_complete}",
        )
        return f"{after}::0x0"

    def of(self, tool: Tool) -> str:
        grammar = JsonGrammar(self._lark, tool.parameters, Dialect.PYTHON)
        head = escaped(self._calls.function[0].format(name=tool.name))
        return (
            f"/{head}/ {either(self._parameters(grammar, each) for each in grammar.parameters())}"
        )

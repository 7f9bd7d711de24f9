"""Calls that are JSON objects with a name and arguments."""

import re
from collections.abc import Mapping, Sequence

from moe_sdk._base.json_values import Json, from_json, object_from_json, to_json
from moe_sdk._text.markup.lark import Lark, arguments, either
from moe_sdk._text.markup.protocol import Call, Scan, Wanted
from moe_sdk._text.tools import Tool
from moe_sdk.ir import JsonCalls

_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"'\\]*)["']""")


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

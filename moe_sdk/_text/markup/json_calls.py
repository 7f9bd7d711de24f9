"""Tool calls that are written as JSON objects with a name and arguments."""

import re
from collections.abc import Mapping, Sequence

from moe_sdk._base.json_values import Json, from_json, object_from_json, to_json
from moe_sdk._text.markup.calls import GAP, Scan, checked_call
from moe_sdk._text.markup.json_grammar import COLON, COMMA, Dialect, JsonGrammar, braced, bracketed
from moe_sdk._text.markup.lark import Lark, either
from moe_sdk._text.markup.protocol import Call, Wanted
from moe_sdk._text.partial_json import Closed, closed_json
from moe_sdk._text.schemas import required_of
from moe_sdk._text.tools import Tool
from moe_sdk.ir import JsonCalls

_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"'\\]*)["']""")
_ARGUMENT_KEYS = ("arguments", "parameters")


def _call(item: object, raw: str, tools: Mapping[str, Tool]) -> Call:
    if isinstance(item, dict) and isinstance(item.get("function"), dict):
        item = item["function"]
    if not isinstance(item, dict) or not isinstance(item.get("name"), str):
        named = _NAME.search(raw)
        return Call(named[1] if named else "", None, raw)
    given = item.get("arguments", item.get("parameters", {} if len(item) == 1 else None))
    given = object_from_json(given) if isinstance(given, str) else given
    return checked_call(item["name"], given if isinstance(given, dict) else None, raw, tools)


class JsonForm:
    heads: tuple[str, ...] = ('{"', '[{"', "{'", "[{'")
    name_end = '"'

    def __init__(self, calls: JsonCalls) -> None:
        self.starts: tuple[str, ...] = (calls.start, *calls.other_starts)
        self.end = calls.end or ""
        self.tags: tuple[str, ...] = (calls.start, self.end)
        self.takes_one_call = self._is_bare = calls.bare
        self.needs_end_if_untagged = not calls.bare
        end = f"|{re.escape(self.end)}" if self.end else ""
        self._landmarks = re.compile(r'\\[\\"]|["{}\[\]]' + end)

    def is_in(self, template: str) -> bool:
        return ("'\"parameters\": '" if self._is_bare else self.starts[0]) in template

    def untagged_start(self, wanted: Wanted) -> str:
        return "{" if self._is_bare or (self.end and wanted.answer is None) else ""

    def untagged_heads(self, tools: Mapping[str, Tool]) -> tuple[str, ...]:
        return tuple(
            f'{{{kind}"name":"{name}","{key}"'
            for name in tools
            for key in _ARGUMENT_KEYS
            for kind in ("", '"type":"function",')
        )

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

    def is_in_value(self, body: str, scan: Scan) -> bool:
        return scan.in_string

    def closed(self, body: str) -> Closed:
        return closed_json(body)

    def read(self, raw: str, tools: Mapping[str, Tool]) -> list[Call]:
        if self.end:
            raw = raw.removesuffix(self.end).rstrip()
        try:
            value = from_json(raw)
        except ValueError:
            value = None
        if isinstance(value, list):
            return [_call(item, raw if len(value) == 1 else to_json(item), tools) for item in value]
        return [_call(value, raw, tools)]

    def write(self, functions: Sequence[Json]) -> str:
        if not self.end:
            return self.starts[0] + to_json(functions)
        return "\n".join(f"{self.starts[0]}\n{to_json(each)}\n{self.end}" for each in functions)

    def grammar(self, lark: Lark, wanted: Wanted) -> str:
        usual, others = [], []
        kind = rf'("\"type\"" {COLON} "\"function\"" {COMMA})?'
        for tool in wanted.tools.values():
            grammar = JsonGrammar(lark, tool.parameters, Dialect.CALL)
            name = rf'"\"name\"" {COLON} "\"{tool.name}\""'
            arguments = f"{grammar.names(list(_ARGUMENT_KEYS))} {COLON} {grammar.arguments()}"
            usual.append(f"{name} {COMMA} {arguments}")
            others.append(f"{arguments} {COMMA} {name}")
            others += [name] * any(not required_of(each) for each in grammar.parameters())
        named_first = lark.rule(braced(f"{kind} {either(usual)}"))
        call = lark.rule(either([named_first, braced(either(others))]))
        more = "" if wanted.one_call else f"({COMMA} {call})*"
        start, end = either(map(lark.literal, self.starts)), lark.literal(self.end)
        blocks = [f"{start} /{GAP}/ {either([call, bracketed(f'{call} {more}')])}"]
        blocks += [named_first] * bool(self.untagged_start(wanted))
        block = lark.rule(either(blocks) + f" /{GAP}/ {end}" * bool(end))
        if wanted.one_call or not (self.end or self._is_bare):
            return block
        return f"{block} (/{GAP}{f';?{GAP}' * self._is_bare}/ {block})*"

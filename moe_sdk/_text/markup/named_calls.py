"""Tool calls that are written as a name, and then an object with the arguments.

The object is JSON, or has bare keys and a token for its quote. That is respelled as JSON.
"""

import re
from collections.abc import Mapping, Sequence

from moe_sdk._base.json_values import Json, object_from_json, to_json
from moe_sdk._text.markup.calls import GAP, Scan, checked_call, compact, spaced, spaced_pattern
from moe_sdk._text.markup.json_grammar import Dialect, JsonGrammar
from moe_sdk._text.markup.lark import Lark, either
from moe_sdk._text.markup.protocol import Call, Wanted, partial_match
from moe_sdk._text.markup.spellings import escaped
from moe_sdk._text.partial_json import Closed, closed_json
from moe_sdk._text.tools import Tool
from moe_sdk.ir import NamedCalls

_NAME = r"[\w.:/-]{1,128}?"
_ID = "[0-9A-Za-z]{1,32}"
# Templates print these values as Python does.
_WORDS = {"None": "null", "True": "true", "False": "false"}


def _as_json(hit: re.Match[str]) -> str:
    if (text := hit["string"]) is not None:
        return to_json(text) if hit["closed"] else to_json(text)[:-1]
    return to_json(hit["key"].strip()) if hit["key"] else _WORDS.get(hit[0], hit[0])


class NamedForm:
    needs_end_if_untagged = False
    takes_one_call = False
    name_end = ""

    def __init__(self, calls: NamedCalls) -> None:
        self._calls = calls
        self.starts: tuple[str, ...] = (calls.start,)
        self.end = calls.end
        self.tags: tuple[str, ...] = (calls.start, calls.end, *calls.function, calls.quote or "")
        self._before, _, rest = calls.function[0].partition("{name}")
        # Models also leave the id out, with the text before it.
        self._before_id, _, after = rest.rpartition("{id}")
        self._after = after.strip()
        self.heads: tuple[str, ...] = (compact(self._before),) if self._before else ()

        before, before_id, after = map(spaced_pattern, (self._before, self._before_id, self._after))
        # They leave out the words between a tag and the name too.
        tag, is_tagged, words = self._before.rpartition(">")
        if is_tagged and words.strip():
            before = rf"{spaced_pattern(tag)}>\s*+(?:{spaced_pattern(words)})?+"
        call_id = f"(?:{before_id}{_ID})?" if before_id else ""
        self._head = re.compile(rf"{before}\s*+(({_NAME}){call_id})\s*+{after}\s*+(?={{)")
        self._name = re.compile(rf"{before}\s*([\w./-]*)")
        self._closer = compact(calls.function[1])
        self._closing = re.compile(r"\s*+" + spaced_pattern(calls.function[1].strip()))
        self._quote = calls.quote or '"'
        quote = re.escape(self._quote)
        self._ends = tuple(filter(None, (self._closer, self.end)))
        escapes = [] if calls.quote else [r'\\[\\"]']
        self._landmarks = re.compile(
            "|".join([*escapes, quote, *map(re.escape, self._ends), "[{}]"])
        )
        self._pieces = re.compile(
            rf'{quote}(?P<string>.*?)(?:(?P<closed>{quote})|\Z)|"(?:[^"\\]|\\.)*+"?'
            rf'|(?<=[{{,])(?P<key>(?:(?!{quote})[^:,{{}}\[\]"])++)(?=:)|{"|".join(_WORDS)}',
            re.DOTALL,
        )

    def is_in(self, template: str) -> bool:
        return self.starts[0] in template and self._after in template

    def untagged_start(self, wanted: Wanted) -> str:
        return ""

    def untagged_heads(self, tools: Mapping[str, Tool]) -> tuple[str, ...]:
        following = filter(None, (self._before_id, self._after + "{"))
        return tuple(compact(self._before + name + text) for text in following for name in tools)

    def find_end(self, body: str, scan: Scan) -> int | Scan:
        """A call ends with the text after its object. If that is missing, it is forgiven."""
        position, depth, in_string = scan.position, scan.depth, scan.in_string
        for hit in self._landmarks.finditer(body, position):
            position = hit.end()
            if hit[0] == self._quote:
                in_string = not in_string
            elif in_string:
                continue
            elif hit[0] in self._ends:
                return hit.start() if hit[0] == self.end else position
            elif hit[0] == "{":
                depth += 1
            elif hit[0] == "}" and (depth := depth - 1) <= 0:
                if not self._closer:
                    return position
                if closing := self._closing.match(body, position):
                    return closing.end()
                may_close = self._closer.startswith(compact(body[position:]))
                return Scan(hit.start(), 1) if may_close else position
        # The last characters may be the start of a landmark.
        longest = max(map(len, (self._quote, *self._ends)))
        return Scan(max(position, len(body) - longest), depth, in_string)

    def is_in_value(self, body: str, scan: Scan) -> bool:
        return scan.in_string

    def _json(self, text: str) -> str:
        return self._pieces.sub(_as_json, text) if self._calls.quote else text

    def closed(self, body: str) -> Closed:
        if (head := self._head.match(body)) is None:
            return Closed("", "")
        end = partial_match(body, [self._quote]) if self._calls.quote else None
        closed = closed_json(self._json(body[head.end() : end]))
        return Closed(head[0] + closed.text, closed.closers, closed.in_string)

    def read(self, raw: str, tools: Mapping[str, Tool]) -> list[Call]:
        if (head := self._head.match(raw)) is None:
            named = self._name.match(raw)
            return [Call(named[1] if named else "", None, raw)]
        # What looks like an id may be the end of a name.
        name = head[1] if head[1] in tools and head[2] not in tools else head[2]
        text, brace, rest = raw[head.end() :].rpartition("}")
        is_whole = self._closer.startswith(compact(rest))
        arguments = object_from_json(self._json(text + brace)) if is_whole else None
        return [checked_call(name, arguments, raw, tools)]

    def write(self, functions: Sequence[Json]) -> str:
        raise ValueError("the chat template does not write tool calls")

    def _call(self, lark: Lark, tool: Tool) -> str:
        quote = self._calls.quote
        grammar = JsonGrammar(
            lark, tool.parameters, Dialect.PYTHON if quote else Dialect.CALL, quote
        )
        call_id = f"(?:{spaced(self._before_id)}{_ID})?" if self._before_id else ""
        head = spaced(self._before) + escaped(tool.name) + call_id
        head += (GAP + spaced(self._after)) * bool(self._after)
        return f"/{GAP}{head}{GAP}/ {grammar.arguments()}"

    def grammar(self, lark: Lark, wanted: Wanted) -> str:
        call = lark.rule(either(self._call(lark, tool) for tool in wanted.tools.values()))
        if self._closer:
            call = f"({call} /{GAP}{spaced(self._calls.function[1].strip())}/)"
            call += "+" * (not wanted.one_call)
        end = f"/{GAP}{escaped(self.end)}/" if self.end else ""
        block = lark.rule(f"{lark.literal(self.starts[0])} {call} {end}")
        return block + f" (/{GAP}/ {block})*" * (not wanted.one_call)

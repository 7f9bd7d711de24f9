"""Writes grammars in llguidance's dialect of Lark.

The lexer is greedy and never backtracks. So where several literals may come at one place, none may
be a prefix of another.
"""

import json
import logging
import re
from collections.abc import Iterable

from moe_sdk._base.json_values import Json
from moe_sdk._text.tokenizer import Tokenizer
from moe_sdk._text.tools import mapped, without

_log = logging.getLogger(__name__)

# Enough for indented JSON, and an end to a model that would write spaces for ever.
_WHITESPACE = r"[ \n\t]{1,24}"
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[bB1-9]")


def json_value(schema: Json, **options: bool) -> str:
    guidance = {"whitespace_pattern": _WHITESPACE, **options}
    return "%json " + json.dumps({"x-guidance": guidance} | schema)


def _enforceable(schema: Json) -> Json:
    pattern = schema.get("pattern")
    if isinstance(pattern, str) and _LOOKS_AROUND.search(pattern):
        _log.info("a pattern in a tool's schema looks around or back, and is not enforced")
        return without(schema, "pattern")
    return schema


def tool_value(schema: Json) -> str:
    """Tools often come from elsewhere, so what cannot be enforced is passed over."""
    return json_value(mapped(schema, _enforceable), lenient=True, coerce_one_of=True)


def arguments(parameters: Json) -> str:
    """A call names only the parameters that its tool has, if that lists any."""
    closed = {"additionalProperties": False} if "properties" in parameters else {}
    return tool_value(closed | parameters | {"type": "object"})


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


class Lark:
    def __init__(self, tokenizer: Tokenizer, stop_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._stop_tokens = stop_tokens
        self._rules: dict[tuple[str, str], str] = {}

    def rule(self, expression: str, attributes: str = "") -> str:
        """Defines a rule for the expression, once, and returns the rule's name."""
        return self._rules.setdefault((expression, attributes), f"r{len(self._rules)}")

    def _pieces(self, text: str) -> list[str]:
        pieces = re.split(f"({self._tokenizer._markup_pattern.pattern})", text)
        return [piece for piece in pieces if piece]

    def literal(self, text: str) -> str:
        ids = self._tokenizer._markup_ids
        return " ".join(
            f"<[{ids[piece]}]>" if piece in ids else json.dumps(piece, ensure_ascii=False)
            for piece in self._pieces(text)
        )

    def text_until(self, closing: str) -> str:
        """Any text, and then `closing`."""
        first, *rest = self._pieces(closing)
        if first in self._tokenizer._markup_ids:
            return f"{self.rule('/(?s:.+)/')}? {self.literal(closing)}"
        run = self.rule(f"/(?s:.*)/ {self.literal(first)}", "[lazy]")
        return f"{run}+ {self.literal(''.join(rest))}" if rest else run

    def tokens_but(self, tokens: Iterable[int]) -> str:
        """Any number of tokens, other than these and those that end a reply."""
        return f"<[^{','.join(map(str, sorted({*tokens, *self._stop_tokens})))}]>*"

    def source(self, start: str) -> str:
        rules = (f"{name}{flags}: {body}" for (body, flags), name in self._rules.items())
        return "\n".join([f"start: {start}", *rules])

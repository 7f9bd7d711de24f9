"""Writes grammars in llguidance's dialect of Lark.

The lexer is greedy and never backtracks: once a longer terminal has taken a byte, a shorter one
that ended before it is out.
"""

import json
import re
from collections.abc import Iterable, Sequence

from moe_sdk._text.tokenizer import Tokenizer

# A rule's parameter has this many bits.
MOST_TRACKED = 64

# A terminal counts no further than twice this. Masks near its end are the slowest.
_RUN = 256

_LARGE_COUNT = re.compile(r"(\d{2,9}),?\}")
_REPETITION = re.compile(r"[*+|]|(?<!\()\?|[\d,]\}")


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


class Lark:
    def __init__(self, tokenizer: Tokenizer, unfree: frozenset[int], marks: Iterable[str]) -> None:
        """`marks` spells the tokens that the markup's parser tells from text. `unfree` has the
        ids that free text never holds, such as those that end a reply."""
        self._tokenizer = tokenizer
        self._marks = re.compile(f"({'|'.join(map(re.escape, marks)) or '(?!)'})")
        self._unfree = unfree
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._count = 0
        self.counted = 0
        """How far the terminals count, all together."""
        self.costly_patterns: dict[str, str] = {}
        """By their rules, the users' patterns whose masks may cost more with every token."""

    def note_pattern(self, rule: str, pattern: str) -> None:
        """That takes a large count, and a second repetition to leave it open how far that is."""
        self.counted += sum(map(int, _LARGE_COUNT.findall(pattern)))
        if _LARGE_COUNT.search(pattern) and len(_REPETITION.findall(pattern)) > 1:
            self.costly_patterns[rule] = pattern

    def new_name(self, prefix: str = "r") -> str:
        """For a rule that is used before it is defined."""
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, *alternatives: str) -> str:
        self._lines.append(f"{name}: " + "\n  | ".join(alternatives))
        return name

    def rule(self, expression: str, prefix: str = "r") -> str:
        """Defines a rule for the expression, once, and returns the rule's name."""
        if (key := prefix + expression) not in self._names:
            self._names[key] = self.define(self.new_name(prefix), expression)
        return self._names[key]

    def terminal(self, expression: str) -> str:
        """As `rule`, for regular expressions, which may be joined by `&` and negated by `~`."""
        return self.rule(expression, "T")

    def repeated(self, unit: str, least: int, most: int | None, ends: str = "") -> str:
        """A regular expression for one character, from `least` to `most` times, between `ends`.

        The parser counts runs of it, since the lexer would take memory for every character.
        """
        self.counted += min(max(least, most or 0), 2 * _RUN)
        if max(least, most or 0) < 2 * _RUN:
            return self.terminal(f"/{ends}{unit}{{{least},{'' if most is None else most}}}{ends}/")

        def last(least: int, most: int | str) -> str:
            return self.terminal(f"/{unit}{{{least},{most}}}{ends}/")

        run, (runs, rest) = self.terminal(f"/{unit}{{{_RUN}}}/"), divmod(least, _RUN)
        more, over = divmod(most - runs * _RUN, _RUN) if most is not None else (0, "")
        tails = [last(rest, _RUN - 1 if more else over)]
        tails += [f"{run}{{1,{more - 1}}} {last(0, _RUN - 1)}"] * (more > 1)
        tails += [f"{run}{{{more},{more}}} {last(0, over)}"] * (more > 0)
        parts = [f"/{ends}/" * bool(ends), f"{run}{{{runs},{runs}}}" * bool(runs), either(tails)]
        return self.rule(" ".join(parts))

    def token(self, spelling: str) -> str:
        """An added token itself, and not the text that spells it."""
        return f"<[{self._tokenizer._markup_ids[spelling]}]>"

    def literal(self, text: str) -> str:
        """Text, with the marks that it spells."""
        return " ".join(
            self.token(piece) if number % 2 else json.dumps(piece, ensure_ascii=False)
            for number, piece in enumerate(self._marks.split(text))
            if piece
        )

    def tokens_but(self, tokens: Iterable[int]) -> str:
        """Any number of tokens, of free text, other than these."""
        return f"<[^{','.join(map(str, sorted({*tokens, *self._unfree})))}]>*"

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])


class AnyOrder:
    """Conditions for rules whose parameter has a bit for each member that was written.

    The required members come first. Optional ones past the last bit may come twice.
    """

    def __init__(self, names: Iterable[str], required: Sequence[str], *, has_others: bool) -> None:
        self.names = sorted(names, key=lambda name: name not in required)
        needed, count = sum(name in required for name in self.names), len(self.names)
        if needed > MOST_TRACKED:
            raise ValueError(f"an object has more than {MOST_TRACKED} required properties")
        self.is_complete = f"is_ones([0:{needed}])" if needed else "true"
        is_endless = has_others or count > MOST_TRACKED
        self.has_more = "true" if is_endless else f"not(is_ones([0:{count}]))"

    def then(self, number: int, rule: str) -> str:
        """What follows the member with this number, which `names` gives it."""
        if number >= MOST_TRACKED:
            return f"{rule}::_"
        return f"{rule}::set_bit({number}) %if bit_clear({number})"

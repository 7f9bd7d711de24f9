"""Regular expressions for every way in which JSON can spell a string or a number.

A model that is denied the spelling that it has begun writes another value: `"Zo\\u00eb"` becomes
`"Zo\\u001b"`. llguidance allows escapes only in part, and no exponent in a number with bounds.
"""

import bisect
import functools
import itertools
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

Ranges = Sequence[tuple[int, int]]
"""Code points, each range with both its ends."""

_ANY: Ranges = ((0, sys.maxunicode),)
_PLANE_0: Ranges = ((0, 0xD7FF), (0xE000, 0xFFFF))
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))
# What gives a pattern its structure, or else what stands for one character.
_PATTERN_PIECE = re.compile(
    r"\(\?(?:P?<\w+>|:)|\{\d+(?:,\d*)?\}|[()|*+?^$]"
    r"|(\[\^?\]?(?:\\.|[^\]\\])*\]|\\(?:x\w\w|u\w{4}|.)|.)",
    re.DOTALL,
)
_UNREAD_PATTERN = re.compile(r"\(\?(?!:|P?<\w)|\\[AbBZz1-9]|\[\[|\[:|&&|--|~~|\|\||[*+?}]\+")
_RUN = re.compile(
    r"\^?(\[\^?\]?(?:\\.|[^\]\\])*\]|\\[dDsSwW]|[.\w ])\{(\d{1,9})(?:,(\d{0,9}))?\}\$?"
)
_EXPONENTS = range(-330, 308)


def as_run(pattern: str) -> tuple[str, int, int | None] | None:
    """The class and the two counts of a pattern such as `[a-z]{10,9000}`."""
    if (match := _RUN.fullmatch(pattern)) is None:
        return None
    most = match[3] if match[3] is not None else match[2]
    counts = int(match[2]), int(most) if most else None
    return None if most and counts[0] > int(most) else (match[1], *counts)


def any_of(options: Iterable[str]) -> str:
    return f"(?:{'|'.join(options)})"


def escaped(text: str) -> str:
    """A regular expression for this text, which may stand between a grammar's slashes."""
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)


def _within(ranges: Ranges, bounds: Ranges) -> Ranges:
    pairs = ((max(a[0], b[0]), min(a[1], b[1])) for a in ranges for b in bounds)
    return [(low, high) for low, high in pairs if low <= high]


def _numerals(low: int, high: int, width: int, base: int = 16) -> str:
    """The numbers from `low` to `high`, written with exactly `width` digits."""
    if not width:
        return ""
    unit, options = base ** (width - 1), []
    for (first, last), group in itertools.groupby(
        range(low // unit, high // unit + 1),
        lambda digit: (max(low - digit * unit, 0), min(high - digit * unit, unit - 1)),
    ):
        digits = "".join(f"{digit:x}{digit:X}" if digit > 9 else str(digit) for digit in group)
        options.append(f"[{digits}]{_numerals(first, last, width - 1, base)}")
    return any_of(options)


def _surrogate_pairs(low: int, high: int) -> Iterator[str]:
    low, high = low - 0x10000, high - 0x10000
    for (first, last), group in itertools.groupby(
        range(low >> 10, (high >> 10) + 1),
        lambda lead: (max(low - (lead << 10), 0), min(high - (lead << 10), 0x3FF)),
    ):
        leads = list(group)
        lead = _numerals(0xD800 + leads[0], 0xD800 + leads[-1], 4)
        yield rf"\\u{lead}\\u{_numerals(0xDC00 + first, 0xDC00 + last, 4)}"


def _classes(ranges: Ranges) -> list[str]:
    """A class of these characters, if there are any."""
    return ["[" + "".join(f"\\x{{{a:x}}}-\\x{{{b:x}}}" for a, b in ranges) + "]"] * bool(ranges)


def _only(character: str) -> Ranges:
    return ((ord(character), ord(character)),)


@functools.lru_cache(256)
def _matched_by(atom: str) -> Ranges:
    """The characters that a class or an escape matches. In schemas, `\\d` and `\\w` are ASCII."""
    if len(atom) == 1 and atom != ".":
        return _only(atom)
    runs = re.compile(f"(?:{atom})++", re.ASCII)
    found: list[tuple[int, int]] = []
    for first in range(0, sys.maxunicode, 0x10000):  # a plane at a time, since this holds the GIL
        codes = np.arange(first, first + 0x10000, dtype="<u4")
        for run in runs.finditer(codes.tobytes().decode("utf-32-le", "surrogatepass")):
            low, high = first + run.start(), first + run.end() - 1
            found.append((found.pop()[0] if found and found[-1][1] == low - 1 else low, high))
    return tuple(found)


@dataclass(frozen=True, slots=True)
class Strings:
    """Strings between one kind of quotes. Each method's expression includes the quotes."""

    quote: str = '"'
    has_raw_controls: bool = False
    """Whether newlines and the like may stand unescaped, as models write them in calls."""
    has_python_escapes: bool = False

    def _character(self, ranges: Ranges) -> str:
        quote, backslash = ord(self.quote), ord("\\")
        first = 0 if self.has_raw_controls else ord(" ")
        raw = (first, quote - 1), (quote + 1, backslash - 1), (backslash + 1, 0xD7FF)
        options = _classes(_within(ranges, (*raw, (0xE000, sys.maxunicode))))
        short = _SHORT_ESCAPES | ({"'": "'"} if self.has_python_escapes else {})
        for character, letter in short.items():
            options += [rf"\\{escaped(letter)}"] * bool(_within(ranges, _only(character)))
        options += [rf"\\u{_numerals(*each, 4)}" for each in _within(ranges, _PLANE_0)]
        if self.has_python_escapes:
            options += [rf"\\x{_numerals(*each, 2)}" for each in _within(ranges, [(0, 0xFF)])]
        for low, high in _within(ranges, [(0x10000, sys.maxunicode)]):
            options += _surrogate_pairs(low, high)
            options += [rf"\\U{_numerals(low, high, 8)}"] * self.has_python_escapes
        return any_of(options)

    def _quoted(self, inner: str) -> str:
        return f"{self.quote}{inner}{self.quote}"

    def character(self, atom: str | None) -> str:
        """One character that a class matches, or any. It has no quotes."""
        return self._character(_ANY if atom is None else _matched_by(atom))

    def of_length(self, least: int = 0, most: int | None = None) -> str:
        return self._quoted(f"{self._character(_ANY)}{{{least},{'' if most is None else most}}}")

    def exactly(self, text: str) -> str:
        """No writer escapes a letter of ASCII, and a model writes a name best when it is forced."""
        return self._quoted(re.sub(r"(?a)\W", lambda hit: self._character(_only(hit[0])), text))

    def matching(self, pattern: str) -> str | None:
        """Strings in which `pattern` is found. None for a pattern that needs more than this."""
        pieces = list(_PATTERN_PIECE.finditer(pattern))
        marks = [piece[0] for piece in pieces]
        is_start, is_end = marks[:1] == ["^"], marks[-1:] == ["$"]
        inner = marks[is_start : len(marks) - is_end]
        depths = itertools.accumulate((mark[0] == "(") - (mark == ")") for mark in inner)
        branches = any(mark == "|" and not depth for mark, depth in zip(inner, depths, strict=True))
        if branches or {"^", "$"} & set(inner) or _UNREAD_PATTERN.search(pattern):
            return None
        try:
            re.compile(pattern)
            spelled = [
                self._character(_matched_by(piece[1])) if piece[1] else piece[0]
                for piece in pieces[is_start : len(pieces) - is_end]
            ]
        except (re.error, OverflowError):
            return None
        before, after = ("" if each else self._character(_ANY) + "*" for each in (is_start, is_end))
        return self._quoted(before + "".join(spelled) + after)


class RawStrings(Strings):
    """Strings without escapes. `quote` is a regular expression, which they may still hold."""

    def _character(self, ranges: Ranges) -> str:
        return any_of(_classes(_within(ranges, ((0, 0xD7FF), (0xE000, sys.maxunicode)))))


def _scaled(digit: int, exponent: int) -> float:
    return float(f"{digit}e{exponent}")


def _exponents(low: int, high: int) -> str:
    options = []
    for sign, first, last in ((r"\+?", low, high), ("-", -high, -low)):
        for width in (1, 2, 3):
            for each in _within([(first, last)], [(0, 10**width - 1)]):
                options.append(f"{sign}0*{_numerals(*each, width, 10)}")
    return f"[eE]{any_of(options)}"


@functools.lru_cache(256)
def with_exponent(least: float, most: float, *, whole: bool) -> str | None:
    """Numbers such as `5e-4` and `2.5E+3` from `least` to `most`. None if there are none."""
    powers, options = range(16) if whole else _EXPONENTS, []
    for sign, low, high in (("", least, most), ("-", -most, -least)):
        for digit, spread in itertools.product(range(1, 10), (0,) if whole else (0, 1)):
            first = bisect.bisect_left(powers, low, key=functools.partial(_scaled, digit))
            end = bisect.bisect_right(powers, high, key=functools.partial(_scaled, digit + spread))
            if first < end and high > 0:
                fraction = r"\.[0-9]+" if spread else r"(?:\.0+)?"
                exponent = _exponents(powers[first], powers[end - 1])
                options.append(f"{sign}{digit}{fraction}{exponent}")
    return any_of(options) if options else None


def inclusive_bounds(schema: dict[str, float]) -> tuple[float, float]:
    least = math.nextafter(schema.get("exclusiveMinimum", -math.inf), math.inf)
    most = math.nextafter(schema.get("exclusiveMaximum", math.inf), -math.inf)
    return max(least, schema.get("minimum", least)), min(most, schema.get("maximum", most))

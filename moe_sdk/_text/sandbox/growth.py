"""Checks, before they run, the operations whose result or time can dwarf their arguments.

Any other is at most a few times the size of what it is given, so it is enough to measure it after.
Filters and methods of one name take their arguments alike, and share a check.
"""

import re
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any

from jinja2.sandbox import SandboxedEnvironment, SandboxedFormatter

from moe_sdk._text.sandbox.meter import ITEM, Meter

_Check = Callable[[Meter, Any, Sequence[Any]], None]

_DIGITS = re.compile("[0-9]+")
_PRINTF_FIELD = re.compile(r"%%|%[-#0 +]*([0-9*]*\.?[0-9*]*)")
_LONGEST_FLOAT = 320
_LONGEST_TIME_FIELD = 256  # times its format, after which Python gives up


def _widths(digits: Sequence[str]) -> int:
    return sum(int(each.lstrip("0")[:19] or 0) for each in digits)


def _width(meter: Meter, arguments: Sequence[Any]) -> int:
    return sum(abs(each) if isinstance(each, int) else meter.size(each) for each in arguments)


def _count(subject: object) -> int:
    return len(subject) if isinstance(subject, Sized) else 0


def _padded(meter: Meter, subject: object, arguments: Sequence[Any]) -> None:
    meter.expect(_width(meter, arguments))


def _grouped(meter: Meter, subject: object, arguments: Sequence[Any]) -> None:
    meter.expect(_width(meter, arguments) * meter.total(arguments))
    meter.step(_width(meter, arguments) + _count(subject))


def _rounded(meter: Meter, subject: object, arguments: Sequence[Any]) -> None:
    meter.expect_bits(_width(meter, arguments))  # it raises ten to that power


def _indented(meter: Meter, subject: object, arguments: Sequence[Any]) -> None:
    text = str(subject)
    meter.expect((len(text.splitlines()) + text.count("\t") + 1) * _width(meter, arguments))


def _replaced(meter: Meter, subject: object, arguments: Sequence[Any]) -> None:
    if len(arguments) >= 2:
        meter.expect(str(subject).count(str(arguments[0])) * len(str(arguments[1])))


def _for_each_item(meter: Meter, subject: object, arguments: Sequence[Any]) -> None:
    """The arguments may be a path of attributes to follow, or what to compare with."""
    meter.step(_count(subject) * (1 + meter.total(arguments)))


def _joined(meter: Meter, subject: object, arguments: Sequence[Any]) -> None:
    meter.expect(_count(subject) * sum(map(meter.size, arguments)))
    _for_each_item(meter, subject, arguments)


def _summed(meter: Meter, subject: object, arguments: Sequence[Any]) -> None:
    _for_each_item(meter, subject, arguments)
    if any(isinstance(each, list | tuple) for each in arguments):  # each item copies the rest
        meter.scan(_count(subject) * meter.size(subject))


def _searched(meter: Meter, subject: object, arguments: Sequence[Any]) -> None:
    meter.scan(meter.size(subject) * sum(map(meter.size, arguments)) // ITEM)


def _laid_out(meter: Meter, subject: object, arguments: Sequence[Any]) -> None:
    size = meter.size(subject)
    meter.step(size * (1 + meter.total(arguments)))
    meter.scan(size * size // ITEM)


def _dated(meter: Meter, subject: object, arguments: Sequence[Any]) -> None:
    meter.expect(_LONGEST_TIME_FIELD * meter.total(arguments))


def _printf(meter: Meter, subject: object, arguments: Sequence[Any]) -> None:
    text = str(subject)
    if "%(" in text:  # a value can be used again and again, and a name can hide a width
        fields, repeated = [text], meter.total(arguments)
    else:
        fields, repeated = _PRINTF_FIELD.findall(text), 0
    size = _widths([each for field in fields for each in _DIGITS.findall(field)])
    if any("*" in field for field in fields):
        size += _width(meter, arguments)
    meter.step(len(fields))
    meter.expect(size + text.count("%") * repeated + len(arguments) * _LONGEST_FLOAT)


def _remainder(meter: Meter, subject: object, arguments: Sequence[Any]) -> None:
    if isinstance(subject, str):
        values = arguments[0] if arguments and isinstance(arguments[0], tuple) else arguments
        _printf(meter, subject, values)


def _product(meter: Meter, subject: object, arguments: Sequence[Any]) -> None:
    for times, repeated in ((subject, arguments[0]), (arguments[0], subject)):
        if isinstance(times, int) and isinstance(repeated, Sized):
            meter.expect(times * meter.size(repeated))


def _power(meter: Meter, subject: object, arguments: Sequence[Any]) -> None:
    if isinstance(subject, int) and isinstance(arguments[0], int):
        meter.expect_bits(max(0, subject.bit_length() - 1) * arguments[0])


class _TrialFormatter(SandboxedFormatter):
    """The widths of `str.format` can be values themselves, so it is tried a field at a time."""

    def __init__(self, environment: SandboxedEnvironment, meter: Meter) -> None:
        super().__init__(environment)
        self._meter = meter
        self._size = 0

    def format_field(self, value: Any, format_spec: str) -> Any:
        self._size += self._meter.size(value) + _widths(re.findall(r"\d+", format_spec))
        self._meter.expect(self._size)
        self._meter.step(ITEM)
        return super().format_field(value, format_spec)


def check_format(
    environment: SandboxedEnvironment,
    meter: Meter,
    text: str,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
) -> None:
    meter.step(len(text))
    _TrialFormatter(environment, meter).vformat(text, arguments, keywords)


CHECKS: dict[str, _Check] = {
    name: check
    for check, names in {
        _padded: "center ljust rjust zfill",
        _grouped: "batch slice",
        _rounded: "round",
        _indented: "indent expandtabs",
        _replaced: "replace",
        _for_each_item: "map select reject selectattr rejectattr sort unique groupby min max",
        _joined: "join",
        _summed: "sum",
        _searched: "trim strip lstrip rstrip rsplit rfind rindex rpartition",
        _laid_out: "pprint wordwrap urlize striptags",
        _dated: "strftime",
        _printf: "format",
        _remainder: "% odd even divisibleby",
        _product: "*",
        _power: "**",
    }.items()
    for name in names.split()
}

"""Counts the work and the memory of one rendering.

No value larger than its limit is ever kept, so comparing, hashing or printing one is bounded too.
Most operations give at most a few times what they take, and are measured afterwards. The others
have an entry in CHECKS, which runs first. A filter and a method of the same name share an entry.
"""

import re
import sys
from collections.abc import (
    Callable,
    ItemsView,
    Iterable,
    KeysView,
    Mapping,
    Sequence,
    Sized,
    ValuesView,
)
from pathlib import Path
from typing import Any, TypeVar

from jinja2.sandbox import SandboxedEnvironment, SandboxedFormatter

from moe_sdk._base import limits

_Value = TypeVar("_Value")

# Sizes are in characters, and an item of a list or a number counts as this many.
_ITEM = 8
_OBJECT = 64
_CHARACTERS_A_STEP = 64
_COLLECTIONS = (list, tuple, set, ItemsView, KeysView, ValuesView)

# What each character of the input adds to the limits. JSON can spell one with six.
_VALUE_GROWTH = 16
_HELD_GROWTH = 64
_STEP_GROWTH = 32
# Real templates look through the whole chat for each message, or copy all the output so far.
_STEPS_A_PAIR = 256
_COPIES_A_TURN = 64


def _references(entry: tuple[object, int]) -> int:
    return sys.getrefcount(entry[0])


_UNUSED = _references((object(), 0))


class Meter:
    def __init__(self, file: Path, variables: Mapping[str, Any]) -> None:
        self._file = file
        self._inputs: dict[int, int] = {}
        self._made: dict[int, tuple[object, int]] = {}
        self._held = self._written = self._steps = self._calls = 0
        size = self._measure_input(variables)
        turns = sum(len(value) for value in variables.values() if isinstance(value, list))
        self._most_size = limits.TEMPLATE_VALUE.most + _VALUE_GROWTH * size
        self._most_held = limits.TEMPLATE_HELD.most + _HELD_GROWTH * size
        self._most_steps = limits.TEMPLATE_STEPS.most + _STEP_GROWTH * size
        self._most_steps += turns * (
            _STEPS_A_PAIR * turns + _COPIES_A_TURN * size // _CHARACTERS_A_STEP
        )

    def _measure_input(self, value: object) -> int:
        """The inputs outlive the rendering, so their sizes are worked out once."""
        if isinstance(value, dict):
            items: Iterable[object] = (*value, *value.values())
        elif isinstance(value, list):
            items = value
        else:
            return len(value) if isinstance(value, str) else _ITEM
        size = 0
        for item in items:
            size += _ITEM + (len(item) if type(item) is str else self._measure_input(item))
        self._inputs[id(value)] = size
        return size

    def _exceeded(self, limit: limits.Limit, most: int) -> Exception:
        return limits.Limit(most, limit.unit).exceeded(self._file)

    def step(self, count: int) -> None:
        self._steps += count
        if self._steps > self._most_steps:
            raise self._exceeded(limits.TEMPLATE_STEPS, self._most_steps)

    def scan(self, characters: int) -> None:
        self.step(characters // _CHARACTERS_A_STEP)

    def expect(self, size: int) -> None:
        if size > self._most_size:
            raise self._exceeded(limits.TEMPLATE_VALUE, self._most_size)

    def expect_bits(self, bits: int) -> None:
        limits.TEMPLATE_INTEGER.check(self._file, bits)

    def size(self, value: object) -> int:
        if isinstance(value, str):
            return len(value)
        if isinstance(value, int):
            return _ITEM
        if (known := self._inputs.get(id(value))) is not None:
            return known
        if (entry := self._made.get(id(value))) is not None:
            return entry[1]
        if isinstance(value, range):
            return 2 * _ITEM * len(value)
        if isinstance(value, Mapping):
            size = self.total(value) + self.total(value.values())
        elif isinstance(value, _COLLECTIONS):
            size = self.total(value)
        else:
            return _ITEM
        # A surcharge for each level bounds nesting, and hashing a deep tuple overflows the C stack.
        return size + size // 16

    def total(self, values: Iterable[object]) -> int:
        size = count = 0
        for value in values:
            size += _ITEM + self.size(value)
            count += 1
            self.expect(size)
        self.step(count)
        return size

    def read(self, value: _Value) -> _Value:
        """Charges for a value that is about to be compared or hashed."""
        if type(value) is not int:
            self.step(self.size(value) // _CHARACTERS_A_STEP)
        return value

    def made(self, value: _Value, hidden_size: int = 0) -> _Value:
        """Charges for a new value. `hidden_size` is what a generator or the like keeps alive."""
        if type(value) is str:
            self.made_text(value)  # type: ignore[arg-type]
        elif isinstance(value, int):
            self.expect_bits(value.bit_length())
        elif id(value) not in self._made and id(value) not in self._inputs:
            size = self.size(value)
            if not isinstance(value, str | list | dict):
                size = max(size, hidden_size)
            self.expect(size)
            self.scan(size)
            self._made[id(value)] = (value, size)
            self._hold(size + _OBJECT)
        return value

    def made_text(self, text: str) -> str:
        """A faster `made` for strings, on which real templates spend most of their time."""
        size = len(text)
        if id(text) not in self._made:
            self._made[id(text)] = (text, size)
            self._steps += size // _CHARACTERS_A_STEP
            self._held += size + _OBJECT
        if size > self._most_size or self._steps > self._most_steps or self._held > self._most_held:
            self.expect(size)
            self.step(0)
            self._hold(0)
        return text

    def write(self, value: object) -> str:
        """All output counts as held, since the meter cannot see a macro's buffer being freed."""
        if not isinstance(value, str):
            self.expect(self.size(value))
            value = str(value)
        size = len(value) + _ITEM
        self._written += size
        self._hold(size)
        return value

    def _hold(self, size: int) -> None:
        self._held += size
        if self._held <= self._most_held:
            return
        # Most values are soon dropped. The newest go first, since they keep older ones alive.
        self.step(len(self._made))
        for key in reversed(list(self._made)):
            if _references(self._made[key]) <= _UNUSED:
                del self._made[key]
        self._held = self._written + sum(entry[1] + _OBJECT for entry in self._made.values())
        if self._held > self._most_held:
            raise self._exceeded(limits.TEMPLATE_HELD, self._most_held)

    def enter(self) -> None:
        self._calls += 1
        limits.TEMPLATE_CALLS.check(self._file, self._calls)

    def leave(self) -> None:
        self._calls -= 1


_Check = Callable[[Meter, Any, Sequence[Any]], None]

_DIGITS = re.compile("[0-9]+")
_PRINTF_FIELD = re.compile(r"%%|%[-#0 +]*([0-9*]*\.?[0-9*]*)")
_LONGEST_FLOAT = 320
_LONGEST_TIME_FIELD = 256  # strftime's output is at most this many times its format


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
    meter.expect_bits(_width(meter, arguments))  # `round` computes ten to that power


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
    meter.scan(meter.size(subject) * sum(map(meter.size, arguments)) // _ITEM)


def _laid_out(meter: Meter, subject: object, arguments: Sequence[Any]) -> None:
    size = meter.size(subject)
    meter.step(size * (1 + meter.total(arguments)))
    meter.scan(size * size // _ITEM)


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
        self._meter.step(_ITEM)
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

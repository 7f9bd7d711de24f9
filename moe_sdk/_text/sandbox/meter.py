"""Counts the work and the memory of one rendering. No value larger than its limit is ever kept,
so that comparing, hashing or printing any one of them is bounded too."""

import sys
from collections.abc import ItemsView, Iterable, KeysView, Mapping, ValuesView
from pathlib import Path
from typing import Any, TypeVar

from moe_sdk._base import limits

_Value = TypeVar("_Value")

# Sizes are in characters, and an item of a list or a number counts as this many.
ITEM = 8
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
        size = self._learn(variables)
        turns = sum(len(value) for value in variables.values() if isinstance(value, list))
        self._most_size = limits.TEMPLATE_VALUE.most + _VALUE_GROWTH * size
        self._most_held = limits.TEMPLATE_HELD.most + _HELD_GROWTH * size
        self._most_steps = limits.TEMPLATE_STEPS.most + _STEP_GROWTH * size
        self._most_steps += turns * (
            _STEPS_A_PAIR * turns + _COPIES_A_TURN * size // _CHARACTERS_A_STEP
        )

    def _learn(self, value: object) -> int:
        """The inputs outlive the rendering, so their sizes are worked out once."""
        if isinstance(value, dict):
            items: Iterable[object] = (*value, *value.values())
        elif isinstance(value, list):
            items = value
        else:
            return len(value) if isinstance(value, str) else ITEM
        size = 0
        for item in items:
            size += ITEM + (len(item) if type(item) is str else self._learn(item))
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
            return ITEM
        if (known := self._inputs.get(id(value))) is not None:
            return known
        if (entry := self._made.get(id(value))) is not None:
            return entry[1]
        if isinstance(value, range):
            return 2 * ITEM * len(value)
        if isinstance(value, Mapping):
            size = self.total(value) + self.total(value.values())
        elif isinstance(value, _COLLECTIONS):
            size = self.total(value)
        else:
            return ITEM
        # A surcharge for each level bounds nesting, and hashing a deep tuple overflows the C stack.
        return size + size // 16

    def total(self, values: Iterable[object]) -> int:
        size = count = 0
        for value in values:
            size += ITEM + self.size(value)
            count += 1
            self.expect(size)
        self.step(count)
        return size

    def read(self, value: _Value) -> _Value:
        """For one that is about to be compared or hashed."""
        if type(value) is not int:
            self.step(self.size(value) // _CHARACTERS_A_STEP)
        return value

    def made(self, value: _Value, hidden_size: int = 0) -> _Value:
        """`hidden_size` is what it keeps alive if it is opaque, as a generator is."""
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
        """As `made`, with no call unless a limit is near: most of a real template is this."""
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
        """Output may wait in a macro's buffer, where it cannot be seen to go, so it all counts."""
        if not isinstance(value, str):
            self.expect(self.size(value))
            value = str(value)
        size = len(value) + ITEM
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

"""Checks of the arguments that users pass, so that mistakes are reported at the call."""

import numbers
import os
import re
from array import array
from collections.abc import Collection, Iterable
from fractions import Fraction
from pathlib import Path
from typing import TypeAlias

import numpy as np

TokenArray: TypeAlias = "array[int]"

_LARGEST_INT32 = 2**31 - 1
_SIZE = re.compile(r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})\s*(?:([kmgt])(i?b?)|b?)", re.IGNORECASE)


def integer(name: str, value: object, least: int, most: int = _LARGEST_INT32) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return int(value)


def number(name: str, value: object, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    try:
        converted = float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large a number") from None
    if not least <= converted <= most:
        raise ValueError(f"{name} must be from {least:g} to {most:g}, not {value}")
    return converted


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False")
    return value


def choice(name: str, value: object, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} has a lone surrogate at index {error.start}") from None
    return value


def path_text(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not isinstance(given := os.fspath(value), str):
        raise TypeError(f"{name} must be a string or a path, not {type(value).__name__}")
    if not given:
        raise ValueError(f"{name} must not be empty")
    try:
        if b"\0" not in os.fsencode(given):
            return given
    except UnicodeEncodeError:
        pass
    raise ValueError(f"{name} must name a file, not {given!r}")


def expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path's own raises for unknown users


def path(name: str, value: object) -> Path:
    """The path is made absolute, since the working folder may change while a thread uses it."""
    return expanded(path_text(name, value)).absolute()


def callback(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")


def indices(name: str, values: object) -> list[int]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of indices, not {type(values).__name__}")
    checked = [integer(f"each of {name}", value, 0) for value in values]
    if not checked:
        raise ValueError(f"{name} must not be empty")
    return checked


def token_ids(name: str, values: object, vocabulary_size: int) -> TokenArray:
    if isinstance(values, str | bytes | bytearray) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence of token ids, not {type(values).__name__}")
    out_of_range = f"{name} must hold token ids from 0 to {vocabulary_size - 1}"
    try:
        ids = array("i", values.tolist() if isinstance(values, np.ndarray) else list(values))
    except TypeError:
        raise TypeError(f"{name} must hold only integers") from None
    except OverflowError:
        raise ValueError(out_of_range) from None
    if ids and np.frombuffer(ids, np.uint32).max() >= vocabulary_size:
        raise ValueError(out_of_range)
    return ids


def size(name: str, value: object, least: int = 1) -> int:
    """Bytes from a count or from text. G and GiB are powers of two, and GB is a power of ten."""
    if isinstance(value, str):
        match = _SIZE.fullmatch(value.strip())
        if match is None:
            raise ValueError(f"{name} must be a size such as '12GiB', not {value!r}")
        amount, prefix, suffix = match.groups("")
        base = 1000 if suffix.lower() == "b" else 1024
        value = int(Fraction(amount) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))
    return integer(name, value, least, 2**62)


class Sealed:
    """Refuses to take a public attribute that its class lacks, since nothing would read it."""

    def __setattr__(self, name: str, value: object) -> None:
        kind = type(self)
        is_ours = kind.__module__.partition(".")[0] == "moe_sdk"
        if is_ours and not name.startswith("_") and not hasattr(kind, name):
            members = vars(kind).items()
            known = [key for key, each in members if isinstance(each, property) and each.fset]
            hint = f"; these can be set: {', '.join(known)}" if known else ""
            raise AttributeError(f"a {kind.__name__} has no setting {name!r}{hint}")
        super().__setattr__(name, value)

"""What an adapter is, and the view of a checkpoint that it is given."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, Protocol, Self, TypeVar

from moe_sdk._base.errors import ModelFileError, UnsupportedModelError
from moe_sdk._base.json_values import whole
from moe_sdk.ir._heads import DraftHead
from moe_sdk.ir._model import ModelIR

_Item = TypeVar("_Item", int, float, bool, str)
_INFINITY = {"__float__": "Infinity"}  # as transformers writes it


class Config:
    """A checkpoint's settings and tensor shapes. No weights can be read through it.

    A getter raises ModelFileError, naming the file and the key, if the value has the wrong type,
    or is missing or null and has no default. GGUF keys come without their architecture's prefix.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        *,
        format: Literal["safetensors", "gguf"],
        file: str,
        shapes: Mapping[str, tuple[int, ...]],
    ) -> None:
        self._values = values
        self._file = file
        self.format = format
        self.shapes = shapes
        """The shape of each tensor, outermost dimension first in either format."""

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._values.get(key) is not None

    def __iter__(self) -> Iterator[str]:
        """The keys that are set."""
        return (key for key in self._values if key in self)

    def _get(self, key: str, default: object, kinds: tuple[type, ...], described: str) -> Any:
        value = self._values[key] if key in self else default
        value = value if float in kinds else whole(value)
        if value is None:
            raise self.damaged(f"the setting {key!r} is missing")
        if type(value) not in kinds or (isinstance(value, float) and not math.isfinite(value)):
            raise self.damaged(f"{key!r} must be {described}, not {value!r:.80}")
        return value

    def count(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1
    ) -> int:
        """An integer. Give `most` for one that sizes a loop, in case it is damaged."""
        value: int = self._get(key, default, (int,), "an integer")
        if not least <= value <= most:
            raise self.damaged(f"{key!r} must be from {least} to {most}, not {value}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._get(key, default, (int, float), "a number"))

    def flag(self, key: str, default: bool | None = None) -> bool:
        return bool(self._get(key, default, (bool,), "true or false"))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, (str,), "a string"))

    def items(self, key: str, kind: type[_Item]) -> list[_Item]:
        """A list, which is empty if the key is missing. A lone value counts as a list of one."""
        values = self._values[key] if key in self else []
        values = values if isinstance(values, list) else [values]
        values = [math.inf if each == _INFINITY else whole(each) for each in values]
        kinds = (int, float) if kind is float else (kind,)
        if not all(type(value) in kinds for value in values):
            raise self.damaged(f"{key!r} must be a list of {kind.__name__}, not {values!r:.80}")
        return [kind(value) for value in values]

    def section(self, key: str) -> Self:
        """A nested object, which is empty if the key is missing."""
        values = self._get(key, {}, (dict,), "an object")
        return type(self)(values, format=self.format, file=self._file, shapes=self.shapes)

    def require(self, key: str, *supported: object) -> None:
        """Refuses a checkpoint that sets `key` to anything but one of these values."""
        if key in self and self._values[key] not in supported:
            raise self.unsupported(f"{key} = {self._values[key]!r:.200}")

    def unsupported(self, what: str) -> UnsupportedModelError:
        """An error to raise, which names the file."""
        return UnsupportedModelError(f"{self._file}: {what} is not supported")

    def damaged(self, cause: str) -> ModelFileError:
        """An error to raise, which names the file."""
        return ModelFileError(f"{self._file}: {cause}")


class Adapter(Protocol):
    """Describes one model family. Register a class in the entry-point group `moe_sdk.adapters`."""

    @property
    def architectures(self) -> Collection[str]:
        """The values of `model_type`, and of GGUF's `general.architecture`, that it handles."""

    def describe(self, config: Config) -> ModelIR:
        """Called on a worker thread."""


class HeadAdapter(Protocol):
    """Describes a draft head that is a checkpoint of its own. Register a class in the entry-point
    group `moe_sdk.draft_heads`."""

    @property
    def architectures(self) -> Collection[str]:
        """The names in config.json's `architectures`, and GGUF's architectures, that it handles."""

    def describe_head(self, config: Config) -> DraftHead:
        """Called on a worker thread."""

"""A checkpoint's settings and tensors, which a Hugging Face folder and a GGUF name differently."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from moe_adapters.toolkit import limits
from moe_sdk import ir

_Item = TypeVar("_Item", int, float, bool, str)

_CODE_SUFFIXES = ("", "_packed", "_blocks")
_MOST = 2**31 - 1
_PER_LAYER_KEYS = (
    *("attention.head_count", "attention.head_count_kv", "expert_used_count"),
    *("feed_forward_length", "expert_feed_forward_length"),
)


@dataclass(frozen=True, slots=True)
class Source:
    """A part of a checkpoint, such as a layer.

    Every method takes the folder's name first, and then the GGUF's. Where files differ among
    themselves, their names are separated by "|".
    """

    config: ir.Config
    prefixes: tuple[str, str] = ("", "")
    """The prefixes of tensors' names, in a folder and in a GGUF."""
    epsilon: float = 1e-6
    norm_offset: float = 0.0

    @property
    def is_gguf(self) -> bool:
        return self.config.format == "gguf"

    def _spellings(self, in_folder: str, in_gguf: str) -> list[str]:
        return (in_gguf if self.is_gguf else in_folder).split("|")

    def _first(self, spellings: list[str], known: Container[str]) -> str:
        return next((each for each in spellings if each in known), spellings[0])

    def key(self, in_folder: str, in_gguf: str) -> str:
        """The spelling that the settings have, or else the first."""
        return self._first(self._spellings(in_folder, in_gguf), self.config)

    def count(self, in_folder: str, in_gguf: str, default: int | None = None, **bounds: int) -> int:
        """A GGUF may give a value for each layer, with 0 for the layers that lack the block."""
        key = self.key(in_folder, in_gguf)
        if not (self.is_gguf and key in _PER_LAYER_KEYS):
            return self.config.count(key, default, **bounds)
        values = set(listed(self.config, key, int))
        if len(values - {0}) > 1:
            raise self.config.unsupported(f"a value of {key!r} that differs between layers")
        if not values:
            return self.config.count(key, default, **bounds)
        value, least, most = max(values, key=abs), bounds.get("least", 1), bounds.get("most", _MOST)
        if not least <= value <= most:
            raise self.config.damaged(f"{key!r} must be from {least} to {most}, not {value}")
        return value

    def number(self, in_folder: str, in_gguf: str, default: float | None = None) -> float:
        return self.config.number(self.key(in_folder, in_gguf), default)

    def within(self, in_folder: str, in_gguf: str = "") -> Self:
        """The part whose tensors' names go on with these prefixes."""
        return replace(self, prefixes=(self.prefixes[0] + in_folder, self.prefixes[1] + in_gguf))

    def _find(self, name: str) -> ir.Weight | None:
        def held(*names: str) -> str | None:
            return next((each for each in names if each in self.config.shapes), None)

        codes = held(*(name + suffix for suffix in _CODE_SUFFIXES))
        if codes is None:
            return None
        beside = name.removesuffix("weight") + "scale"
        if self.is_gguf:
            return ir.Weight(codes, factor=held(beside))
        return ir.Weight(
            codes,
            scales=held(f"{name}_scale", f"{name}_scale_inv", f"{name}_scales", beside),
            factor=held(f"{name}_scale_2"),
            divisor=held(f"{name}_global_scale"),
        )

    def find(self, in_folder: str, in_gguf: str) -> ir.Weight | None:
        """Finds a tensor with or without ".weight", and its scales if it is quantized."""
        prefix = self.prefixes[self.is_gguf]
        for name in self._spellings(in_folder, in_gguf):
            if weight := self._find(f"{prefix}{name}.weight") or self._find(prefix + name):
                return weight
        return None

    def weight(self, in_folder: str, in_gguf: str) -> ir.Weight:
        """As `find`, but names a missing tensor anyway, so that the compiler reports it."""
        if weight := self.find(in_folder, in_gguf):
            return weight
        first = self._spellings(in_folder, in_gguf)[0]
        return ir.Weight(f"{self.prefixes[self.is_gguf]}{first}.weight")

    def linear(self, in_folder: str, in_gguf: str) -> ir.Linear:
        """With its bias, if the checkpoint has one."""
        weight = self.weight(in_folder, in_gguf)
        stem = weight.name.removesuffix("_packed").removesuffix("_blocks")
        bias = f"{stem.removesuffix('weight')}bias" if stem.endswith(".weight") else f"{stem}_bias"
        return ir.Linear(weight, bias=ir.Weight(bias) if bias in self.config.shapes else None)

    def norm(self, in_folder: str, in_gguf: str) -> ir.Norm:
        weight = self.weight(in_folder, in_gguf)
        return ir.Norm(weight=weight, epsilon=self.epsilon, offset=self.norm_offset)


def stored_layers(source: Source) -> int:
    by_type = len(listed(source.config, "layers_block_type", str)) or None
    return source.count("num_hidden_layers", "block_count", by_type, most=limits.LAYERS)


def parts(source: Source, in_folder: str, in_gguf: str, *, most: int) -> int:
    """A count of Experts or heads, which are built one by one for every layer."""
    layers, count = stored_layers(source), source.count(in_folder, in_gguf, most=most)
    if layers * count > limits.PARTS:
        raise source.config.damaged(
            f"{layers} layers with {source.key(in_folder, in_gguf)!r} at {count} are over the "
            f"limit of {limits.PARTS:,} for all layers together"
        )
    return count


def listed(config: ir.Config, key: str, kind: type[_Item]) -> list[_Item]:
    """As `Config.items`, for a list that may be searched once for every layer."""
    values = config.items(key, kind)
    if len(values) > limits.LISTED_VALUES:
        raise config.damaged(f"{key!r} is over the limit of {limits.LISTED_VALUES:,} values")
    return values


def rows_of(linear: ir.Linear, first: int, total: int) -> ir.Linear:
    """One part of a fused projection."""
    bias = linear.bias and replace(linear.bias, rows=(first, total))
    return ir.Linear(replace(linear.weight, rows=(first, total)), bias=bias)

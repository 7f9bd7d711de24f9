"""Rope settings, as either kind of checkpoint has them, and the frequencies that they give."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from moe_sdk import ir

Frequencies = NDArray[np.float32]


def yarn_magnitude(factor: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


@dataclass(frozen=True, kw_only=True, slots=True)
class RopeSettings:
    """A static scaling of a rope: "default", "linear", "llama3" or "yarn"."""

    theta: float
    kind: str = "default"
    factor: float = 1
    first_context: int = 1
    """The length that the model was first trained at."""
    slow_turns: float = 1
    fast_turns: float = 32
    """Pairs that turn this often within `first_context` tokens are not scaled."""
    whole_pairs: bool = True
    """Whether YaRN rounds the ends of its ramp."""
    magnitude: float = 1
    divisors: ir.Weight | None = None

    def _yarn(self, powers: Frequencies) -> Frequencies:
        def pair_that_turns(turns: float) -> float:
            wavelength = self.first_context / (turns * math.tau)
            return len(powers) * math.log(wavelength) / math.log(self.theta)

        low, high = pair_that_turns(self.fast_turns), pair_that_turns(self.slow_turns)
        if self.whole_pairs:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * len(powers) - 1)
        pairs = np.arange(len(powers), dtype=np.float32)
        spared = 1 - np.clip((pairs - np.float32(low)) / np.float32(high - low or 0.001), 0, 1)
        scaled = 1 / (np.float32(self.factor) * powers) * (1 - spared) + 1 / powers * spared
        return np.asarray(scaled, np.float32)

    def _llama3(self, frequency: float) -> float:
        turns = self.first_context * frequency / math.tau
        spared = min(1, max(0, (turns - self.slow_turns) / (self.fast_turns - self.slow_turns)))
        return frequency * (spared + (1 - spared) / self.factor)

    def rope(self, width: int, pairing: Literal["half", "adjacent"], start: int = 0) -> ir.Rope:
        """Raises ArithmeticError or ValueError if the settings give no finite frequencies."""
        with np.errstate(all="raise", under="ignore"):  # or NumPy would print a warning
            frequencies = self._frequencies(width)
        return ir.Rope(
            frequencies=frequencies,
            pairing=pairing,
            divisors=self.divisors,
            magnitude=self.magnitude,
            start=start,
        )

    def _frequencies(self, width: int) -> list[float]:
        # In float32, as in training: far into a context, the last bit of a frequency shows.
        exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
        powers = np.array([math.pow(self.theta, exponent) for exponent in exponents], np.float32)
        inverses = self._yarn(powers) if self.kind == "yarn" else 1 / powers
        frequencies: list[float] = inverses.tolist()
        if self.kind == "linear":
            return [frequency / self.factor for frequency in frequencies]
        if self.kind == "llama3":
            return [self._llama3(frequency) for frequency in frequencies]
        return frequencies


def rope_section(config: ir.Config) -> ir.Config:
    """The object of a folder's settings that describes its rope."""
    return config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")


def _folder_yarn(config: ir.Config, rope: ir.Config, settings: RopeSettings) -> RopeSettings:
    longest = config.count("max_position_embeddings", 2048)
    key = "original_max_position_embeddings"
    first_context = config.count(key, rope.count(key, longest))
    factor = rope.number("factor", longest / first_context)
    strengths = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    magnitude = yarn_magnitude(factor)
    if all(strengths):
        magnitude = yarn_magnitude(factor, strengths[0]) / yarn_magnitude(factor, strengths[1])
    return replace(
        settings,
        factor=factor,
        first_context=first_context,
        fast_turns=rope.number("beta_fast", 0) or 32,
        slow_turns=rope.number("beta_slow", 0) or 1,
        whole_pairs=rope.flag("truncate", True),
        magnitude=rope.number("attention_factor", magnitude),
    )


def _from_folder(config: ir.Config, rope: ir.Config, theta: float) -> RopeSettings:
    key = "rope_type" if "rope_type" in rope else "type"
    rope.require(key, "default", "linear", "llama3", "yarn")
    theta = rope.number("rope_theta", config.number("rope_theta", theta))
    settings = RopeSettings(theta=theta, kind=rope.text(key, "default"))
    if settings.kind == "yarn":
        return _folder_yarn(config, rope, settings)
    if settings.kind == "llama3":
        settings = replace(
            settings,
            first_context=rope.count("original_max_position_embeddings"),
            slow_turns=rope.number("low_freq_factor"),
            fast_turns=rope.number("high_freq_factor"),
        )
    return (
        settings if settings.kind == "default" else replace(settings, factor=rope.number("factor"))
    )


def _from_gguf(config: ir.Config, theta: float, kind: str) -> RopeSettings:
    config.require("rope.scaling.type", "none", "linear", "yarn")
    config.require("rope.scaling.yarn_ext_factor", 1)
    config.require("rope.scaling.attn_factor", 1)
    divisors = ir.Weight("rope_freqs.weight")
    settings = RopeSettings(
        theta=config.number("rope.freq_base", theta),
        kind=config.text("rope.scaling.type", kind),
        factor=config.number("rope.scaling.factor", config.number("rope.scale_linear", 1)) or 1,
        divisors=divisors if divisors.name in config.shapes else None,
    )
    if settings.kind != "yarn":
        return settings
    return replace(
        settings,
        first_context=config.count("rope.scaling.original_context_length", 0, least=0)
        or config.count("context_length"),
        fast_turns=config.number("rope.scaling.yarn_beta_fast", 32),
        slow_turns=config.number("rope.scaling.yarn_beta_slow", 1),
        magnitude=config.number("rope.scaling.yarn_attn_factor", yarn_magnitude(settings.factor)),
    )


def read_rope(
    config: ir.Config,
    theta: float = 10000,
    *,
    gguf_kind: str = "linear",
    section: ir.Config | None = None,
) -> RopeSettings:
    """`theta` and `gguf_kind` are the family's defaults.

    A family with several ropes gives the `section` of one. In a GGUF, only that of the full layers
    is read, and the caller sees to `rope.freq_base_swa`.
    """
    if config.format != "gguf":
        return _from_folder(config, rope_section(config) if section is None else section, theta)
    if section is None:
        config.require("rope.freq_base_swa", config.number("rope.freq_base", theta))
    return _from_gguf(config, theta, gguf_kind)

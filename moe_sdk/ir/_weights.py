"""Names for a checkpoint's tensors, and the smallest parts made of them.

Matrices are `[outputs, inputs]`. Every part of the IR lists the weights that it reads and the
shapes that they must have, which is all that the compiler needs to know about it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias


@dataclass(frozen=True, slots=True)
class Weight:
    """A tensor of the checkpoint, or a run of its rows. Dimensions of size 1 are ignored."""

    name: str
    index: int | None = field(default=None, kw_only=True)
    """Takes this item of the first dimension, as for one of a stack of Experts."""
    rows: tuple[int, int] | None = field(default=None, kw_only=True)
    """`(first, total)` takes the rows from `first` on, of a fused matrix with `total` rows."""
    transposed: bool = field(default=False, kw_only=True)
    """Whether the matrix is stored as `[inputs, outputs]`. A quantized one is held as float32."""
    scales: str | None = field(default=None, kw_only=True)
    """For a quantized matrix in safetensors, the tensor whose values multiply its codes."""
    factor: str | None = field(default=None, kw_only=True)
    divisor: str | None = field(default=None, kw_only=True)
    """For a matrix in NVFP4, the tensor whose one value multiplies it, or else divides it."""


Integers: TypeAlias = Weight | Sequence[int]
ANY_ROWS = -1
Shapes: TypeAlias = Iterator[tuple[Weight, tuple[int, ...]]]


def shape_of(weight: Integers | None, *shape: int) -> Shapes:
    if isinstance(weight, Weight):
        yield weight, shape


@dataclass(frozen=True, slots=True)
class Linear:
    weight: Weight
    bias: Weight | None = field(default=None, kw_only=True)

    def _shapes(self, outputs: int, inputs: int) -> Shapes:
        yield self.weight, (outputs, inputs)
        if self.bias is not None:
            yield self.bias, (outputs,)


@dataclass(frozen=True, kw_only=True, slots=True)
class Norm:
    """RMS normalisation, times `(weight + offset) * scale`."""

    weight: Weight
    epsilon: float
    offset: float = 0.0
    scale: float = 1.0

    def _shapes(self, size: int) -> Shapes:
        yield self.weight, (size,)


@dataclass(frozen=True, kw_only=True, slots=True)
class Rope:
    """Rotary position embedding of `2 * len(frequencies)` values of each head, from `start` on."""

    frequencies: Sequence[float]
    """Radians per position, for each pair. A model without positions has none."""
    pairing: Literal["half", "adjacent"]
    """Whether value `i` pairs with `i + len(frequencies)`, or `2i` with `2i + 1`."""
    divisors: Weight | None = None
    """A stored factor by which each frequency is divided."""
    magnitude: float = 1.0
    """Multiplies the cosines and sines."""
    start: int = 0

    def _shapes(self) -> Shapes:
        yield from shape_of(self.divisors, len(self.frequencies))


@dataclass(frozen=True, kw_only=True, slots=True)
class Convolution:
    """A causal convolution of each channel over tokens, and then SiLU."""

    weight: Weight
    """`[channels, taps]`. The last tap is the current token's."""
    taps: int
    dilation: int = 1
    bias: Weight | None = None

    def _shapes(self, channels: int) -> Shapes:
        yield self.weight, (channels, self.taps)
        yield from shape_of(self.bias, channels)

"""Format 1 of a sidecar, which docs/sidecars.md specifies. Stored files depend on all of it.

The layout follows from the checkpoint and the encoding alone. So a reader works it out again and
compares, and trusts no offset in a header.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import orjson

from moe_sdk import ir
from moe_sdk._checkpoints import files
from moe_sdk._checkpoints.checkpoint import Tensor
from moe_sdk._checkpoints.files import Span
from moe_sdk._checkpoints.formats import GGUF_FORMATS
from moe_sdk._compiler.binding import Program

Encoding = Literal["lossless", "mxfp4", "q8_0"]

FORMAT = "moe-sdk-experts"
VERSION = "1"
ALIGNMENT = 4096
FLOAT_FORMATS = ("BF16", "F16", "F32")

_LOSSY_FORMATS = {"mxfp4": GGUF_FORMATS[39], "q8_0": GGUF_FORMATS[8]}
_SAMPLES = 64
_SAMPLE_BYTES = 256


@dataclass(frozen=True, kw_only=True, slots=True)
class Part:
    """One matrix or bias of an Expert."""

    role: str
    weight: ir.Weight
    source: Tensor
    packed: Tensor
    """The tensor in the sidecar, with offsets from the start of its Expert."""

    @property
    def converted(self) -> bool:
        return self.packed.format != self.source.format

    def description(self) -> dict[str, Any]:
        packed = self.packed
        fields = {"format": packed.format.name, "shape": packed.shape, "offset": packed.offset}
        if packed.transposed:
            fields["transposed"] = True
        for key, grid in packed.grids.items():
            names = ("format", "offset", "tile_rows", "columns", "first_row")
            fields[key] = {name: getattr(grid, name) for name in names}
        return fields


@dataclass(frozen=True, kw_only=True, slots=True)
class PackedExpert:
    name: str
    offset: int
    """Counts from the start of the sidecar's data."""
    size: int
    """Includes the padding up to the next Expert."""
    parts: list[Part]
    scale_spans: list[Span]
    """The parts' scales in the checkpoint, which are copied unchanged after the parts."""

    def spans(self) -> list[Span]:
        return [part.source.span for part in self.parts] + self.scale_spans


def _roles(expert: ir.FeedForward) -> Iterator[tuple[str, ir.Weight]]:
    linears = dict(expert._linears())
    yield from ((role, linear.weight) for role, linear in linears.items())
    yield from ((f"{role}_bias", each.bias) for role, each in linears.items() if each.bias)


def _packed(source: Tensor, encoding: Encoding, offset: int) -> Tensor:
    lossy = _LOSSY_FORMATS.get(encoding)
    shape = source.shape[::-1] if source.transposed else source.shape
    roundable = source.format.name in FLOAT_FORMATS and len(shape) == 2
    if lossy is None or not roundable or shape[1] % lossy.block_weights:
        return replace(source, offset=offset)
    return replace(source, format=lossy, shape=shape, transposed=False, offset=offset)


def _pack(
    program: Program, expert: ir.FeedForward, encoding: Encoding, name: str, offset: int
) -> PackedExpert:
    parts, scale_spans, size = [], [], 0
    for role, weight in _roles(expert):
        source = program.tensors[weight]
        packed = _packed(source, encoding, size)
        parts.append(Part(role=role, weight=weight, source=source, packed=packed))
        size += packed.size_bytes
    for part in parts:
        for key, grid in part.source.grids.items():
            scale_spans.append(grid.span(part.source.shape[0]))
            moved = replace(grid, offset=size, first_row=grid.first_row % grid.tile_rows)
            setattr(part.packed, key, moved)
            size += scale_spans[-1].size
    size += -size % ALIGNMENT
    return PackedExpert(name=name, offset=offset, size=size, parts=parts, scale_spans=scale_spans)


@dataclass(frozen=True, slots=True)
class Layout:
    encoding: Encoding
    experts: list[PackedExpert]

    @classmethod
    def of(cls, program: Program, encoding: Encoding) -> Self:
        experts, offset = [], 0
        for layer, mixture in program.mixtures().items():
            for number, expert in enumerate(mixture.experts):
                name = f"layers.{layer}.experts.{number}"
                experts.append(_pack(program, expert, encoding, name, offset))
                offset += experts[-1].size
        return cls(encoding, experts)

    def spans(self) -> list[Span]:
        """The bytes of the checkpoint that the sidecar is made from, in its order."""
        return [span for expert in self.experts for span in expert.spans()]

    def metadata(self) -> dict[str, str]:
        """The sidecar's metadata, without the keys that identify the checkpoint."""
        numbers: dict[bytes, int] = {}
        layouts = [
            orjson.dumps({part.role: part.description() for part in expert.parts})
            for expert in self.experts
        ]
        chosen = [numbers.setdefault(layout, len(numbers)) for layout in layouts]
        return {
            "format": FORMAT,
            "version": VERSION,
            "encoding": self.encoding,
            "layouts": f"[{b','.join(numbers).decode()}]",
            "expert_layouts": orjson.dumps(chosen).decode(),
        }

    def source_sample(self) -> str:
        spans, digest = self.spans(), hashlib.sha256()
        for index in range(_SAMPLES):
            span = spans[index * len(spans) // _SAMPLES]
            digest.update(next(span.pieces(_SAMPLE_BYTES), b""))
        return digest.hexdigest()

    def source_stamps(self) -> str:
        paths = dict.fromkeys(span.file for span in self.spans())
        return orjson.dumps([files.stamp(path) for path in paths]).decode()


def default_path(program: Program, encoding: Encoding) -> Path:
    """The sidecar gets a subfolder, since some tools load every safetensors file of a folder."""
    first = min(program.files)
    return (
        first.parent
        / "moe-sdk"
        / f"{first.name.removesuffix('.safetensors')}.{encoding}.safetensors"
    )

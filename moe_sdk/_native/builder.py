"""Describes a compiled program to the core, layer by layer.

The structs of moe_blocks.h have the fields of the IR's classes, so one walk over a struct's type
fills any of them, and a new kind of block needs nothing here.
"""

import functools
import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import anyio.lowlevel

from moe_sdk import ir
from moe_sdk._base.errors import ModelFileError, UnsupportedModelError
from moe_sdk._checkpoints.checkpoint import ScaleGrid
from moe_sdk._compiler.binding import Program
from moe_sdk._native.binding import call, create, ffi, lib
from moe_sdk._native.engine import Engine

_LONGEST_NAME = lib.MOE_NAME_BYTES - 1
# These have a pointer for each class that can fill them.
_CHOICES = ("moe_input", "moe_block", "moe_stage", "moe_draft_head")


@dataclass(slots=True)
class _Context:
    program: Program
    files: dict[Path, int]
    kept: list[Any] = field(default_factory=list)
    """What the results point to."""


_Converter: TypeAlias = Callable[[_Context, Any], Any]


def _grid(context: _Context, grid: ScaleGrid | None) -> tuple[Any, ...]:
    if grid is None:
        return ()
    file = context.files[grid.file]
    return grid.format.encode(), file, grid.tile_rows, grid.columns, grid.first_row, grid.offset


def _tensor(context: _Context, weight: ir.Weight) -> tuple[Any, ...]:
    tensor = context.program.tensors[weight]
    fields = (
        tensor.name.encode()[:_LONGEST_NAME],
        tensor.format.name.encode(),
        context.files[tensor.file],
        math.prod(tensor.shape[:-1]),
        tensor.shape[-1],
        tensor.transposed,
        tensor.offset,
        tensor.size_bytes,
    )
    if not (tensor.scales or tensor.factor):
        return fields
    return (*fields, _grid(context, tensor.scales), _grid(context, tensor.factor))


def _array(context: _Context, item: Any, values: Iterable[Any]) -> Any:
    convert = _converter(item)
    context.kept.append(ffi.new(f"{item.cname}[]", [convert(context, each) for each in values]))
    return context.kept[-1]


def _integers(context: _Context, value: ir.Weight | Sequence[int]) -> dict[str, Any]:
    if isinstance(value, ir.Weight):
        return {"tensor": _tensor(context, value)}
    return {"values": _array(context, ffi.typeof("int64_t"), value), "values_count": len(value)}


def _choice(kinds: dict[str, Any], context: _Context, block: object) -> dict[str, Any]:
    name = re.sub("(?<=.)([A-Z])", r"_\1", type(block).__name__).lower()
    return {name: _array(context, kinds[name].item, [block])}


def _struct(kinds: dict[str, Any]) -> _Converter:
    lists = [name for name in kinds if f"{name}_count" in kinds]
    others = [
        (name, _converter(kind))
        for name, kind in kinds.items()
        if name.removesuffix("_count") not in lists
    ]

    def convert(context: _Context, block: object) -> dict[str, Any]:
        fields = {}
        for name, convert_field in others:
            if (value := getattr(block, name)) is not None:
                fields[name] = convert_field(context, value)
        for name in lists:
            values = getattr(block, name)
            fields[name] = _array(context, kinds[name].item, values)
            fields[f"{name}_count"] = len(values)
        return fields

    return convert


@functools.cache
def _converter(kind: Any) -> _Converter:
    """From a value of the IR to what cffi fills this type from."""
    if kind.kind == "primitive":
        return lambda _, value: value
    if kind.kind == "array":
        return lambda _, text: text.encode()
    if kind.kind == "pointer":
        return lambda context, value: _array(context, kind.item, [value])
    if kind.cname in ("moe_tensor", "moe_integers"):
        return _tensor if kind.cname == "moe_tensor" else _integers
    kinds = {name: member.type for name, member in kind.fields}
    if kind.cname == "moe_layer":
        convert = _struct(kinds)
        return lambda context, layer: convert(context, layer._in_full())
    return functools.partial(_choice, kinds) if kind.cname in _CHOICES else _struct(kinds)


def _create(engine: Engine, context: _Context, kv_dtype: str) -> Any:
    program = context.program
    # Absolute, since a file may be opened again after the application has changed folder.
    paths = [ffi.new("char[]", os.fsencode(path.absolute())) for path in program.files]
    model = program.model
    network = _converter(ffi.typeof("moe_network"))(context, replace(model, draft_head=None))
    if model.draft_head is not None:
        own = replace(context, program=replace(program, tensors=program.head_tensors))
        network["draft_head"] = _converter(ffi.typeof("moe_draft_head"))(own, model.draft_head)
    options = {
        "files": ffi.new("char *[]", paths),
        "file_count": len(paths),
        "kv_dtype": ffi.new("char[]", kv_dtype.encode()),
        "network": network,
    }
    return create(
        "model", lib.moe_model_create, engine.handle, ffi.new("moe_model_options *", options)
    )


async def build(engine: Engine, program: Program, *, kv_dtype: str) -> Any:
    """The handle of a model that is described in full, and holds no memory yet."""
    context = _Context(program, {path: number for number, path in enumerate(program.files)})
    try:
        handle = _create(engine, context, kv_dtype)
        for layer in program.model.layers:
            await anyio.lowlevel.checkpoint()
            context.kept.clear()
            call(lib.moe_model_add_layer, handle, _array(context, ffi.typeof("moe_layer"), [layer]))
    except (ValueError, OverflowError) as error:
        raise ModelFileError(f"{program.config_file}: {error}") from None
    except UnsupportedModelError as error:
        # The core starts a tensor's fault with its file, and knows no file for a setting's.
        if str(error).startswith(tuple(f"{path.absolute()}: " for path in program.files)):
            raise
        raise UnsupportedModelError(f"{program.config_file}: {error}") from None
    return handle

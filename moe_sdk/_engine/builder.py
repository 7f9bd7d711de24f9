"""Describes a compiled program to the core, block by block."""

import os
from typing import Any

import anyio.lowlevel

from moe_sdk import ir
from moe_sdk._checkpoints.checkpoint import ScaleGrid
from moe_sdk._compiler.binding import Program
from moe_sdk._engine.core import Core
from moe_sdk._engine.native import call, create, ffi, lib
from moe_sdk._errors import ModelFileError


class _Builder:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._files = {path: number for number, path in enumerate(program.files)}

    def _scales(self, grid: ScaleGrid | None) -> dict[str, Any]:
        if grid is None:
            return {}
        return {
            "format": grid.format.encode(),
            "file": self._files[grid.file],
            "offset": grid.offset,
            "tile_rows": grid.tile_rows,
            "columns": grid.columns,
            "first_row": grid.first_row,
        }

    def _tensor(self, weight: ir.Weight | None) -> dict[str, Any]:
        if weight is None:
            return {}
        tensor = self._program.tensors[weight]
        return {
            "name": tensor.name.encode()[: lib.MOE_NAME_BYTES - 1],
            "format": tensor.format.name.encode(),
            "file": self._files[tensor.file],
            "rows": tensor.shape[0] if len(tensor.shape) == 2 else 1,
            "columns": tensor.shape[-1],
            "offset": tensor.offset,
            "bytes": tensor.size_bytes,
            "scales": self._scales(tensor.scales),
        }

    def _linears(self, **linears: ir.Linear) -> dict[str, Any]:
        return {
            name: {"weight": self._tensor(linear.weight), "bias": self._tensor(linear.bias)}
            for name, linear in linears.items()
        }

    def _norm(self, norm: ir.Norm) -> dict[str, Any]:
        return {"weight": self._tensor(norm.weight), "epsilon": norm.epsilon}

    def _feed_forward(self, block: ir.FeedForward) -> dict[str, Any]:
        return self._linears(gate=block.gate, up=block.up, down=block.down)

    def _attention(self, block: ir.Attention) -> dict[str, Any]:
        return self._linears(
            query=block.query, key=block.key, value=block.value, output=block.output
        ) | {
            "heads": block.heads,
            "kv_heads": block.kv_heads,
            "head_size": block.head_size,
            "scale": block.scale,
            "rope": {
                "frequencies": ffi.new("float[]", list(block.rope.frequencies)),
                "pair_count": len(block.rope.frequencies),
                "adjacent": block.rope.pairing == "adjacent",
                "divisors": self._tensor(block.rope.divisors),
            },
        }

    def _mixture(self, block: ir.Mixture) -> dict[str, Any]:
        experts = [self._feed_forward(expert) for expert in block.experts]
        return self._linears(router=block.router) | {
            "experts": ffi.new("moe_feed_forward[]", experts),
            "expert_count": len(experts),
            "top_k": block.top_k,
        }

    def create(self, core: Core, kv_dtype: str) -> Any:
        model = self._program.model
        # Absolute, since a file may be opened again after the application has changed folder.
        paths = [ffi.new("char[]", os.fsencode(path.absolute())) for path in self._files]
        options = {
            "files": ffi.new("char *[]", paths),
            "file_count": len(paths),
            "kv_dtype": ffi.new("char[]", kv_dtype.encode()),
            "embedding": self._tensor(model.embedding),
            "embedding_scale": model.embedding_scale,
            "final_norm": self._norm(model.final_norm),
            "head": self._tensor(model.head),
            "logit_scale": model.logit_scale,
        }
        return create(
            "model", lib.moe_model_create, core.handle, ffi.new("moe_model_options *", options)
        )

    def add(
        self,
        handle: Any,
        norm: ir.Norm,
        block: ir.Attention | ir.FeedForward | ir.Mixture,
        scale: float,
    ) -> None:
        # `fields` keeps the arrays that the struct points to alive through the call.
        match block:
            case ir.Attention():
                kind, fields = "attention", self._attention(block)
            case ir.FeedForward():
                kind, fields = "feed_forward", self._feed_forward(block)
            case ir.Mixture():
                kind, fields = "mixture", self._mixture(block)
        residual = ffi.new("moe_residual *", {"norm": self._norm(norm), "scale": scale})
        add_block = getattr(lib, f"moe_model_add_{kind}")
        call(add_block, handle, residual, ffi.new(f"moe_{kind} *", fields))


async def build(core: Core, program: Program, *, kv_dtype: str) -> Any:
    """The handle of a model that is described in full, and holds no memory yet."""
    builder = _Builder(program)
    try:
        handle = builder.create(core, kv_dtype)
        for layer in program.model.layers:
            await anyio.lowlevel.checkpoint()
            builder.add(handle, layer.mixer_norm, layer.mixer, layer.residual_scale)
            builder.add(handle, layer.feed_forward_norm, layer.feed_forward, layer.residual_scale)
    except (ValueError, OverflowError) as error:
        raise ModelFileError(f"{program.config_file}: {error}") from None
    return handle

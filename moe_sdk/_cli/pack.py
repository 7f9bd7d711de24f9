"""`moe-sdk pack`: writes a checkpoint's Experts to a sidecar."""

import shlex
import signal
import sys
from pathlib import Path
from typing import Annotated

import anyio
import typer

from moe_sdk._base import hardware
from moe_sdk._base.validate import expanded
from moe_sdk._checkpoints import hub
from moe_sdk._cli import common
from moe_sdk._cli.config import Config, is_given
from moe_sdk._cli.output import Bars, errors, json_text
from moe_sdk._compiler.adapters import describe
from moe_sdk._compiler.binding import Program, bind
from moe_sdk._loader.resolve import open_model
from moe_sdk._sidecar.layout import Encoding, default_path
from moe_sdk._sidecar.writer import write_sidecar


def _program(place: hub.Place) -> Program:
    checkpoint = open_model(place, None)
    return bind(describe(checkpoint, None), checkpoint)


def pack(
    context: typer.Context,
    model: common.Source = common.DEFAULT_MODEL,
    experts: Annotated[
        Encoding, typer.Option(case_sensitive=False, help="Keep the Experts' bytes, or round them.")
    ] = "lossless",
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A file or a folder. Default: beside the model."),
    ] = None,
    config: common.ConfigFile = None,
    threads: common.Threads = None,
    as_json: common.Json = False,
) -> None:
    """Write a sidecar in which each Expert is contiguous and aligned."""
    if not is_given(context, "model"):
        model = Config.read(config).general.get("model", model)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so the partial file is removed
    with Bars(sidecar_label="Packing Experts") as bars:
        place = anyio.run(hub.locate, model, bars.show)
        if place.remote is not None:
            _program(place)  # refuses a model before its weights are fetched
        program = _program(anyio.run(hub.fetch_weights, place, bars.show))
        default = default_path(program, experts)
        path = default if output is None else expanded(output)
        path = path / default.name if output is not None and path.is_dir() else path
        threads = threads or hardware.usable_cores()
        write_sidecar(program, experts, path, threads=threads, on_progress=bars.show)

    result = {"path": str(path), "encoding": experts, "bytes": path.stat().st_size}
    sys.stdout.write(f"{json_text(result) if as_json else path}\n")
    if path == default and experts == "lossless":
        errors.print("The model now uses it by itself.", style="dim")
    else:
        choice = experts if path == default else shlex.quote(str(path))
        errors.print(f"Use it with --sidecar {choice}", style="dim")

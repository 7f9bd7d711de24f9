"""`moe-sdk list`, `pull` and `rm`: the models in the Hugging Face cache."""

import dataclasses
import difflib
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import anyio
import typer

import moe_sdk
from moe_sdk._checkpoints import hub_cache, hub_client
from moe_sdk._checkpoints.hub_cache import CachedModel
from moe_sdk._checkpoints.source import parse_source
from moe_sdk._cli import common
from moe_sdk._cli.config import Config
from moe_sdk._cli.output import Bars, errors, harmless, json_text
from moe_sdk._loader.resolve import Places, compile_model, fetch_weights, locate
from moe_sdk._planner.placement import format_size


def _record(model: CachedModel) -> dict[str, Any]:
    return {
        "name": model.name,
        "path": str(model.revision.snapshot_path / model.path),
        "bytes": model.size_bytes,
        "whole": model.is_whole,
        "modified": max(file.blob_last_modified for file in model.weights),
        "sidecars": {name: file.size_on_disk for name, file in sorted(model.sidecars.items())},
    }


def _table(models: Sequence[CachedModel]) -> str:
    rows = [("MODEL", "SIZE", "DOWNLOADED", "SIDECARS")]
    for record in map(_record, models):
        day = f"{datetime.fromtimestamp(record['modified']):%Y-%m-%d}"
        sidecars = (f"{name} {format_size(size)}" for name, size in record["sidecars"].items())
        when = day if record["whole"] else "in part"
        rows.append(
            (harmless(record["name"]), format_size(record["bytes"]), when, ", ".join(sidecars))
        )
    width = max(len(row[0]) for row in rows)
    return "\n".join(f"{a:<{width}}  {b:>10}  {c:<10}  {d}".rstrip() for a, b, c, d in rows)


def list_models(as_json: common.Json = False) -> None:
    """List the models in the Hugging Face cache, with their sidecars."""
    models = hub_cache.cached_models()
    if as_json:
        sys.stdout.write(f"{json_text({'models': [*map(_record, models)]})}\n")
    elif models:
        sys.stdout.write(f"{_table(models)}\n")
    else:
        errors.print(f"{hub_client.cache_folder()} has no model. `moe-sdk pull` downloads one.")


def pull(
    name: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help="owner/repo[:QUANTIZATION]. Default: as for run."),
    ] = None,
    draft_head: Annotated[
        str | None, typer.Option(help="auto, none, or a head's Hub id, file name or kind.")
    ] = None,
    config: common.ConfigFile = None,
    as_json: common.Json = False,
) -> None:
    """Download a model, or its newer files. One that cannot run is refused before its weights."""
    settings = Config.read(config)
    source = name or settings.general.get("model", common.DEFAULT_MODEL)
    head = draft_head or settings.settings_of(source).get("draft_head", "auto")
    options = common.ModelOptions(model=source, draft_head=head, sidecar="none").load_options()

    async def download() -> Places:
        places = await locate(options, bars.show)
        if (await compile_model(places, options)).head_checkpoint is None:
            places = dataclasses.replace(places, head=None)
        return await fetch_weights(places, bars.show)

    with Bars() as bars:
        path = anyio.run(download).model.path
    sys.stdout.write(f"{json_text({'path': str(path)}) if as_json else path}\n")


def _not_cached(name: str) -> moe_sdk.ModelFileError:
    names = [model.name for model in hub_cache.cached_models()]
    close = difflib.get_close_matches(name, names, n=1, cutoff=0.4)
    hint = f"did you mean {close[0]}?" if close else "`moe-sdk list` shows what is"
    return moe_sdk.ModelFileError(f"{name}: is not in the Hugging Face cache; {harmless(hint)}")


def _agrees() -> bool:
    errors.print("Go on? [y/N] ", end="")
    return sys.stdin is not None and sys.stdin.readline().strip().lower() in ("y", "yes")


def rm(
    name: Annotated[
        str, typer.Argument(metavar="MODEL", help="As list shows it, or a whole repository.")
    ],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: common.Json = False,
) -> None:
    """Delete a model and its sidecars from the Hugging Face cache, after asking."""
    try:
        source = parse_source(name)
    except moe_sdk.ModelFileError:
        raise _not_cached(name) from None
    if isinstance(source, Path):
        raise ValueError(f"{name}: is a path, and rm deletes only what `moe-sdk list` shows")
    if (removal := hub_cache.plan_removal(source)) is None:
        raise _not_cached(name)
    freed = removal.strategy.expected_freed_size
    if removal.models:
        errors.print(_table(removal.models))
    others = f", with all other files of {source.repository}," * removal.whole_revisions
    errors.print(
        f"Deleting {'this' if removal.models else 'what was downloaded'}{others} frees "
        f"{format_size(freed)} in {hub_client.cache_folder()}, which other programs may use too."
    )
    if not (yes or _agrees()):
        errors.print("Nothing was deleted.")
        raise typer.Exit(1)
    with hub_client.calling_client(f"{name}: cannot be deleted"):
        removal.strategy.execute()
    # The client only logs what it fails to delete.
    if left := [f.file_path for m in removal.models for f in m.weights if f.file_path.exists()]:
        raise moe_sdk.ModelFileError(f"{left[0]}: cannot be deleted; is it in use, or read-only?")
    if as_json:
        deleted = [model.name for model in removal.models]
        sys.stdout.write(f"{json_text({'deleted': deleted, 'bytes': freed})}\n")

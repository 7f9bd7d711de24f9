"""Finds a checkpoint's sidecar, refuses a stale one, and points the Experts at it."""

import hashlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast, get_args

from moe_sdk._base.concurrency import in_daemon_thread
from moe_sdk._base.errors import ModelFileError, UnsupportedModelError
from moe_sdk._base.progress import Progress, ProgressCallback, report
from moe_sdk._base.validate import expanded
from moe_sdk._checkpoints import files, safetensors
from moe_sdk._compiler.binding import Program
from moe_sdk._sidecar.layout import FORMAT, VERSION, Encoding, Layout, default_path

_log = logging.getLogger(__name__)

_PIECE_BYTES = 4 << 20
_BYTES_PER_REPORT = 64 << 20


def _stale(path: Path) -> ModelFileError:
    return ModelFileError(
        f"{path}: is stale: it was not made from this checkpoint's Experts; run `moe-sdk pack` "
        "again, delete it, or pass sidecar=None"
    )


@dataclass(frozen=True, kw_only=True, slots=True)
class Sidecar:
    path: Path
    program: Program
    """The program, with its Experts read from the sidecar."""
    layout: Layout
    unchecked_digest: str | None
    """Set if the checkpoint's files have been copied or written to since the packing."""

    def _compare_digests(self) -> Iterator[Progress]:
        spans = self.layout.spans()
        total, done, reported, digest = sum(span.size for span in spans), 0, 0, hashlib.sha256()
        for piece in (piece for span in spans for piece in span.pieces(_PIECE_BYTES)):
            digest.update(piece)
            done += len(piece)
            if done == total or done >= reported + _BYTES_PER_REPORT:
                reported = done
                yield Progress(stage="sidecar", done=done, total=total)
        if digest.hexdigest() != self.unchecked_digest:
            raise _stale(self.path)

    async def verify(self, on_progress: ProgressCallback | None) -> None:
        """Hashes all the checkpoint's Experts if its files have changed since the packing."""
        if self.unchecked_digest is None:
            return
        _log.info("%s: the checkpoint was copied or touched; comparing all Experts", self.path)
        steps = self._compare_digests()
        while step := await in_daemon_thread(lambda: next(steps, None)):
            await report(on_progress, step)


def read_metadata(path: Path) -> tuple[safetensors.Header, dict[str, Any]]:
    with files.opened(path) as (file, file_bytes):
        header = safetensors.read_header(path, file, file_bytes)
    if not isinstance(header.metadata, dict) or header.metadata.get("format") != FORMAT:
        raise ModelFileError(f"{path}: is not an Expert sidecar; `moe-sdk pack` makes one")
    return header, header.metadata


def _attach(program: Program, layout: Layout, path: Path, data_offset: int) -> Program:
    tensors = dict(program.tensors)
    for expert in layout.experts:
        start = data_offset + expert.offset
        for part in expert.parts:
            packed = replace(part.packed, file=path, offset=start + part.packed.offset)
            for key, grid in packed.grids.items():
                setattr(packed, key, replace(grid, file=path, offset=start + grid.offset))
            tensors[part.weight] = packed
    return replace(program, files=[*program.files, path], tensors=tensors, sidecar=path)


def _open(program: Program, path: Path, expected: Encoding | None) -> Sidecar:
    header, metadata = read_metadata(path)
    encoding = metadata.get("encoding")
    if metadata.get("version") != VERSION or encoding not in get_args(Encoding):
        raise UnsupportedModelError(
            f"{path}: is a sidecar of a later moe-sdk; upgrade, or run `moe-sdk pack` again"
        )
    if expected not in (None, encoding):
        raise ModelFileError(f"{path}: holds {encoding} Experts, not {expected} ones; rename it")
    layout = Layout.of(program, cast(Encoding, encoding))
    stored = {
        tensor.name: (tensor.offset - header.data_offset, tensor.size_bytes)
        for tensor in header.tensors
    }
    if (
        not stored
        or stored != {expert.name: (expert.offset, expert.size) for expert in layout.experts}
        or any(metadata.get(key) != value for key, value in layout.metadata().items())
        or metadata.get("source_sample") != layout.source_sample()
    ):
        raise _stale(path)
    untouched = metadata.get("source_stamps") == layout.source_stamps()
    return Sidecar(
        path=path,
        program=_attach(program, layout, path, header.data_offset),
        layout=layout,
        unchecked_digest=None if untouched else str(metadata.get("source_sha256")),
    )


def open_sidecar(program: Program, choice: str | os.PathLike[str] | None) -> Sidecar | None:
    """`choice` is "auto" for the lossless one if there is one, an encoding, or a path."""
    if choice is None:
        return None
    if choice != "auto" and choice not in get_args(Encoding):
        return _open(program, expanded(choice), None)
    encoding = cast(Encoding, "lossless" if choice == "auto" else choice)
    path = default_path(program, encoding)
    if os.path.lexists(path):
        return _open(program, path, encoding)
    if choice == "auto":
        return None
    raise ModelFileError(f"{path}: is missing; make it with `moe-sdk pack --experts {encoding}`")

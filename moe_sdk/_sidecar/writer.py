"""Writes a sidecar: a piece at a time, to a file that takes its name only when it is whole."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import numpy as np

from moe_sdk._base.errors import ModelFileError, MoeError, NumericError, UnsupportedModelError
from moe_sdk._base.progress import Progress
from moe_sdk._checkpoints import writing
from moe_sdk._checkpoints.checkpoint import Tensor
from moe_sdk._compiler.binding import Program
from moe_sdk._sidecar.layout import ALIGNMENT, Encoding, Layout, PackedExpert, Part
from moe_sdk._sidecar.quantize import quantize
from moe_sdk._sidecar.reader import read_metadata

# Whole blocks of every float format, and small enough that a conversion stays in the CPU's cache.
_PIECE_BYTES = 256 << 10


def _header(layout: Layout, source: dict[str, str]) -> bytes:
    tensors = ((expert.name, "U8", expert.size) for expert in layout.experts)
    return writing.header(layout.metadata() | source, tensors, ALIGNMENT)


def _convert(stored: bytes, part: Part | None) -> bytes:
    if part is None or not part.converted:
        return stored
    source, target = part.source, part.packed.format.name
    try:
        return quantize(stored, source.format.name, target)
    except OverflowError:
        raise NumericError(
            f"{source.file}: tensor {source.name} has a weight that is not finite, or too large "
            f"for {target}; download it again"
        ) from None


def _transposed(stored: bytes, source: Tensor) -> bytes:
    return np.frombuffer(stored, f"V{source.format.block_bytes}").reshape(source.shape).T.tobytes()


def _pieces(
    expert: PackedExpert, on_read: Callable[[bytes], object]
) -> Iterator[tuple[bytes, Part | None]]:
    parts = [*expert.parts, *[None] * len(expert.scale_spans)]
    for span, part in zip(expert.spans(), parts, strict=True):
        # A transposed matrix is read whole, since each block takes weights from all over it.
        transpose = part is not None and part.converted and part.source.transposed
        for stored in span.pieces(span.size if transpose else _PIECE_BYTES):
            on_read(stored)
            rows = _transposed(stored, part.source) if part and transpose else stored
            for first in range(0, len(rows), _PIECE_BYTES):
                yield rows[first : first + _PIECE_BYTES], part


def _write_experts(
    layout: Layout, file: BinaryIO, threads: int, on_progress: Callable[[Progress], object]
) -> str:
    """Returns the digest of the checkpoint's bytes that were packed."""
    digest, done, total = hashlib.sha256(), 0, sum(span.size for span in layout.spans())
    with ThreadPoolExecutor(threads) as pool:
        for expert in layout.experts:
            on_progress(Progress(stage="sidecar", done=done, total=total))
            pending: deque[Future[bytes]] = deque()
            for stored, part in _pieces(expert, digest.update):
                done += len(stored)
                pending.append(pool.submit(_convert, stored, part))
                if len(pending) > 2 * threads:
                    file.write(pending.popleft().result())
            file.writelines(piece.result() for piece in pending)
            file.write(bytes(-file.tell() % ALIGNMENT))
    on_progress(Progress(stage="sidecar", done=total, total=total))
    return digest.hexdigest()


def _check(program: Program, layout: Layout, path: Path) -> None:
    if not layout.experts:
        raise UnsupportedModelError(f"{program.config_file}: the model has no Experts to pack")
    parts = (part for expert in layout.experts for part in expert.parts)
    if layout.encoding != "lossless" and not any(part.converted for part in parts):
        raise UnsupportedModelError(
            f"{program.config_file}: {layout.encoding} needs Experts in BF16, F16 or F32, with "
            "rows of whole blocks of 32; pack these losslessly"
        )
    # Only a sidecar is ever replaced, which keeps the checkpoint's own files safe.
    if os.path.lexists(path):
        try:
            read_metadata(path)
        except MoeError as error:
            raise ModelFileError(
                f"{path}: exists and is not a sound sidecar, so it is left alone; delete it, or "
                "choose another --output"
            ) from error


def write_sidecar(
    program: Program,
    encoding: Encoding,
    path: Path,
    *,
    threads: int,
    on_progress: Callable[[Progress], object],
) -> None:
    layout = Layout.of(program, encoding)
    _check(program, layout, path)
    source = {
        "source_name": os.fsencode(min(program.files).name).decode(errors="replace"),
        "source_stamps": layout.source_stamps(),
        "source_sample": layout.source_sample(),
        "source_sha256": hashlib.sha256().hexdigest(),  # holds the place of the real one
    }
    header_bytes = len(_header(layout, source))
    size_bytes = header_bytes + sum(expert.size for expert in layout.experts)
    try:
        with writing.replacing(path, size_bytes) as file:
            file.seek(header_bytes)
            source["source_sha256"] = _write_experts(layout, file, threads, on_progress)
            if layout.source_stamps() != source["source_stamps"]:
                cause = "changed during packing; pack it again"
                raise ModelFileError(f"{program.config_file}: {cause}")
            file.seek(0)
            file.write(_header(layout, source))
    except OSError as error:
        raise ModelFileError(
            f"{path}: cannot be written: {error.strerror}; choose another place with --output"
        ) from error

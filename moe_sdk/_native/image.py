"""A sequence's state as bytes, which a worker thread carries to or from a file."""

import threading
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

from moe_sdk._base.errors import ClosedError
from moe_sdk._base.validate import TokenArray
from moe_sdk._native.binding import call, ffi, lib
from moe_sdk._native.engine import Ticket
from moe_sdk._native.model import NativeModel
from moe_sdk._native.protocol import Evaluated
from moe_sdk._planner.placement import Footprint

PART_BYTES = 2 << 20

PieceKind: TypeAlias = Literal["page", "window", "snapshot"]


def piece_bytes(kind: PieceKind, footprint: Footprint) -> int:
    """0 if the model has no such state."""
    if kind == "page":
        return footprint.bare_page_bytes
    return footprint.step_page_bytes if kind == "window" else footprint.snapshot_bytes


def window_pages_at(length: int, footprint: Footprint) -> range:
    """The window pages that a checkpoint at that length needs."""
    if not footprint.window_tokens:
        return range(0)
    first = max(length - footprint.window_tokens, 0)
    return range(first // footprint.page_tokens, -(-length // footprint.page_tokens))


@dataclass(frozen=True, slots=True)
class Piece:
    kind: PieceKind
    end: int
    """How many of the sequence's tokens it depends on."""
    size_bytes: int
    offset: int
    """Within the image. It is negative for a page that the sequence had already."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Outline:
    """Which pieces an image has. csrc/state/image.h gives its form as numbers."""

    length: int
    marks: tuple[int, ...]
    snapshots: tuple[int, ...]
    window_pages: tuple[int, ...]

    @classmethod
    def of(cls, numbers: TokenArray) -> Self:
        length, _, *rest = numbers
        marks, (count, *rest) = rest[: lib.MOE_MARKS], rest[lib.MOE_MARKS :]
        return cls(
            length=length,
            marks=tuple(marks),
            snapshots=tuple(rest[:count]),
            window_pages=tuple(rest[count:]),
        )

    def numbers(self) -> TokenArray:
        marks = (*self.marks, *[0] * (lib.MOE_MARKS - len(self.marks)))
        counted = (len(self.snapshots), *self.snapshots)
        return array("i", (self.length, 0, *marks, *counted, *self.window_pages))

    def regular_from(self, footprint: Footprint) -> int:
        """The length from which it has every one of the model's regular checkpoints."""
        windows = set(self.window_pages)

        def lacks(length: int) -> bool:
            has_snapshot = not footprint.snapshot_bytes or length in self.snapshots
            return not (has_snapshot and windows.issuperset(window_pages_at(length, footprint)))

        step = footprint.checkpoint_tokens or self.length + 1
        return max(filter(lacks, range(step, self.length + 1, step)), default=-1) + 1

    def with_one_checkpoint(self, footprint: Footprint) -> Self:
        pages = tuple(window_pages_at(self.length, footprint))
        return replace(self, snapshots=self.snapshots[-1:], window_pages=pages)

    def pieces(self, footprint: Footprint, image_bytes: int = 0) -> list[Piece]:
        """In their order within an image of that size."""
        size = footprint.page_tokens
        pages = range(-(-self.length // size) if footprint.bare_page_bytes else 0)
        ends: dict[PieceKind, list[int]] = {
            "page": [min((page + 1) * size, self.length) for page in pages],
            "window": [min((page + 1) * size, self.length) for page in self.window_pages],
            "snapshot": list(self.snapshots),
        }
        offset = image_bytes - sum(len(ends[kind]) * piece_bytes(kind, footprint) for kind in ends)
        pieces = []
        for kind in ends:
            for end in ends[kind]:
                pieces.append(Piece(kind, end, piece_bytes(kind, footprint), offset))
                offset += pieces[-1].size_bytes
        return pieces


class Image:
    """It must be entered. Once it is left, a thread that was abandoned with it gets ClosedError."""

    def __init__(self, model: NativeModel, function: Any, *arguments: Any) -> None:
        model.check_open()
        self._ticket = Ticket()
        self._handle = model.engine.start(
            self._ticket.on_event, function, *arguments, makes="image"
        )
        self._lock = threading.Lock()
        self.outline = array("i")
        """Says what the bytes are."""
        self.size_bytes = 0

    async def __aenter__(self) -> Self:
        try:
            await self._ticket.wait()
        except BaseException:
            await self.__aexit__()
            raise
        outline, size = ffi.new("int32_t **"), ffi.new("uint64_t *")
        count = lib.moe_image_describe(self._handle, outline, size)
        self.outline, self.size_bytes = array("i", ffi.unpack(outline[0], count)), size[0]
        return self

    async def __aexit__(self, *_: object) -> None:
        with self._lock:  # which waits for the copying of one piece at most
            ffi.release(self._handle)
            self._handle = None

    @property
    def report(self) -> Evaluated:
        """What the image's sequence holds."""
        return next(each for each in self._ticket.reports if isinstance(each, Evaluated))

    def _move(self, function: Callable[..., int], offset: int, piece: memoryview) -> None:
        with self._lock:
            if self._handle is None:
                raise ClosedError("the call was cancelled")
            call(function, self._handle, offset, ffi.from_buffer("uint8_t[]", piece), len(piece))

    def read(self, offset: int, piece: memoryview) -> None:
        self._move(lib.moe_image_read, offset, piece)

    def write(self, offset: int, piece: memoryview) -> None:
        self._move(lib.moe_image_write, offset, piece)


def for_reading(model: NativeModel, sequence: object, length: int) -> Image:
    """The sequence may go on, or be released, at once."""
    return Image(model, lib.moe_image_take, sequence, length)


def for_writing(
    model: NativeModel, sequence: object, tokens: TokenArray, outline: TokenArray
) -> Image:
    """The sequence holds a prefix of the tokens once every byte has been written.

    It keeps the whole pages that it has of those tokens, and the image lacks them.
    """
    ids, shape = (ffi.from_buffer("int32_t[]", each[:]) for each in (tokens, outline))
    return Image(model, lib.moe_image_give, sequence, ids, len(ids), shape, len(shape))


def parts(size_bytes: int) -> Iterator[tuple[int, memoryview]]:
    """Offsets within that many bytes, and one small buffer to carry the part at each."""
    buffer = memoryview(bytearray(min(size_bytes, PART_BYTES)))
    for offset in range(0, size_bytes, PART_BYTES):
        yield offset, buffer[: size_bytes - offset]

"""A sequence's state as bytes, which a worker thread carries to or from a file."""

import threading
from array import array
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from moe_sdk._base.errors import ClosedError
from moe_sdk._base.validate import TokenArray
from moe_sdk._native.binding import call, ffi, lib
from moe_sdk._native.engine import Ticket
from moe_sdk._native.model import NativeModel
from moe_sdk._native.protocol import Evaluated


class Image:
    """Once it is closed, a thread that was abandoned with it gets ClosedError."""

    def __init__(self, handle: Any) -> None:
        self.report: Evaluated | None = None
        """What the image's sequence holds."""
        self._handle = handle
        self._lock = threading.Lock()
        self.outline = array("i")
        """Says what the bytes are."""
        self.size_bytes = 0

    def describe(self) -> None:
        outline, size = ffi.new("int32_t **"), ffi.new("uint64_t *")
        count = lib.moe_image_describe(self._handle, outline, size)
        self.outline, self.size_bytes = array("i", ffi.unpack(outline[0], count)), size[0]

    def _move(self, function: Callable[..., int], offset: int, piece: memoryview) -> None:
        with self._lock:
            if self._handle is None:
                raise ClosedError("the call was cancelled")
            call(function, self._handle, offset, ffi.from_buffer("uint8_t[]", piece), len(piece))

    def read(self, offset: int, piece: memoryview) -> None:
        self._move(lib.moe_image_read, offset, piece)

    def write(self, offset: int, piece: memoryview) -> None:
        self._move(lib.moe_image_write, offset, piece)

    def close(self) -> None:
        with self._lock:  # which waits for the copying of one piece at most
            ffi.release(self._handle)
            self._handle = None


@asynccontextmanager
async def _opened(model: NativeModel, function: Any, *arguments: Any) -> AsyncIterator[Image]:
    model.check_open()
    ticket = Ticket()
    image = Image(model.engine.start(ticket.on_event, function, *arguments, makes="image"))
    try:
        await ticket.wait()
        image.describe()
        image.report = next(each for each in ticket.reports if isinstance(each, Evaluated))
        yield image
    finally:
        image.close()


def for_reading(
    model: NativeModel, sequence: object, length: int
) -> AbstractAsyncContextManager[Image]:
    """The sequence may go on, or be released, once this has been entered."""
    return _opened(model, lib.moe_image_take, sequence, length)


def for_writing(
    model: NativeModel, sequence: object, tokens: TokenArray, outline: TokenArray
) -> AbstractAsyncContextManager[Image]:
    """The sequence holds a prefix of the tokens once every byte has been written."""
    ids, shape = (ffi.from_buffer("int32_t[]", each[:]) for each in (tokens, outline))
    return _opened(model, lib.moe_image_give, sequence, ids, len(ids), shape, len(shape))

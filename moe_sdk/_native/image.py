"""A sequence's state as bytes, which a worker thread carries to or from a file."""

import threading
from array import array
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from moe_sdk._base.errors import ClosedError
from moe_sdk._base.validate import TokenArray
from moe_sdk._native.binding import call, create, ffi, lib
from moe_sdk._native.model import NativeModel
from moe_sdk._native.ticket import Ticket
from moe_sdk._scheduler.sequence import Sequence


class Image:
    """Once it is closed, a thread that was abandoned with it gets ClosedError."""

    def __init__(self, handle: Any) -> None:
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
async def _made(
    model: NativeModel, start: Callable[[int], Any], on_report: Callable[[Any], None] | None = None
) -> AsyncIterator[Image]:
    work, handles = Ticket(on_report), []
    model.start(lambda ticket: handles.append(start(ticket)), work.on_event)
    image = Image(handles.pop())
    try:
        await work.wait()
        image.describe()
        yield image
    finally:
        image.close()


def taken(
    model: NativeModel, sequence: Sequence, length: int
) -> AbstractAsyncContextManager[Image]:
    """The sequence may go on, or be released, once this has been entered."""
    return _made(
        model,
        lambda ticket: create("image", lib.moe_image_take, sequence.handle, length, ticket),
    )


def given(
    model: NativeModel, sequence: Sequence, tokens: TokenArray, outline: TokenArray
) -> AbstractAsyncContextManager[Image]:
    """The sequence holds some of the tokens once every byte has been written."""
    ids, shape = (ffi.from_buffer("int32_t[]", each[:]) for each in (tokens, outline))
    arguments = (sequence.handle, ids, len(ids), shape, len(shape))
    return _made(
        model,
        lambda ticket: create("image", lib.moe_image_give, *arguments, ticket),
        lambda event: sequence.record(event, tokens),
    )

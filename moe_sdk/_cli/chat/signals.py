"""The signals that stop a reply or end a chat, as a stream."""

import asyncio
import math
import signal
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import anyio


@contextmanager
def received_signals() -> Iterator[AsyncIterator[int]]:
    if sys.platform != "win32":
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
            yield signals
    else:  # whose event loop takes no handlers, and which has Ctrl-Break in place of SIGHUP
        loop = asyncio.get_running_loop()
        sender, signals = anyio.create_memory_object_stream[int](math.inf)

        def handle(number: int, _frame: object) -> None:
            loop.call_soon_threadsafe(sender.send_nowait, number)

        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
        before = [signal.signal(number, handle) for number in numbers]
        try:
            with sender, signals:
                yield signals
        finally:
            for number, handler in zip(numbers, before, strict=True):
                signal.signal(number, handler)

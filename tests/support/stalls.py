"""Measures how long the event loop is kept from other tasks."""

import time
from collections.abc import Awaitable, Callable

import anyio

TICK_SECONDS = 0.005


async def longest_stall(work: Callable[[], Awaitable[object]]) -> float:
    """The most seconds by which a task that ticks beside `work` wakes late."""
    stalls = []

    async def tick() -> None:
        while True:
            started = time.perf_counter()
            await anyio.sleep(TICK_SECONDS)
            stalls.append(time.perf_counter() - started - TICK_SECONDS)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(tick)
        await anyio.sleep(2 * TICK_SECONDS)
        await work()
        await anyio.sleep(2 * TICK_SECONDS)
        tasks.cancel_scope.cancel()
    return max(stalls)

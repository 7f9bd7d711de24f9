"""Waits for what another task, thread or process brings about."""

import anyio


async def until(condition, seconds=60):
    with anyio.fail_after(seconds):
        while not condition():
            await anyio.sleep(0.001)

"""A task group for work of which only the first failure matters."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
import anyio.abc


@asynccontextmanager
async def task_group() -> AsyncIterator[anyio.abc.TaskGroup]:
    """Raises the first exception as itself. The others are usually the same one in other tasks."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
    except BaseExceptionGroup as group:
        if group.split((Exception, SystemExit))[1] is not None:
            raise
        first = group.exceptions[0]
        raise first from first.__cause__

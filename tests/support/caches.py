"""Loads a model with an Expert cache of a chosen size."""

import itertools
import threading
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import moe_sdk
from tests.support.waiting import until

# The shape of the fixture `sparse`.
LAYERS, EXPERTS, TOP_K = 6, 16, 2
KEYS = list(itertools.product(range(LAYERS), range(EXPERTS)))
STORED_EXPERT_BYTES = 3 * 96 * 64 * 4


async def room_for_one(source, **options):
    """The bytes of cache that hold the largest Expert: all that the least budget can keep."""
    plan = await moe_sdk.inspect(source, experts="on_demand", memory=1, **options)
    return plan.expert_cache_bytes - 32 * plan.state_bytes_per_token


@asynccontextmanager
async def cached(source, count, **options):
    size = count * await room_for_one(source)
    async with moe_sdk.load(source, experts="on_demand", expert_cache=size, **options) as model:
        yield model


class Since:
    """`Since(model).bytes_read` is how much that statistic has grown."""

    def __init__(self, model):
        self._model, self._before = model, model.stats()

    def __getattr__(self, name):
        return getattr(self._model.stats(), name) - getattr(self._before, name)


def _other_threads_sleep():
    for task in Path("/proc/self/task").glob("*"):
        with suppress(FileNotFoundError, ProcessLookupError):  # the thread has ended
            state = (task / "stat").read_text().rpartition(")")[2].split()[0]
            if state != "S" and int(task.name) != threading.get_native_id():
                return False
    return True


async def reads_ended():
    """A read ahead can outlast the step that failed, and would hand its error to the next one."""
    await until(_other_threads_sleep)

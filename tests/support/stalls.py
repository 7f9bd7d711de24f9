"""Measures how long this process keeps its event loop from other tasks.

A tick is late because of the process (the loop computes, blocks, or waits for the GIL) or because
of the machine (a thread is ready but has no core). Linux counts the second kind of delay, so it
can be taken off, and one measurement is then enough however busy the machine is.
"""

import ctypes
import os
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import anyio

TICK_SECONDS = 0.005

# Calls through PyDLL keep the GIL. Getting it back after each read would itself delay the loop.
_libc = ctypes.PyDLL(None)
_libc.opendir.restype = _libc.readdir.restype = ctypes.c_void_p
_NAME_OFFSET = 19  # in Linux's struct dirent


def _fields_of(path: str) -> list[bytes]:
    buffer = ctypes.create_string_buffer(256)
    descriptor = _libc.open(path.encode(), os.O_RDONLY)
    if descriptor >= 0:  # the thread may have ended
        _libc.read(descriptor, buffer, len(buffer) - 1)
        _libc.close(descriptor)
    return buffer.value.split()


def _thread_ids() -> list[int]:
    folder, names = ctypes.c_void_p(_libc.opendir(b"/proc/self/task")), []
    while entry := _libc.readdir(folder):
        names.append(ctypes.string_at(entry + _NAME_OFFSET))
    _libc.closedir(folder)
    return [int(name) for name in names if name.isdigit()]


@dataclass
class _Clocks:
    """In seconds, and by thread where it is a dict."""

    wall: float
    stolen: float
    """From the whole virtual machine, by its host."""
    running: dict[int, float]
    waiting_for_a_core: dict[int, float]

    @classmethod
    def read(cls) -> "_Clocks":
        stolen = int(_fields_of("/proc/stat")[8]) / os.sysconf("SC_CLK_TCK")
        clocks = cls(time.perf_counter(), stolen, {}, {})
        for thread in _thread_ids():
            if fields := _fields_of(f"/proc/self/task/{thread}/schedstat"):
                clocks.running[thread] = int(fields[0]) / 1e9
                clocks.waiting_for_a_core[thread] = int(fields[1]) / 1e9
        return clocks


def _growth(before: dict[int, float], after: dict[int, float]) -> dict[int, float]:
    return {thread: seconds - before.get(thread, 0) for thread, seconds in after.items()}


def _own_share(before: _Clocks, after: _Clocks) -> float:
    """The part of the time between two ticks that a machine with free cores would take too."""
    ran = _growth(before.running, after.running)
    waited = _growth(before.waiting_for_a_core, after.waiting_for_a_core)
    python = ran.keys() & {thread.native_id or 0 for thread in threading.enumerate()}
    # A Python thread that loses its core may hold the GIL.
    gap = after.wall - before.wall - (after.stolen - before.stolen)
    gap -= sum(waited[thread] for thread in python)
    # A native thread that loses its core may hold a lock of the kernel's, such as the memory map's.
    native_wait = max((waited[thread] for thread in ran.keys() - python), default=0)
    # Threads wait at the same time too, so no wait excuses the time in which Python was running.
    python_time = min(gap, sum(ran[thread] for thread in python))
    return max(gap - native_wait, python_time, ran[threading.get_native_id()])


async def longest_stall(work: Callable[[], Awaitable[object]], *, own: bool = False) -> float:
    """The most seconds by which a task that ticks beside `work` wakes late.

    With `own`, which needs Linux, the delays that the machine causes are left out.
    """
    read = _Clocks.read if own else lambda: _Clocks(time.perf_counter(), 0, {}, {})
    gaps: list[float] = []
    is_done = False

    async def tick(before: _Clocks) -> None:
        while not (is_done and gaps):
            await anyio.sleep(TICK_SECONDS)
            after = read()
            gaps.append(_own_share(before, after) if own else after.wall - before.wall)
            before = after

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(tick, read())
        await work()
        is_done = True
    return max(gaps) - TICK_SECONDS

"""Every test here runs under the validation layers, and fails if they report anything.

None of them skips: without a device, the layers, or shaders with integer dot products, they fail.
"""

import ctypes
import gc
import os
import subprocess
from pathlib import Path

import pytest

from moe_sdk._native import devices

HERE = Path(__file__).parent
_FAKES = (
    *("type", "heap_bytes", "buffer_bytes", "no_addresses", "wait_milliseconds"),
    *("device_bytes", "largest_pinned", "loss_at_wait", "refusal_at_submission"),
    *("silent_loss_at_submission", "no_integer_dots", "transfer_queue", "portability"),
    "dropped_signals",
)


class Driver:
    """The figures of watched_loader.cpp."""

    def __init__(self, path):
        self.path, self._library = path, ctypes.CDLL(path)

    def __getattr__(self, name):
        return ctypes.c_int64.in_dll(self._library, name).value

    def set(self, name, value):
        ctypes.c_int64.in_dll(self._library, name).value = value

    def fake(self, **fakes):
        for name, value in fakes.items():
            self.set(f"fake_{name}", value)


@pytest.fixture(scope="session")
def watched_loader(tmp_path_factory):
    library = tmp_path_factory.mktemp("loader") / "watched_loader.so"
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC"]
    subprocess.run([*compiler, HERE / "watched_loader.cpp", "-o", library, "-ldl"], check=True)
    return Driver(str(library))


@pytest.fixture(autouse=True)
def driver(watched_loader, monkeypatch):
    monkeypatch.setattr(devices, "LOADER", watched_loader.path)
    watched_loader.fake(**dict.fromkeys(_FAKES, 0))
    for name in ("complaints", "largest_allocation", "unshared_buffers", "batches_after_transfers"):
        watched_loader.set(name, 0)
    yield watched_loader
    if watched_loader.objects:
        gc.collect()
    assert watched_loader.complaints == 0
    assert (watched_loader.objects, watched_loader.device_bytes) == (0, 0)

"""Finds and opens a Runtime's Vulkan devices, and knows what its models have taken of them."""

import contextlib
import dataclasses
import itertools
import logging
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from moe_sdk._base.errors import BackendError
from moe_sdk._native.binding import ffi, fields_of, lib
from moe_sdk._native.engine import Engine
from moe_sdk._native.model import NativeModel
from moe_sdk._planner.devices import Device, DeviceKind, Offload, Share, Speed
from moe_sdk._types.load_options import Backend

_log = logging.getLogger(__name__)

LOADER = "vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1"
# macOS has no loader of its own, and Python does not look where Homebrew or the Vulkan SDK put one.
# MoltenVK also works without a loader.
_MAC_LOADERS = [
    f"{folder}{name}"
    for name in ("libvulkan.1.dylib", "libMoltenVK.dylib")
    for folder in ("", "/opt/homebrew/lib/", "/usr/local/lib/")
]
NOT_BUILT = (
    "this build has no Vulkan backend; install the Vulkan headers and glslc (on Debian, "
    "libvulkan-dev and glslc), and then build moe-sdk again"
)
# The rest is for the driver and the desktop.
_SHARE_OF_FREE_MEMORY = 0.9
# A device that takes longer counts as lost. Drivers themselves reset one after 2 to 10 seconds.
_PATIENCE_SECONDS = {"discrete": 30.0, "integrated": 30.0, "software": 600.0}
_KINDS: dict[int, DeviceKind] = {
    lib.MOE_DEVICE_DISCRETE: "discrete",
    lib.MOE_DEVICE_INTEGRATED: "integrated",
    lib.MOE_DEVICE_SOFTWARE: "software",
}


def is_built() -> bool:
    return bool(lib.moe_has_vulkan())


async def _ask(engine: Engine, function: Callable[..., int], *arguments: Any) -> None:
    await engine.request(function, engine.handle, *arguments).wait()


def _found(engine: Engine) -> Iterator[tuple[Device, str]]:
    """Each device, and what it lacks."""
    info = ffi.new("moe_device_info *")
    for index in itertools.count():
        if not lib.moe_engine_device(engine.handle, index, info):
            return
        fields = fields_of(info)
        lacks, kind = fields.pop("lacks"), _KINDS[fields.pop("kind")]
        fields |= {name: bool(fields[name]) for name in ("has_integer_dots", "has_transfer_queue")}
        yield Device(number=-1, index=index, kind=kind, **fields), lacks


class Devices:
    def __init__(self, backend: Backend, cache_bytes: int | None) -> None:
        self.only_if_faster = backend == "auto"
        self.required = backend == "vulkan"
        self.notes: list[str] = [] if is_built() else [NOT_BUILT]
        self._backend = backend
        self._cache_bytes = cache_bytes
        self._open: list[Device] = []
        self._offloads: weakref.WeakKeyDictionary[NativeModel, Offload] = (
            weakref.WeakKeyDictionary()
        )

    async def open(self, engine: Engine, indices: Sequence[int] | None) -> None:
        """With "auto", what cannot be used becomes a note."""
        if self._backend == "cpu" or (self.only_if_faster and not is_built()):
            return
        chosen: list[Device] = []
        with self._noting_failure():
            chosen = self._choose(await self._find(engine), indices)
        numbers = itertools.count()
        for device in chosen:
            with self._noting_failure():
                patience = _PATIENCE_SECONDS[device.kind]
                await _ask(engine, lib.moe_engine_open_device, device.index, patience)
                number = next(numbers)
                # Nothing about a lone software device is decided by its speed.
                is_timed = device.kind != "software" or len(chosen) > 1
                speed = await self._probe(engine, number) if is_timed else None
                self._open.append(dataclasses.replace(device, number=number, speed=speed))

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BackendError as error:
            if not self.only_if_faster:
                raise
            _log.warning("a Vulkan device is not used: %s", error)
            self.notes.append(str(error))

    async def close(self, engine: Engine) -> None:
        """Off the event loop, since drivers take their time. The engine must have been flushed."""
        if self._backend != "cpu" and engine.is_open:
            lib.moe_engine_close_devices(engine.handle)
            await engine.flush()

    async def _find(self, engine: Engine) -> list[tuple[Device, str]]:
        if not is_built():
            raise BackendError(NOT_BUILT)
        causes = []
        for loader in _MAC_LOADERS if sys.platform == "darwin" else [LOADER]:
            try:
                await _ask(engine, lib.moe_engine_find_devices, loader.encode())
                return list(_found(engine))
            except BackendError as error:
                causes.append(str(error))
        raise BackendError(
            f"no Vulkan device can be used ({causes[0]}); install the Vulkan loader and the "
            "driver of your GPU, or on macOS MoltenVK"
        )

    async def _probe(self, engine: Engine, number: int) -> Speed:
        speed = ffi.new("moe_device_speed *")
        await _ask(engine, lib.moe_engine_probe_device, number, speed)
        return Speed(**fields_of(speed))

    def _choose(
        self, found: Sequence[tuple[Device, str]], indices: Sequence[int] | None
    ) -> list[Device]:
        faults = {device: f"it lacks {lacks}" for device, lacks in found if lacks}
        if self.only_if_faster:
            software = "it is a software device, which only backend='vulkan' uses"
            faults |= {device: software for device, _ in found if device.kind == "software"}
        listing = "; ".join(f"{device}: {faults.get(device, 'usable')}" for device, _ in found)
        listing = listing or "the system has none"
        usable = {device.index: device for device, _ in found if device not in faults}
        if indices is None:
            # Slower kinds would hold the faster ones back.
            kind = min(
                (each.kind for each in usable.values()),
                key=list(_KINDS.values()).index,
                default=None,
            )
            cards = {each.card: each for each in reversed(usable.values()) if each.kind == kind}
            indices = sorted(each.index for each in cards.values())
            indices = indices if kind == "discrete" else indices[:1]
        if not indices:
            raise BackendError(f"no Vulkan device can be used ({listing})")
        for index in indices:
            if index not in usable:
                raise BackendError(f"Vulkan device {index} cannot be used ({listing})")
        self.notes += [
            f"{device} is not used: {faults.get(device, 'devices= does not name it')}"
            for device, _ in found
            if device.index not in indices and device.kind != "software"
        ]
        return [usable[index] for index in indices]

    def _shares(self) -> list[Share]:
        offloads = [offload for model, offload in self._offloads.items() if model.is_open]
        return [share for offload in offloads for share in offload.shares]

    def available(self) -> list[Device]:
        """With the memory that other models have left. One that was opened twice has half each."""
        shares = self._shares()

        def free_bytes(device: Device) -> int:
            twins = sum(other.card == device.card for other in self._open)
            taken = sum(each.device_bytes for each in shares if each.device.number == device.number)
            return int(device.free_bytes * _SHARE_OF_FREE_MEMORY) // twins - taken

        return [dataclasses.replace(each, free_bytes=free_bytes(each)) for each in self._open]

    def free_cache_bytes(self) -> int | None:
        if self._cache_bytes is None:
            return None
        return self._cache_bytes - sum(share.cache_bytes for share in self._shares())

    def reserve(self, model: NativeModel, offload: Offload) -> None:
        """Until the model is closed or dropped."""
        self._offloads[model] = offload

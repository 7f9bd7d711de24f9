"""Vulkan devices, and what a model needs of them, as plain records. moe_devices.h has the rest."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

DeviceKind: TypeAlias = Literal["discrete", "integrated", "software"]

MOST_PAGES = 32768
UPLOAD_BYTES = 8 << 20


class Sizes(enum.IntFlag):
    """The batches for which something runs on a device."""

    FEW = 1
    MANY = 2
    ALL = 3


class Part(enum.IntFlag):
    PROJECTIONS = 1
    ATTENTION = 2
    FEED_FORWARD = 4
    EXPERTS = 8
    HEAD = 16


@dataclass(frozen=True, kw_only=True, slots=True)
class Speed:
    round_trip_seconds: float
    few: float
    """Seconds for each byte of weights, like the next three."""
    many: float
    cpu_few: float
    cpu_many: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Device:
    number: int
    """Among those that the Runtime has opened."""
    index: int
    """Among those that the system has."""
    name: str
    kind: DeviceKind
    card: int
    """The same for one GPU under two drivers."""
    free_bytes: int
    largest_buffer_bytes: int
    speed: Speed | None = None

    @property
    def shares_memory(self) -> bool:
        """With the host, whose budget then pays for it."""
        return self.kind != "discrete"

    def __str__(self) -> str:
        return f"device {self.index} ({self.name})"


@dataclass(frozen=True, kw_only=True, slots=True)
class Needs:
    """Of one layer, or of the head, with all of its parts on a device."""

    parts: Part
    left_parts: Part
    left_format: str
    weight_bytes: int
    scratch_bytes: int
    pinned_bytes: int
    page_bytes: int
    window: int
    slot_bytes: int
    first_key: int
    experts: int


@dataclass(frozen=True, kw_only=True, slots=True)
class ModelNeeds:
    layers: Sequence[Needs]
    head: Needs

    @property
    def scratch_bytes(self) -> int:
        return max(each.scratch_bytes for each in (*self.layers, self.head))

    @property
    def pinned_bytes(self) -> int:
        return max(each.pinned_bytes for each in (*self.layers, self.head))


@dataclass(frozen=True, kw_only=True, slots=True)
class Pool:
    slot_bytes: int
    slots: int
    keys: Sequence[int]
    """Of the Experts that may take its slots."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Share:
    """What one device does of a model."""

    device: Device
    layers: range
    dense: Sizes
    experts: Sizes
    head: Sizes
    parts: Mapping[Part, Sizes]
    weight_bytes: int
    scratch_bytes: int
    pinned_bytes: int
    pages: int
    window_pages: int
    kv_bytes: int
    pools: Sequence[Pool] = ()

    @property
    def cache_bytes(self) -> int:
        return sum(pool.slot_bytes * pool.slots for pool in self.pools)

    @property
    def device_bytes(self) -> int:
        return self.weight_bytes + self.scratch_bytes + self.kv_bytes + self.cache_bytes

    @property
    def host_bytes(self) -> int:
        return self.pinned_bytes + self.device_bytes * self.device.shares_memory


@dataclass(frozen=True, kw_only=True, slots=True)
class Offload:
    shares: Sequence[Share] = ()
    notes: Sequence[str] = ()
    """What stays on the CPU, and why."""

    @property
    def host_bytes(self) -> int:
        return sum(share.host_bytes for share in self.shares)

    @property
    def pools(self) -> list[Pool]:
        return [pool for share in self.shares for pool in share.pools]

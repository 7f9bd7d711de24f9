"""Records of Vulkan devices, a model's needs and its offload. moe_devices.h explains the fields."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

DeviceKind: TypeAlias = Literal["discrete", "integrated", "software"]

MOST_PAGES = 32768
LEAST_SNAPSHOTS = 2
PROBE_ROWS = 32
UPLOAD_BYTES = 8 << 20


class Sizes(enum.IntFlag):
    """The batch sizes at which a part runs on a device: few rows in decode, many in prefill."""

    FEW = 1
    MANY = 2
    ALL = 3


class Part(enum.IntFlag):
    PROJECTIONS = 1
    ATTENTION = 2
    FEED_FORWARD = 4
    EXPERTS = 8
    HEAD = 16
    RECURRENCE = 32


@dataclass(frozen=True, kw_only=True, slots=True)
class Speed:
    round_trip_seconds: float
    few: float
    """This field and the next four are in seconds for each byte of weights."""
    many: float
    cpu_few: float
    cpu_many: float
    upload: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Device:
    number: int
    """Its place among the devices that the Runtime has opened."""
    index: int
    """Its place among all the system's devices."""
    name: str
    kind: DeviceKind
    card: int
    """Identifies the GPU, which two drivers may list as two devices."""
    free_bytes: int
    largest_buffer_bytes: int
    has_integer_dots: bool
    has_transfer_queue: bool
    speed: Speed | None = None

    @property
    def shares_memory(self) -> bool:
        """Whether the device uses the host's memory, and so is charged to the host's budget."""
        return self.kind != "discrete"

    def __str__(self) -> str:
        return f"device {self.index} ({self.name})"


@dataclass(frozen=True, kw_only=True, slots=True)
class Needs:
    """What one layer, or the output head, needs to have all of its parts on a device."""

    parts: Part
    left_parts: Part
    weight_bytes: int
    scratch_bytes: int
    pinned_bytes: int
    snapshot_bytes: int
    page_bytes: int
    window: int
    slot_bytes: int
    first_key: int
    experts: int

    @property
    def least_bytes(self) -> int:
        """With the least state that it can run with."""
        return self.weight_bytes + self.page_bytes + LEAST_SNAPSHOTS * self.snapshot_bytes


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
    """The keys of the Experts that may take the pool's slots."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Share:
    """The part of a model that is offloaded to one device."""

    device: Device
    layers: range
    sizes: Sizes
    head: Sizes
    parts: Mapping[Part, Sizes]
    weight_bytes: int
    scratch_bytes: int
    pinned_bytes: int
    pages: int
    window_pages: int
    snapshots: int
    state_bytes: int
    """Of the pages and the snapshots."""
    streamed_tokens: int
    piece_operations: float
    pools: Sequence[Pool] = ()

    @property
    def cache_bytes(self) -> int:
        return sum(pool.slot_bytes * pool.slots for pool in self.pools)

    @property
    def device_bytes(self) -> int:
        return self.weight_bytes + self.scratch_bytes + self.state_bytes + self.cache_bytes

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

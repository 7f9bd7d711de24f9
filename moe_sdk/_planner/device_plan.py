"""What one device does of a model, as users see it."""

from collections import defaultdict
from dataclasses import dataclass

from moe_sdk._planner.devices import DeviceKind, Part, Share, Sizes
from moe_sdk._planner.placement import format_size

_NAMES = {
    Part.PROJECTIONS: "projections",
    Part.ATTENTION: "attention",
    Part.FEED_FORWARD: "feed-forwards",
    Part.EXPERTS: "Experts",
    Part.HEAD: "head",
}


@dataclass(frozen=True, kw_only=True, slots=True)
class DevicePlan:
    """One entry of `Plan.devices`."""

    index: int
    """As `devices=` takes it."""
    name: str
    kind: DeviceKind
    layers: tuple[int, ...]
    decode_parts: tuple[str, ...]
    """What it runs for a step of up to 8 tokens: any of "projections", "attention",
    "feed-forwards" (dense ones, and shared Experts), "Experts" and "head"."""
    prefill_parts: tuple[str, ...]
    """The same, for larger steps."""
    dense_bytes: int
    scratch_bytes: int
    kv_bytes: int
    kv_tokens: int
    """A step whose sessions hold more than this between them attends on the CPU."""
    expert_cache_bytes: int
    host_bytes: int
    """What it takes of the Runtime's `memory`."""

    def _work(self) -> str:
        parts = defaultdict(list)
        for name in _NAMES.values():
            if name in self.decode_parts:
                parts["" if name in self.prefill_parts else " in decode"].append(name)
            elif name in self.prefill_parts:
                parts[" in prefill"].append(name)
        work = "; ".join(", ".join(names) + when for when, names in parts.items())
        return f"layers {self.layers[0]} to {self.layers[-1]}: {work}" if self.layers else work

    def __str__(self) -> str:
        sizes = {
            "dense": self.dense_bytes,
            "Expert cache": self.expert_cache_bytes,
            f"KV for {self.kv_tokens} tokens": self.kv_bytes,
            "scratch": self.scratch_bytes,
        }
        memory = ", ".join(f"{format_size(size)} {name}" for name, size in sizes.items() if size)
        host = f"{format_size(self.host_bytes)} of the budget"
        return f"{self.name}, {self.kind}\n{self._work()}\n{memory}; {host}"


def plan_of(share: Share, page_tokens: int) -> DevicePlan:
    def parts(size: Sizes) -> tuple[str, ...]:
        return tuple(name for part, name in _NAMES.items() if size & share.parts.get(part, 0))

    return DevicePlan(
        index=share.device.index,
        name=share.device.name,
        kind=share.device.kind,
        layers=tuple(share.layers),
        decode_parts=parts(Sizes.FEW),
        prefill_parts=parts(Sizes.MANY),
        dense_bytes=share.weight_bytes,
        scratch_bytes=share.scratch_bytes,
        kv_bytes=share.kv_bytes,
        kv_tokens=(share.pages or share.window_pages) * page_tokens,
        expert_cache_bytes=share.cache_bytes,
        host_bytes=share.host_bytes,
    )

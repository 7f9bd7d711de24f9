"""Forecasts the CPU's decode speed, from the bytes that a token reads and how fast they come."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from moe_sdk._compiler.binding import Program
from moe_sdk._planner.placement import format_size
from moe_sdk._planner.plan import Plan

# A model's products are small, and wait for each other. One large product was timed.
_SHARE_OF_TIMED_SPEED = 0.85
# A disk was timed with many reads under way. A layer's reads start on an idle one, and end with one
# alone, which costs about as much time as this many more bytes.
_BYTES_LOST_PER_LAYER = 2 << 20


class Format(NamedTuple):
    name: str
    is_scaled: bool
    """Whether its scales are in a tensor of their own."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Traffic:
    """The bytes of weights that one token reads."""

    dense: Mapping[Format, float]
    experts: Mapping[Format, float]

    @property
    def formats(self) -> list[Format]:
        return sorted({*self.dense, *self.experts})


@dataclass(frozen=True, kw_only=True, slots=True)
class Forecast:
    tokens_per_second: float
    bytes_per_token: int
    memory_bytes_per_second: int
    """In this model's formats, some of which are limited by the CPU."""
    disk_bytes_per_token: int
    disk_bytes_per_second: int | None

    def __str__(self) -> str:
        rounded = float(f"{self.tokens_per_second:.2g}")
        text = (
            f"about {rounded:g} tokens a second on the CPU, early in a chat. This is an estimate:\n"
            f"a token reads {format_size(self.bytes_per_token)} at "
            f"{format_size(self.memory_bytes_per_second)} a second"
        )
        if self.disk_bytes_per_second is not None:
            text += (
                f", and perhaps {format_size(self.disk_bytes_per_token)} of it from disk at "
                f"{format_size(self.disk_bytes_per_second)} a second"
            )
        return text


def traffic_of(program: Program) -> Traffic:
    model = program.model
    shares = {
        weight: mixture.top_k / len(mixture.experts)
        for mixture in program.mixtures().values()
        for expert in mixture.experts
        for _, linear in expert._linears()
        for weight in (linear.weight, linear.bias)
    }
    # A token reads only a few rows of these.
    tables = {model.embedding} - {model.head}
    for layer in model.layers:
        tables.update(
            shard for each in layer._in_full().sublayers for shard in getattr(each, "table", ())
        )
    dense, experts = defaultdict[Format, float](float), defaultdict[Format, float](float)
    for weight, tensor in program.tensors.items():
        if weight in tables or len(tensor.shape) != 2 or tensor.format.name in ("I32", "I64"):
            continue
        kind = Format(tensor.format.name, tensor.scales is not None)
        if weight in shares:
            experts[kind] += tensor.size_bytes * shares[weight]
        else:
            dense[kind] += tensor.size_bytes
    return Traffic(dense=dense, experts=experts)


def missed_share(plan: Plan) -> float:
    """Of a token's Experts. The square fits the hit rates that docs/performance.md gives."""
    if plan.experts == "eager":
        return 0
    return (1 - min(1, plan.expert_cache_bytes / plan.expert_bytes)) ** 2


def forecast(
    plan: Plan,
    traffic: Traffic,
    *,
    state_bytes: int,
    memory_seconds: Mapping[Format, float],
    disk_seconds: float | None,
) -> Forecast:
    """Times are for each byte. Each token reads `state_bytes` of recurrent state, and writes it."""
    reads = (*traffic.dense.items(), *traffic.experts.items())
    memory = sum(size * memory_seconds[kind] for kind, size in reads) / _SHARE_OF_TIMED_SPEED
    memory += 2 * state_bytes * min(memory_seconds.values())
    total_bytes = sum(size for _, size in reads) + 2 * state_bytes
    missed = missed_share(plan)
    disk_bytes = sum(traffic.experts.values()) * missed
    reading_layers = plan.layers * (1 - (1 - missed) ** plan.experts_per_token)
    disk = (disk_bytes + reading_layers * _BYTES_LOST_PER_LAYER) * (disk_seconds or 0)
    # Reads overlap with some products, but take about as much of the CPU as that saves.
    seconds = memory + disk
    return Forecast(
        tokens_per_second=1 / seconds,
        bytes_per_token=round(total_bytes),
        memory_bytes_per_second=round(total_bytes / memory),
        disk_bytes_per_token=round(disk_bytes),
        disk_bytes_per_second=round(1 / disk_seconds) if disk_seconds else None,
    )

"""Plans what to offload to each device: whole layers first, then sequence state, then Experts.

Every token reads every dense weight, so dense weights gain the most from a device's memory.
"""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from moe_sdk._planner.devices import (
    LEAST_SNAPSHOTS,
    MOST_PAGES,
    PROBE_ROWS,
    UPLOAD_BYTES,
    Device,
    ModelNeeds,
    Needs,
    Offload,
    Part,
    Pool,
    Share,
    Sizes,
)
from moe_sdk._planner.placement import STEP_TOKEN_CHOICES

# Codebooks, and the padding of weights that are cut into pieces.
_SLACK_BYTES = 64 << 10
_SHARE_FOR_DENSE = 7 / 8
# These three are of what the dense weights leave.
_SHARE_FOR_SNAPSHOTS = 1 / 8
_SHARE_FOR_KV = 1 / 4
_SHARE_FOR_A_GIVEN_CONTEXT = 3 / 4
# A reply takes two, or three with drafts.
_MOST_SNAPSHOTS = 12
# Several sessions attend at once, so there is room for this many even with a shorter context.
_LEAST_KV_TOKENS = {"discrete": 32768, "integrated": 8192, "software": 8192}
# Drivers reset a device whose work takes two seconds. These should take a small part of one.
_PIECE_OPERATIONS = {"discrete": 1e11, "integrated": 1e10, "software": 1e10}
# "auto" gives up exact results only for a clear gain.
_MOST_SHARE_OF_CPU_TIME = 0.8

_NONE = Sizes(0)
_MIXING = Part.ATTENTION | Part.RECURRENCE


@dataclass(frozen=True, kw_only=True, slots=True)
class OffloadOptions:
    only_if_faster: bool
    """A part goes to a device only if that is faster there."""
    cache_bytes: int | None
    """The size of the Expert caches of all devices together; None for as much as fits."""
    host_bytes: int
    """How much of the host's budget the devices may take."""
    context_length: int
    context_is_given: bool
    page_tokens: int
    on_demand: bool
    top_k: int


@dataclass(frozen=True, kw_only=True, slots=True)
class _Candidate:
    """A usable device, its free memory, and the batch sizes at which it would run each part."""

    device: Device
    room_bytes: int
    sizes: Sizes
    head: Sizes
    caches_experts: bool

    @property
    def score(self) -> float:
        return self.room_bytes / (self.device.speed.few if self.device.speed else 1)

    def layers_that_fit(self, layers: Sequence[Needs]) -> int:
        """How many of `layers`, from the first on, the device has room for."""
        room = self.room_bytes * _SHARE_FOR_DENSE
        for count, layer in enumerate(layers):
            room -= layer.least_bytes
            if room < 0:
                return count
        return len(layers)


def _faster_sizes(device: Device, few_bytes: float, many_bytes: float, round_trips: float) -> Sizes:
    speed = device.speed
    if speed is None:
        return _NONE
    waiting = round_trips * speed.round_trip_seconds
    few = waiting + few_bytes * speed.few < _MOST_SHARE_OF_CPU_TIME * few_bytes * speed.cpu_few
    many = waiting + many_bytes * speed.many < _MOST_SHARE_OF_CPU_TIME * many_bytes * speed.cpu_many
    return Sizes(Sizes.FEW * few | Sizes.MANY * many)


def streamed_tokens(device: Device) -> int:
    """The fewest tokens for which an Expert is better uploaded than run on the CPU, or 0."""
    speed = device.speed
    if speed is None:
        return 0

    def seconds(few: float, many: float, tokens: int) -> float:
        return few + max(0, many - few) * (tokens - 1) / (PROBE_ROWS - 1)

    for tokens in range(1, max(STEP_TOKEN_CHOICES) + 1):
        # An Expert is uploaded while the one before it runs.
        streamed = max(speed.upload, seconds(speed.few, speed.many, tokens))
        if streamed < _MOST_SHARE_OF_CPU_TIME * seconds(speed.cpu_few, speed.cpu_many, tokens):
            return tokens
    return 0


def _candidate(
    device: Device, room_bytes: int, needs: ModelNeeds, options: OffloadOptions
) -> _Candidate:
    sizes = head = Sizes.ALL
    caches_experts = options.cache_bytes != 0
    if options.only_if_faster:
        dense_bytes = statistics.fmean(layer.weight_bytes for layer in needs.layers)
        # It counts on half of a step's Experts being there.
        half_bytes = (
            statistics.fmean(layer.slot_bytes for layer in needs.layers) / 2 * caches_experts
        )
        few_bytes = dense_bytes + half_bytes * options.top_k
        many_bytes = dense_bytes + half_bytes * max(layer.experts for layer in needs.layers)
        round_trips = 1 + statistics.fmean(bool(each.left_parts & _MIXING) for each in needs.layers)
        sizes = _faster_sizes(device, few_bytes, many_bytes, round_trips)
        head = _faster_sizes(device, needs.head.weight_bytes, needs.head.weight_bytes, 1)
        if options.on_demand:  # the host drops what a device holds, so every step must use it
            # A device with memory of its own beats the disk, however slow it is.
            caches_experts &= Sizes.FEW in sizes or not device.shares_memory
            sizes = Sizes.ALL if caches_experts else sizes
    return _Candidate(
        device=device, room_bytes=room_bytes, sizes=sizes, head=head, caches_experts=caches_experts
    )


def _pinned_bytes(needs: ModelNeeds) -> int:
    return needs.pinned_bytes + 2 * UPLOAD_BYTES


def _candidates(
    devices: Sequence[Device], needs: ModelNeeds, options: OffloadOptions, notes: list[str]
) -> Iterator[_Candidate]:
    host_bytes = options.host_bytes // len(devices) - _pinned_bytes(needs)
    for device in devices:
        room_bytes = device.free_bytes
        room_bytes = min(room_bytes, host_bytes) if device.shares_memory else room_bytes
        room_bytes -= needs.scratch_bytes + _SLACK_BYTES
        candidate = _candidate(device, room_bytes, needs, options)
        if needs.scratch_bytes > device.largest_buffer_bytes:
            notes.append(f"{device} is not used: its buffers are too small for this model")
        elif host_bytes < 0:
            notes.append(f"{device} is not used: the memory budget has no room to feed it")
        elif room_bytes <= 0 or not candidate.layers_that_fit(needs.layers):
            notes.append(f"{device} is not used: there is too little memory for it")
        elif not candidate.sizes | candidate.head:
            notes.append(f"{device} is not used: the CPU was measured to be as fast")
        else:
            yield candidate


def _with_one_head(candidates: Sequence[_Candidate], head: Needs) -> list[_Candidate]:
    """The head has the most bytes for its round trip, so it gets its room first."""
    able = [each for each in candidates if each.head and 2 * head.weight_bytes <= each.room_bytes]
    chosen = max(able, key=lambda each: each.score, default=None)
    return [
        dataclasses.replace(each, room_bytes=each.room_bytes - head.weight_bytes)
        if each is chosen
        else dataclasses.replace(each, head=_NONE)
        for each in candidates
    ]


def _layer_ranges(candidates: Sequence[_Candidate], layers: Sequence[Needs]) -> Iterator[range]:
    """Each device gets layers by its memory times its speed, and more if the rest lack room."""
    first = 0
    for place, candidate in enumerate(candidates):
        later = [each for each in candidates[place + 1 :] if each.sizes]
        left = least = len(layers) - first
        for each in reversed(later):
            least -= each.layers_that_fit(layers[first : first + least][::-1])
        fair = round(left * candidate.score / (candidate.score + sum(each.score for each in later)))
        count = min(max(fair, least), candidate.layers_that_fit(layers[first:]))
        count = count if candidate.sizes else 0
        yield range(first, first + count)
        first += count


def _pages(
    device: Device, layers: Sequence[Needs], spare_bytes: int, options: OffloadOptions
) -> int:
    """How many KV pages these layers get, which share one pool. The first is paid for already."""
    if not layers:
        return 0
    window = max(layer.window for layer in layers)
    context = min(2 * window, options.context_length) if window else options.context_length

    def pages(tokens: int, share: float) -> int:
        fitting = 1 + int(spare_bytes * share) // sum(layer.page_bytes for layer in layers)
        return min(-(-tokens // options.page_tokens), fitting)

    usual = pages(max(context, _LEAST_KV_TOKENS[device.kind]), _SHARE_FOR_KV)
    return min(
        max(usual, pages(context, _SHARE_FOR_A_GIVEN_CONTEXT * options.context_is_given)),
        MOST_PAGES,
        max(1, device.largest_buffer_bytes // max(layer.page_bytes for layer in layers)),
    )


def _snapshots(device: Device, layers: Sequence[Needs], spare_bytes: int) -> int:
    sizes = [layer.snapshot_bytes for layer in layers]
    if not any(sizes):
        return 0
    fitting = LEAST_SNAPSHOTS + int(spare_bytes * _SHARE_FOR_SNAPSHOTS) // sum(sizes)
    most = min(fitting, _MOST_SNAPSHOTS, device.largest_buffer_bytes // max(sizes))
    return max(LEAST_SNAPSHOTS, most)


def _share(
    candidate: _Candidate, layer_range: range, needs: ModelNeeds, options: OffloadOptions
) -> Share:
    device, layers = candidate.device, needs.layers[layer_range.start : layer_range.stop]
    spare_bytes = candidate.room_bytes - sum(layer.least_bytes for layer in layers)
    snapshots = _snapshots(device, layers, spare_bytes)
    snapshot_bytes = sum(layer.snapshot_bytes for layer in layers)
    spare_bytes -= (snapshots - LEAST_SNAPSHOTS) * snapshot_bytes
    windowed = [layer for layer in layers if layer.page_bytes and layer.window]
    full = [layer for layer in layers if layer.page_bytes and not layer.window]
    window_pages = _pages(device, windowed, spare_bytes // (2 if full else 1), options)
    window_page_bytes = sum(layer.page_bytes for layer in windowed)
    pages = _pages(device, full, spare_bytes - (window_pages - 1) * window_page_bytes, options)

    parts = {
        part: candidate.sizes
        for part in (Part.PROJECTIONS, Part.ATTENTION, Part.RECURRENCE, Part.FEED_FORWARD)
        if any(part in layer.parts for layer in layers)
    }
    streams = Sizes.MANY in candidate.sizes and any(layer.experts for layer in layers)
    return Share(
        device=device,
        layers=layer_range,
        sizes=candidate.sizes,
        head=candidate.head,
        parts=parts | ({Part.HEAD: candidate.head} if candidate.head else {}),
        weight_bytes=sum(layer.weight_bytes for layer in layers)
        + needs.head.weight_bytes * bool(candidate.head)
        + _SLACK_BYTES,
        scratch_bytes=needs.scratch_bytes,
        pinned_bytes=_pinned_bytes(needs),
        pages=pages,
        window_pages=window_pages,
        snapshots=snapshots,
        state_bytes=window_pages * window_page_bytes
        + pages * sum(layer.page_bytes for layer in full)
        + snapshots * snapshot_bytes,
        streamed_tokens=streamed_tokens(device) if streams else 0,
        piece_operations=_PIECE_OPERATIONS[device.kind],
    )


def _keys_by_size(share: Share, needs: ModelNeeds) -> dict[int, list[int]]:
    keys: dict[int, list[int]] = defaultdict(list)
    for layer in needs.layers[share.layers.start : share.layers.stop]:
        if 0 < layer.slot_bytes <= share.device.largest_buffer_bytes:
            keys[layer.slot_bytes].extend(range(layer.first_key, layer.first_key + layer.experts))
    return keys


def _all_bytes(keys: dict[int, list[int]]) -> int:
    return sum(size * len(each) for size, each in keys.items())


def _pools(keys: dict[int, list[int]], cache_bytes: int) -> Iterator[Pool]:
    wanted_bytes = _all_bytes(keys)
    for size in sorted(keys, reverse=True):
        count = len(keys[size])
        slots = min(count, cache_bytes * count // wanted_bytes)
        cache_bytes, wanted_bytes = cache_bytes - slots * size, wanted_bytes - count * size
        if slots:
            yield Pool(slot_bytes=size, slots=slots, keys=keys[size])


def _with_pools(
    shares: Sequence[Share], rooms: Sequence[int], needs: ModelNeeds, options: OffloadOptions
) -> list[Share]:
    """Each device caches the same fraction of its Experts, and passes on bytes it cannot hold."""
    keys = [_keys_by_size(share, needs) for share in shares]
    full_bytes = [_all_bytes(each) for each in keys]
    wanted_bytes, result = sum(full_bytes), list(shares)
    left_bytes = wanted_bytes if options.cache_bytes is None else options.cache_bytes
    for at in sorted(range(len(shares)), key=lambda at: rooms[at] / max(1, full_bytes[at])):
        share = shares[at]
        # By default, a device that shares the host's memory leaves the host half of the room.
        halve = share.device.shares_memory and options.cache_bytes is None
        fair_bytes = left_bytes * full_bytes[at] // max(1, wanted_bytes)
        pools = list(_pools(keys[at], min(fair_bytes, rooms[at] // (2 if halve else 1))))
        parts = {**share.parts, **({Part.EXPERTS: share.sizes} if pools else {})}
        result[at] = dataclasses.replace(share, pools=pools, parts=parts)
        left_bytes -= result[at].cache_bytes
        wanted_bytes -= full_bytes[at]
    return result


def _cpu_notes(needs: ModelNeeds, shares: Sequence[Share]) -> Iterator[str]:
    placed = sum(len(share.layers) for share in shares)
    if 0 < placed < len(needs.layers):
        yield f"layers from {placed} on stay on the CPU: the devices have no room for them"
    elif not placed and any(share.parts for share in shares):
        yield "all layers stay on the CPU: no device has the room for one, or the speed"
    if any(Part.EXPERTS in each.left_parts for each in needs.layers):
        yield "Experts that work in a latent, or differ within their layer, stay on the CPU"
    if any(each.left_parts & _MIXING for each in needs.layers):
        yield "sparse, compressed and very wide mixers keep their state, and mix, on the CPU"
    for share in shares:
        if not share.device.has_integer_dots:
            yield f"{share.device} multiplies in floats: it or this build has no integer dots"
    if not any(share.head for share in shares):
        yield "the head stays on the CPU: no device has the room for it, or the speed"


def plan_offload(devices: Sequence[Device], needs: ModelNeeds, options: OffloadOptions) -> Offload:
    notes: list[str] = []
    candidates = _with_one_head(list(_candidates(devices, needs, options, notes)), needs.head)
    ranges = _layer_ranges(candidates, needs.layers)
    shares = [
        _share(candidate, layer_range, needs, options)
        for candidate, layer_range in zip(candidates, ranges, strict=True)
    ]
    rooms = [
        candidate.room_bytes
        - share.state_bytes
        - sum(needs.layers[layer].weight_bytes for layer in share.layers)
        if candidate.caches_experts
        else 0
        for candidate, share in zip(candidates, shares, strict=True)
    ]
    shares = _with_pools(shares, rooms, needs, options)
    notes += [f"{each.device} is not used: it got no part" for each in shares if not each.parts]
    notes += _cpu_notes(needs, shares) if shares else ()
    used = [share for share in shares if share.parts]
    return Offload(shares=used, notes=notes)

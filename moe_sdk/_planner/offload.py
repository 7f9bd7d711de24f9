"""Plans what to offload to each device: whole layers first, then KV pages, then Experts.

Every token reads every dense weight, so dense weights gain the most from a device's memory.
"""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from moe_sdk._planner.devices import (
    MOST_PAGES,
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

# Codebooks, and the padding of weights that are cut into pieces.
_SLACK_BYTES = 64 << 10
_SHARE_FOR_DENSE = 7 / 8
_SHARE_FOR_KV = 1 / 4  # of what the dense weights leave
# Several sessions attend at once, so there is room for this many even with a shorter context.
_LEAST_KV_TOKENS = {"discrete": 32768, "integrated": 8192, "software": 8192}
# Mesa's software driver silently ends a shader's loops after 65535 turns.
_MOST_SOFTWARE_KV_TOKENS = 16384
# "auto" gives up exact results only for a clear gain.
_MOST_SHARE_OF_CPU_TIME = 0.8

_NONE = Sizes(0)


@dataclass(frozen=True, kw_only=True, slots=True)
class OffloadOptions:
    only_if_faster: bool
    """A part goes to a device only if that is faster there."""
    cache_bytes: int | None
    """The size of the Expert caches of all devices together; None for as much as fits."""
    host_bytes: int
    """How much of the host's budget the devices may take."""
    context_length: int
    page_tokens: int
    on_demand: bool
    top_k: int


@dataclass(frozen=True, kw_only=True, slots=True)
class _Candidate:
    """A usable device, its free memory, and the batch sizes at which it would run each part."""

    device: Device
    room_bytes: int
    dense: Sizes
    experts: Sizes
    head: Sizes

    @property
    def score(self) -> float:
        return self.room_bytes / (self.device.speed.few if self.device.speed else 1)

    def layers_that_fit(self, layers: Sequence[Needs]) -> int:
        """How many of `layers`, from the first on, the device has room for."""
        room = self.room_bytes * _SHARE_FOR_DENSE
        for count, layer in enumerate(layers):
            room -= layer.weight_bytes if self.dense else 0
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


def _round_trips(layer: Needs) -> int:
    mixer = 1 if Part.ATTENTION in layer.parts else 2 * (Part.PROJECTIONS in layer.parts)
    return mixer + (Part.FEED_FORWARD in layer.parts)


def _candidate(
    device: Device, room_bytes: int, needs: ModelNeeds, options: OffloadOptions
) -> _Candidate:
    dense = experts = head = Sizes.ALL
    mixtures = [layer for layer in needs.layers if layer.experts]
    if options.only_if_faster:
        layer_bytes = statistics.fmean(layer.weight_bytes for layer in needs.layers)
        round_trips = statistics.fmean(map(_round_trips, needs.layers))
        dense = _faster_sizes(device, layer_bytes, layer_bytes, round_trips)
        head = _faster_sizes(device, needs.head.weight_bytes, needs.head.weight_bytes, 1)
        # A device with memory of its own beats the disk, however slow it is.
        if mixtures and (device.shares_memory or not options.on_demand):
            half_bytes = statistics.fmean(layer.slot_bytes for layer in mixtures) / 2
            experts = _faster_sizes(
                device, half_bytes * options.top_k, half_bytes * mixtures[0].experts, 1
            )
            if options.on_demand:  # the host drops what a device holds, so every step must use it
                experts = Sizes.ALL if Sizes.FEW in experts else _NONE
    return _Candidate(
        device=device,
        room_bytes=room_bytes,
        dense=dense,
        experts=experts if mixtures and options.cache_bytes != 0 else _NONE,
        head=head if needs.head.parts else _NONE,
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
        elif not candidate.dense | candidate.experts | candidate.head:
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
        later = [each for each in candidates[place + 1 :] if each.dense | each.experts]
        left = least = len(layers) - first
        for each in reversed(later):
            least -= each.layers_that_fit(layers[first : first + least][::-1])
        fair = round(left * candidate.score / (candidate.score + sum(each.score for each in later)))
        count = min(max(fair, least), candidate.layers_that_fit(layers[first:]))
        count = count if candidate.dense | candidate.experts else 0
        yield range(first, first + count)
        first += count


def _pages(
    device: Device, layers: Sequence[Needs], room_bytes: int, options: OffloadOptions
) -> int:
    """How many KV pages the device gets for these layers, which share one pool."""
    if not layers:
        return 0
    tokens = _LEAST_KV_TOKENS[device.kind]
    window = max(layer.window for layer in layers)
    tokens = max(
        tokens, min(2 * window, options.context_length) if window else options.context_length
    )
    if device.kind == "software":
        tokens = min(tokens, _MOST_SOFTWARE_KV_TOKENS)
    return min(
        -(-tokens // options.page_tokens),
        MOST_PAGES,
        room_bytes // sum(layer.page_bytes for layer in layers),
        device.largest_buffer_bytes // max(layer.page_bytes for layer in layers),
    )


def _share(
    candidate: _Candidate, layer_range: range, needs: ModelNeeds, options: OffloadOptions
) -> Share:
    layers = needs.layers[layer_range.start : layer_range.stop] if candidate.dense else []
    weight_bytes = sum(layer.weight_bytes for layer in layers)
    room_bytes = int((candidate.room_bytes - weight_bytes) * _SHARE_FOR_KV)
    windowed = [layer for layer in layers if layer.page_bytes and layer.window]
    full = [layer for layer in layers if layer.page_bytes and not layer.window]
    window_pages = _pages(candidate.device, windowed, room_bytes // (2 if full else 1), options)
    window_bytes = window_pages * sum(layer.page_bytes for layer in windowed)
    pages = _pages(candidate.device, full, room_bytes - window_bytes, options)

    parts = {
        part: candidate.dense
        for part in (Part.PROJECTIONS, Part.ATTENTION, Part.FEED_FORWARD)
        if any(part in layer.parts for layer in layers)
        and (part != Part.ATTENTION or pages or window_pages)
    }
    return Share(
        device=candidate.device,
        layers=layer_range,
        dense=candidate.dense,
        experts=candidate.experts,
        head=candidate.head,
        parts=parts | ({Part.HEAD: candidate.head} if candidate.head else {}),
        weight_bytes=weight_bytes + needs.head.weight_bytes * bool(candidate.head) + _SLACK_BYTES,
        scratch_bytes=needs.scratch_bytes,
        pinned_bytes=_pinned_bytes(needs),
        pages=pages,
        window_pages=window_pages,
        kv_bytes=window_bytes + pages * sum(layer.page_bytes for layer in full),
    )


def _keys_by_size(share: Share, needs: ModelNeeds) -> dict[int, list[int]]:
    keys: dict[int, list[int]] = defaultdict(list)
    for layer in needs.layers[share.layers.start : share.layers.stop] if share.experts else []:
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
        experts = share.experts if pools else _NONE
        parts = {**share.parts, **({Part.EXPERTS: experts} if pools else {})}
        result[at] = dataclasses.replace(share, pools=pools, experts=experts, parts=parts)
        left_bytes -= result[at].cache_bytes
        wanted_bytes -= full_bytes[at]
    return result


def _cpu_notes(needs: ModelNeeds, shares: Sequence[Share]) -> Iterator[str]:
    placed = sum(len(share.layers) for share in shares)
    if 0 < placed < len(needs.layers):
        yield f"layers from {placed} on stay on the CPU: the devices have no room for them"
    elif not placed and any(share.parts for share in shares):
        yield "all layers stay on the CPU: no device has the room for one, or the speed"
    formats = sorted({each.left_format for each in (*needs.layers, needs.head)} - {""})
    if formats:
        yield f"blocks with {' or '.join(formats)} weights stay on the CPU: no shader reads them"
    if any(each.left_parts and not each.left_format for each in needs.layers):
        yield "Experts stay on the CPU in layers where they differ in shape or format"
    if any(
        each.parts & (Part.PROJECTIONS | Part.ATTENTION) == Part.PROJECTIONS
        for each in needs.layers
    ):
        yield "latent, sparse, recurrent and very wide mixers keep their state, and mix, on the CPU"
    if needs.head.parts and not any(share.head for share in shares):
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
        - share.kv_bytes
        - sum(needs.layers[layer].weight_bytes for layer in share.layers if share.dense)
        for candidate, share in zip(candidates, shares, strict=True)
    ]
    shares = _with_pools(shares, rooms, needs, options)
    notes += [f"{each.device} is not used: it got no part" for each in shares if not each.parts]
    notes += _cpu_notes(needs, shares) if shares else ()
    used = [share for share in shares if share.parts]
    return Offload(shares=used, notes=notes)

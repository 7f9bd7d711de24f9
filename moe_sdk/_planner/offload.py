"""Spreads a model over devices: whole layers first, then KV pages, then Experts. Plain arithmetic.

Every token reads every dense weight, so those gain the most from each byte of a device.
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
_MOST_TIME_TO_WIN = 0.8

_NONE = Sizes(0)


@dataclass(frozen=True, kw_only=True, slots=True)
class OffloadOptions:
    only_if_faster: bool
    """A part goes to a device only if that is faster there."""
    cache_bytes: int | None
    """For Experts, on all devices together."""
    host_bytes: int
    """That the devices may take of the budget."""
    context_length: int
    page_tokens: int
    on_demand: bool
    top_k: int


@dataclass(frozen=True, kw_only=True, slots=True)
class _Offer:
    device: Device
    room_bytes: int
    dense: Sizes
    experts: Sizes
    head: Sizes

    @property
    def merit(self) -> float:
        return self.room_bytes / (self.device.speed.few if self.device.speed else 1)

    def fitting(self, layers: Sequence[Needs]) -> int:
        """How many of the first layers it has room for."""
        room = self.room_bytes * _SHARE_FOR_DENSE
        for count, layer in enumerate(layers):
            room -= layer.weight_bytes if self.dense else 0
            if room < 0:
                return count
        return len(layers)


def _wins(device: Device, few_bytes: float, many_bytes: float, round_trips: float) -> Sizes:
    speed = device.speed
    if speed is None:
        return _NONE
    waiting = round_trips * speed.round_trip_seconds
    few = waiting + few_bytes * speed.few < _MOST_TIME_TO_WIN * few_bytes * speed.cpu_few
    many = waiting + many_bytes * speed.many < _MOST_TIME_TO_WIN * many_bytes * speed.cpu_many
    return Sizes(Sizes.FEW * few | Sizes.MANY * many)


def _round_trips(layer: Needs) -> int:
    mixer = 1 if Part.ATTENTION in layer.parts else 2 * (Part.PROJECTIONS in layer.parts)
    return mixer + (Part.FEED_FORWARD in layer.parts)


def _offer(device: Device, room_bytes: int, needs: ModelNeeds, options: OffloadOptions) -> _Offer:
    dense = experts = head = Sizes.ALL
    mixtures = [layer for layer in needs.layers if layer.experts]
    if options.only_if_faster:
        layer_bytes = statistics.fmean(layer.weight_bytes for layer in needs.layers)
        round_trips = statistics.fmean(map(_round_trips, needs.layers))
        dense = _wins(device, layer_bytes, layer_bytes, round_trips)
        head = _wins(device, needs.head.weight_bytes, needs.head.weight_bytes, 1)
        # A device with memory of its own beats the disk, however slow it is.
        if mixtures and (device.shares_memory or not options.on_demand):
            half_bytes = statistics.fmean(layer.slot_bytes for layer in mixtures) / 2
            experts = _wins(device, half_bytes * options.top_k, half_bytes * mixtures[0].experts, 1)
            if options.on_demand:  # the host drops what a device holds, so every step must use it
                experts = Sizes.ALL if Sizes.FEW in experts else _NONE
    return _Offer(
        device=device,
        room_bytes=room_bytes,
        dense=dense,
        experts=experts if mixtures and options.cache_bytes != 0 else _NONE,
        head=head if needs.head.parts else _NONE,
    )


def _pinned_bytes(needs: ModelNeeds) -> int:
    return needs.pinned_bytes + 2 * UPLOAD_BYTES


def _offers(
    devices: Sequence[Device], needs: ModelNeeds, options: OffloadOptions, notes: list[str]
) -> Iterator[_Offer]:
    host_bytes = options.host_bytes // len(devices) - _pinned_bytes(needs)
    for device in devices:
        room_bytes = device.free_bytes
        room_bytes = min(room_bytes, host_bytes) if device.shares_memory else room_bytes
        room_bytes -= needs.scratch_bytes + _SLACK_BYTES
        offer = _offer(device, room_bytes, needs, options)
        if needs.scratch_bytes > device.largest_buffer_bytes:
            notes.append(f"{device} is not used: its buffers are too small for this model")
        elif host_bytes < 0:
            notes.append(f"{device} is not used: the memory budget has no room to feed it")
        elif room_bytes <= 0 or not offer.fitting(needs.layers):
            notes.append(f"{device} is not used: there is too little memory for it")
        elif not offer.dense | offer.experts | offer.head:
            notes.append(f"{device} is not used: the CPU was measured to be as fast")
        else:
            yield offer


def _with_one_head(offers: Sequence[_Offer], head: Needs) -> list[_Offer]:
    """The head has the most bytes for its round trip, so it gets its room first."""
    able = [each for each in offers if each.head and 2 * head.weight_bytes <= each.room_bytes]
    chosen = max(able, key=lambda each: each.merit, default=None)
    return [
        dataclasses.replace(each, room_bytes=each.room_bytes - head.weight_bytes)
        if each is chosen
        else dataclasses.replace(each, head=_NONE)
        for each in offers
    ]


def _runs(offers: Sequence[_Offer], layers: Sequence[Needs]) -> Iterator[range]:
    """Each device gets layers by its memory times its speed, and more if the rest lack room."""
    first = 0
    for place, offer in enumerate(offers):
        later = [each for each in offers[place + 1 :] if each.dense | each.experts]
        left = least = len(layers) - first
        for each in reversed(later):
            least -= each.fitting(layers[first : first + least][::-1])
        fair = round(left * offer.merit / (offer.merit + sum(each.merit for each in later)))
        count = min(max(fair, least), offer.fitting(layers[first:]))
        count = count if offer.dense | offer.experts else 0
        yield range(first, first + count)
        first += count


def _pages(
    device: Device, layers: Sequence[Needs], room_bytes: int, options: OffloadOptions
) -> int:
    """For layers that share a pool of pages."""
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


def _share(offer: _Offer, run: range, needs: ModelNeeds, options: OffloadOptions) -> Share:
    layers = needs.layers[run.start : run.stop] if offer.dense else []
    weight_bytes = sum(layer.weight_bytes for layer in layers)
    room_bytes = int((offer.room_bytes - weight_bytes) * _SHARE_FOR_KV)
    windowed = [layer for layer in layers if layer.page_bytes and layer.window]
    full = [layer for layer in layers if layer.page_bytes and not layer.window]
    window_pages = _pages(offer.device, windowed, room_bytes // (2 if full else 1), options)
    window_bytes = window_pages * sum(layer.page_bytes for layer in windowed)
    pages = _pages(offer.device, full, room_bytes - window_bytes, options)

    parts = {
        part: offer.dense
        for part in (Part.PROJECTIONS, Part.ATTENTION, Part.FEED_FORWARD)
        if any(part in layer.parts for layer in layers)
        and (part != Part.ATTENTION or pages or window_pages)
    }
    return Share(
        device=offer.device,
        layers=run,
        dense=offer.dense,
        experts=offer.experts,
        head=offer.head,
        parts=parts | ({Part.HEAD: offer.head} if offer.head else {}),
        weight_bytes=weight_bytes + needs.head.weight_bytes * bool(offer.head) + _SLACK_BYTES,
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
    """Each gets the same part of its Experts. What one has no room for goes to the others."""
    keys = [_keys_by_size(share, needs) for share in shares]
    wants = [_all_bytes(each) for each in keys]
    wanted_bytes, result = sum(wants), list(shares)
    left_bytes = wanted_bytes if options.cache_bytes is None else options.cache_bytes
    for at in sorted(range(len(shares)), key=lambda at: rooms[at] / max(1, wants[at])):
        share = shares[at]
        # Unless it is told otherwise, it leaves the host half of the memory that they share.
        halve = share.device.shares_memory and options.cache_bytes is None
        fair_bytes = left_bytes * wants[at] // max(1, wanted_bytes)
        pools = list(_pools(keys[at], min(fair_bytes, rooms[at] // (2 if halve else 1))))
        experts = share.experts if pools else _NONE
        parts = {**share.parts, **({Part.EXPERTS: experts} if pools else {})}
        result[at] = dataclasses.replace(share, pools=pools, experts=experts, parts=parts)
        left_bytes, wanted_bytes = left_bytes - result[at].cache_bytes, wanted_bytes - wants[at]
    return result


def _left_behind(needs: ModelNeeds, shares: Sequence[Share]) -> Iterator[str]:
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
    offers = _with_one_head(list(_offers(devices, needs, options, notes)), needs.head)
    runs = _runs(offers, needs.layers)
    shares = [_share(offer, run, needs, options) for offer, run in zip(offers, runs, strict=True)]
    rooms = [
        offer.room_bytes
        - share.kv_bytes
        - sum(needs.layers[layer].weight_bytes for layer in share.layers if share.dense)
        for offer, share in zip(offers, shares, strict=True)
    ]
    shares = _with_pools(shares, rooms, needs, options)
    notes += [f"{each.device} is not used: it got no part" for each in shares if not each.parts]
    notes += _left_behind(needs, shares) if shares else ()
    used = [share for share in shares if share.parts]
    return Offload(shares=used, notes=notes)

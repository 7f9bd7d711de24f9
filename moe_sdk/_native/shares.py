"""Translates between the records of devices and their structures in the core."""

from collections.abc import Callable
from typing import Any

import anyio.lowlevel

from moe_sdk._native.binding import call, ffi, fields_of, lib
from moe_sdk._planner.devices import MOST_PAGES, ModelNeeds, Needs, Offload, Part, Sizes


def _needs(handle: Any, step_tokens: int, **share: int) -> Needs:
    needs = ffi.new("moe_device_needs *")
    wanted = ffi.new("moe_device_share *", share)
    call(lib.moe_model_measure_share, handle, step_tokens, wanted, needs)
    fields = fields_of(needs)
    parts, left_parts = Part(fields.pop("parts")), Part(fields.pop("left_parts"))
    return Needs(parts=parts, left_parts=left_parts, **fields)


async def measure(handle: Callable[[], Any], layers: int, step_tokens: int) -> ModelNeeds:
    """The model may be closed at any turn of the event loop, so `handle` is asked each time."""
    everything = dict.fromkeys(("dense", "experts"), int(Sizes.ALL))
    everything |= dict.fromkeys(("pages", "window_pages"), MOST_PAGES)
    needs = []
    for layer in range(layers):
        needs.append(_needs(handle(), step_tokens, first_layer=layer, layers=1, **everything))
        await anyio.lowlevel.checkpoint()
    return ModelNeeds(layers=needs, head=_needs(handle(), step_tokens, head=Sizes.ALL))


def placement_fields(offload: Offload) -> dict[str, Any]:
    """Of a `moe_placement`. They own the arrays that it points to."""
    shares = [
        {
            "device": share.device.number,
            "first_layer": share.layers.start,
            "layers": len(share.layers),
            **{name: getattr(share, name) for name in ("dense", "experts", "head")},
            **{name: getattr(share, name) for name in ("pages", "window_pages")},
        }
        for share in offload.shares
    ]
    pools = [
        {"share": number, "slots": pool.slots, "slot_bytes": pool.slot_bytes}
        for number, share in enumerate(offload.shares)
        for pool in share.pools
    ]
    return {
        "shares": ffi.new("moe_device_share[]", shares),
        "share_count": len(shares),
        "pools": ffi.new("moe_expert_pool[]", pools),
        "pool_count": len(pools),
    }

"""The choices about devices, which need none: splitting, admission, and doing without."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import moe_sdk
from moe_sdk._native import devices
from moe_sdk._native.binding import lib
from moe_sdk._planner import devices as records
from moe_sdk._planner.devices import Device, ModelNeeds, Needs, Part, Pool, Sizes, Speed
from moe_sdk._planner.offload import OffloadOptions, plan_offload, streamed_tokens
from moe_sdk._scheduler.admission import Admission

MIB, GIB = 1 << 20, 1 << 30
# 400 GB/s against 40, and twenty times the arithmetic.
FAST = Speed(
    round_trip_seconds=5e-5, few=2.5e-12, many=1e-11, cpu_few=2.5e-11, cpu_many=2e-10, upload=8e-11
)


def model(layers=48, layer_bytes=20 * MIB, slot_bytes=2 * MIB, snapshot_bytes=0):
    common = {"left_parts": Part(0), "window": 0, "pinned_bytes": 10 * MIB}
    common |= {"scratch_bytes": 60 * MIB, "snapshot_bytes": snapshot_bytes}
    parts = Part.PROJECTIONS | Part.ATTENTION | Part.EXPERTS
    return ModelNeeds(
        layers=[
            Needs(
                parts=parts,
                weight_bytes=layer_bytes,
                page_bytes=64 << 10,
                experts=128,
                slot_bytes=slot_bytes + 256 * (n % 2),
                first_key=128 * n,
                **common,
            )
            for n in range(layers)
        ],
        head=Needs(
            parts=Part.HEAD,
            weight_bytes=200 * MIB,
            page_bytes=0,
            slot_bytes=0,
            first_key=0,
            experts=0,
            **common,
        ),
    )


def gpu(number, free_bytes, speed=FAST, kind="discrete"):
    sizes = {"free_bytes": free_bytes, "largest_buffer_bytes": GIB}
    sizes |= {"has_integer_dots": True, "has_transfer_queue": True}
    return Device(
        number=number, index=number, card=number, name="GPU", kind=kind, speed=speed, **sizes
    )


def options(**changes):
    usual = {
        "only_if_faster": False,
        "cache_bytes": None,
        "host_bytes": 8 * GIB,
        "on_demand": False,
        "context_length": 8192,
        "context_is_given": False,
    }
    return OffloadOptions(page_tokens=32, top_k=8, **usual | changes)


def counts(result):
    return [len(share.layers) for share in result.shares]


def test_the_records_have_the_cores_constants():
    assert (records.PROBE_ROWS, records.MOST_PAGES, records.UPLOAD_BYTES) == (
        lib.MOE_PROBE_ROWS,
        lib.MOE_MOST_DEVICE_PAGES,
        lib.MOE_UPLOAD_BYTES,
    )
    assert (Sizes.FEW, Sizes.MANY) == (lib.MOE_FEW_ROWS, lib.MOE_MANY_ROWS)
    assert all(getattr(lib, f"MOE_PART_{part.name}") == part for part in Part)


def test_layers_go_by_memory_and_by_speed():
    assert counts(plan_offload([gpu(0, 24 * GIB), gpu(1, 8 * GIB)], model(), options())) == [36, 12]
    slow = dataclasses.replace(FAST, few=3 * FAST.few)
    assert counts(plan_offload([gpu(0, 24 * GIB, slow), gpu(1, 24 * GIB)], model(), options())) == [
        12,
        36,
    ]


def test_a_slow_device_takes_what_a_fast_one_has_no_room_for():
    slow = dataclasses.replace(FAST, few=100 * FAST.few)
    result = plan_offload(
        [gpu(0, 8 * GIB, slow), gpu(1, 2 * GIB)], model(layer_bytes=100 * MIB), options()
    )
    assert counts(result) == [33, 15]


def test_auto_takes_only_the_parts_that_win():
    def parts(speed, **changes):
        result = plan_offload(
            [gpu(0, 8 * GIB, speed)], model(), options(only_if_faster=True, **changes)
        )
        return {part.name: sizes for share in result.shares for part, sizes in share.parts.items()}

    assert set(parts(FAST).values()) == {Sizes.ALL}
    far = parts(dataclasses.replace(FAST, round_trip_seconds=2e-3))
    assert (far["HEAD"], far["ATTENTION"], far["EXPERTS"]) == (Sizes.ALL, Sizes.MANY, Sizes.MANY)
    slow = dataclasses.replace(FAST, few=FAST.cpu_few, many=FAST.cpu_many)
    assert parts(slow) == {}
    assert parts(slow, on_demand=True)["EXPERTS"] == Sizes.ALL


def test_shared_memory_caches_experts_from_disk_only_if_decoding_gains():
    device = gpu(0, 8 * GIB, dataclasses.replace(FAST, round_trip_seconds=1e-3), "integrated")
    for on_demand, sizes in ((False, Sizes.MANY), (True, 0)):
        (share,) = plan_offload(
            [device], model(), options(only_if_faster=True, on_demand=on_demand)
        ).shares
        assert share.parts.get(Part.EXPERTS, 0) == sizes


def test_experts_are_streamed_from_as_many_tokens_as_pay_for_the_upload():
    # The CPU takes 25 ps a byte for one token and 5.6 ps for each further one, an upload 80 ps.
    assert streamed_tokens(gpu(0, GIB)) == 15
    slow = dataclasses.replace(FAST, many=FAST.cpu_many)
    assert streamed_tokens(gpu(0, GIB, slow)) == streamed_tokens(gpu(0, GIB, None)) == 0
    (share,) = plan_offload([gpu(0, 8 * GIB)], model(), options(cache_bytes=0)).shares
    assert (share.streamed_tokens, share.pools) == (15, [])


def test_a_context_that_was_asked_for_gets_its_pages_before_the_experts():
    def tokens(**changes):
        wanted = options(context_length=40_000, **changes)
        return 32 * plan_offload([gpu(0, 8 * GIB)], model(), wanted).shares[0].pages

    assert tokens() < 20_000
    assert tokens(context_is_given=True) == 40_000


def test_one_card_under_two_drivers_is_one_device():
    first, second = gpu(0, GIB), gpu(2, GIB)
    found = [(each, "") for each in (first, dataclasses.replace(first, index=1), second)]
    assert devices.Devices("vulkan", None)._choose(found, None) == [first, second]


@settings(max_examples=200)
@given(
    sizes=st.lists(
        st.tuples(st.integers(0, 12_000), st.sampled_from(["discrete", "integrated"])),
        min_size=1,
        max_size=3,
    ),
    cache=st.none() | st.integers(0, 20_000),
    host=st.integers(0, 6000),
    layer=st.integers(1, 400),
    snapshot=st.integers(0, 20),
    is_given=st.booleans(),
)
@example(sizes=[(461, "discrete")], cache=None, host=26, layer=176, snapshot=0, is_given=False)
def test_no_bound_is_passed(sizes, cache, host, layer, snapshot, is_given):
    gpus = [gpu(number, size * MIB, kind=kind) for number, (size, kind) in enumerate(sizes)]
    bounds = options(
        cache_bytes=cache and cache * MIB, host_bytes=host * MIB, context_is_given=is_given
    )
    result = plan_offload(gpus, model(12, layer * MIB, snapshot_bytes=snapshot * MIB), bounds)
    assert result.host_bytes <= bounds.host_bytes
    assert all(share.device_bytes <= share.device.free_bytes for share in result.shares)
    assert cache is None or sum(share.cache_bytes for share in result.shares) <= cache * MIB
    layers = [layer for share in result.shares for layer in share.layers]
    assert layers == list(range(len(layers)))
    assert len(layers) == 12 or result.notes


class Cache:
    def __init__(self, *, fills_ahead=False):
        pool = Pool(slot_bytes=MIB, slots=16, keys=range(8, 72))
        self.admission = Admission([pool], key_count=72, uses_per_token=4, fills_ahead=fills_ahead)
        self.tokens, self.held = np.zeros(72, np.uint64), np.zeros(72, bool)
        self.uploads = 0

    def run(self, keys, tokens):
        rng = np.random.default_rng(0)
        for _ in range(tokens):
            self.tokens[rng.choice(keys, 4, replace=False)] += 1
            self.admission.count(self.tokens)
            moves = self.admission.choose(self.held, [16])
            self.held[moves.evicted], self.held[moves.admitted] = False, True
            self.uploads += len(moves.admitted)
            assert self.held.sum() <= 16
        return set(np.flatnonzero(self.held))


def test_admission_follows_a_change_of_topic():
    cache = Cache()
    assert cache.run(range(20), 300) == set(range(8, 20))
    assert cache.run(range(50, 66), 600) == set(range(50, 66))
    assert len(Cache(fills_ahead=True).run(range(8, 12), 1)) == 16


def test_even_use_moves_few_experts():
    cache = Cache()
    cache.run(range(8, 72), 2000)
    assert cache.uploads < 2000 * 4 / 100


@pytest.mark.anyio
async def test_on_macos_moltenvk_is_looked_for_where_homebrew_puts_it(monkeypatch):
    tried = []

    async def ask(engine, function, loader):
        tried.append(loader.decode())
        if tried[-1] != "/opt/homebrew/lib/libMoltenVK.dylib":
            raise moe_sdk.BackendError("no such file")

    monkeypatch.setattr(devices, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(devices, "is_built", lambda: True)
    monkeypatch.setattr(devices, "_ask", ask)
    monkeypatch.setattr(devices, "_found", lambda engine: ["MoltenVK"])
    assert await devices.Devices("vulkan", None)._find(None) == ["MoltenVK"]
    assert "/opt/homebrew/lib/libvulkan.1.dylib" in tried


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("is_built", lambda: False, "libvulkan-dev and glslc"),
        ("LOADER", "no-loader.so", "install the Vulkan"),
    ],
)
async def test_without_vulkan_only_asking_for_it_is_an_error(
    folder, monkeypatch, name, value, cause
):
    monkeypatch.setattr(devices, name, value)
    with pytest.raises(moe_sdk.BackendError, match=cause):
        await moe_sdk.inspect(folder, backend="vulkan")
    async with moe_sdk.load(folder, backend="auto") as model:
        assert model.plan.backend == "cpu"
        assert cause in str(model.plan)
        assert (await model.logits([1])).shape == (1, model.plan.vocabulary_size)
    if name == "is_built":
        assert cause in str(await moe_sdk.inspect(folder))

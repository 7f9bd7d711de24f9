"""Experts read on demand give the bits of an eager run."""

import anyio
import pytest

import moe_sdk
from tests.support import tiny
from tests.support.caches import cached
from tests.support.measures import same_bits
from tests.support.sessions import continuation, logits_of

pytestmark = pytest.mark.anyio

IDS = tiny.random_ids(70)
# The layers' Experts differ in size by a factor of eight.
MIXED = {
    "0.ffn_gate_exps": "IQ2_XXS",
    "0.ffn_up_exps": "Q4_K",
    "0.ffn_down_exps": "MXFP4",
    "1.ffn_gate_exps": "F16",
    "1.ffn_up_exps": "Q6_K",
    "1.ffn_down_exps": "Q8_0",
}


SOURCES = ["shards", "mixed sizes", pytest.param("large Experts", marks=pytest.mark.slow)]


@pytest.fixture(scope="module", params=SOURCES)
def source(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    if request.param == "shards":
        return tiny.save(tiny.granite(), folder, max_shard_size="300KB")
    if request.param == "large Experts":  # a matrix takes several reads
        return tiny.save(tiny.granite(intermediate_size=3000, num_local_experts=4), folder)
    reference = tiny.granite(
        hidden_size=256, num_attention_heads=8, intermediate_size=96, num_hidden_layers=3
    )
    return tiny.save_gguf(reference, folder / "model.gguf", MIXED)


async def outputs(model):
    return (await model.logits(IDS)).tobytes(), await continuation(model, IDS[:3], 12)


@pytest.mark.slow
@pytest.mark.parametrize("io", ["auto", "direct", "buffered", "mmap"])
@pytest.mark.parametrize("cache_policy", ["frequency", "arc"])
async def test_no_cache_size_policy_or_io_mode_changes_a_bit(source, cache_policy, io):
    async with moe_sdk.load(source, experts="eager", io=io) as model:
        expected = await outputs(model)
    for count in (1, 2, 5, 100):
        async with cached(source, count, cache_policy=cache_policy, io=io) as model:
            assert await outputs(model) == expected
            assert await outputs(model) == expected
            assert model.stats().expert_misses > 0
            assert model.stats().cached_expert_bytes <= model.plan.expert_cache_bytes


async def test_every_budget_from_the_least_upward_holds_and_changes_nothing(source):
    expected = await logits_of(source, IDS, experts="eager")
    least = await moe_sdk.inspect(source, context_length=len(IDS), memory=1)
    modes = []
    for share in (0, 0.01, 0.1, 0.3, 0.6, 0.9, 1.5):
        memory = least.least_budget_bytes + int(share * least.expert_bytes)
        async with moe_sdk.load(source, context_length=len(IDS), memory=memory) as model:
            assert same_bits(await model.logits(IDS), expected)
            assert model.stats().resident_bytes <= memory
            modes.append(model.plan.experts)
    assert modes[-1] == "eager"
    assert modes == sorted(modes, reverse=True)


@pytest.mark.parametrize("count", [1, 4])
async def test_batch_mates_and_prefetches_change_nothing(source, count):
    prompts = [tiny.random_ids(length, seed=length) for length in (1, 3, 40, 130)]
    async with moe_sdk.load(source) as model:
        expected = [await continuation(model, ids, 10) for ids in prompts]

    async def run(ids, reply):
        assert await continuation(model, ids, 10) == reply

    async with cached(source, count) as model, anyio.create_task_group() as tasks:
        for ids, reply in zip(prompts, expected, strict=True):
            tasks.start_soon(run, ids, reply)
        for expert in range(40):
            await model.experts.prefetch([(0, expert % 4), (1, expert % 3)])

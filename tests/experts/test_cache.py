"""What the cache reads, what it keeps, and what it reports."""

import numpy as np
import pytest

import moe_sdk
from tests.support import tiny
from tests.support.caches import EXPERTS, KEYS, LAYERS, STORED_EXPERT_BYTES, TOP_K, Since, cached
from tests.support.sessions import continuation, raw_session

pytestmark = pytest.mark.anyio

each_policy = pytest.mark.parametrize("cache_policy", ["frequency", "arc"])


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_a_load_reads_no_expert(sparse):
    async with cached(sparse, 10) as model:
        stats = model.stats()
        assert stats.cached_expert_bytes == 0
        assert stats.bytes_read <= sparse.stat().st_size - len(KEYS) * STORED_EXPERT_BYTES


async def test_a_second_run_in_an_ample_cache_is_all_hits(sparse):
    async with cached(sparse, len(KEYS)) as model:
        await model.logits([5])
        assert (model.stats().expert_hits, model.stats().expert_misses) == (0, LAYERS * TOP_K)
        assert model.stats().read_wait_seconds > 0
        await model.experts.prefetch(KEYS)  # or a wrong guess might still be read
        since = Since(model)
        await model.logits([5])
        assert (since.expert_hits, since.expert_misses) == (LAYERS * TOP_K, 0)
        assert (since.bytes_read, since.read_wait_seconds) == (0, 0)


@each_policy
@pytest.mark.parametrize("count", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (7, 40))])
async def test_a_chunk_of_a_prompt_reads_each_expert_once(sparse, cache_policy, count):
    async with cached(sparse, count, cache_policy=cache_policy) as model:
        since = Since(model)
        await model.logits(tiny.random_ids(model.plan.step_tokens))
        assert since.expert_misses == np.count_nonzero(model.experts.usage()) == len(KEYS)
        # Only a look-ahead that had to give its pages up is read twice.
        reads = since.bytes_read / STORED_EXPERT_BYTES
        assert len(KEYS) <= reads <= len(KEYS) + since.prefetches_wasted


@each_policy
async def test_a_prompt_does_not_flush_the_hot_set(sparse, cache_policy):
    async with cached(sparse, 24, cache_policy=cache_policy) as model:
        for _ in range(30):
            await model.logits([5])
        await model.logits(tiny.random_ids(400))
        assert np.count_nonzero(model.experts.usage()) > 3 * 24
        since = Since(model)
        await model.logits([5])
        assert (since.expert_hits, since.expert_misses) == (LAYERS * TOP_K, 0)


async def test_the_default_policy_hits_where_recency_cannot(sparse):
    # One token's Experts outnumber the cache, so the least recently used is always needed next.
    async with cached(sparse, LAYERS * TOP_K - 2) as model:
        await model.logits([5])
        since = Since(model)
        for _ in range(20):
            await model.logits([5])
        assert since.expert_hits >= since.expert_misses / 2


@each_policy
async def test_the_cache_follows_a_change_of_subject(sparse, cache_policy):
    async with cached(sparse, 20, cache_policy=cache_policy) as model:
        for token in (5, 99, 170):
            for _ in range(60):
                await model.logits([token])
            since = Since(model)
            await model.logits([token])
            assert since.expert_misses == 0


async def test_the_look_ahead_is_mostly_right(sparse):
    async with cached(sparse, 12) as model:
        await continuation(model, [5], 100)
        stats = model.stats()
        assert stats.prefetches_used > stats.prefetches_wasted
        assert stats.prefetches_used <= stats.expert_misses


async def test_state_takes_memory_from_the_cache_and_gives_it_back(sparse):
    options = {"context_length": 2000, "experts": "on_demand"}
    memory = (await moe_sdk.inspect(sparse, **options)).least_budget_bytes
    async with moe_sdk.load(sparse, memory=memory, **options) as model:
        roomy = await model.experts.prefetch(KEYS)
        assert roomy > 10
        session = raw_session(model, tiny.random_ids(1990))
        await session.prefill()
        assert model.stats().resident_bytes <= memory
        assert await model.experts.prefetch(KEYS) == 1
        session.close()
        await model.logits([5])
        assert await model.experts.prefetch(KEYS) > roomy / 2


async def test_two_models_share_what_the_budget_leaves(sparse):
    plan = await moe_sdk.inspect(sparse, experts="on_demand")
    memory = 2 * plan.least_budget_bytes + plan.expert_bytes // 2
    async with moe_sdk.Runtime(memory=memory) as runtime:
        first = await runtime.load(sparse, experts="on_demand")
        alone, expected = await first.experts.prefetch(KEYS), await continuation(first, [5], 9)
        second = await runtime.load(sparse)
        shared = [await model.experts.prefetch(KEYS) for model in (first, second)]
        assert 10 < shared[0] == shared[1] < alone / 2
        assert first.stats().resident_bytes + second.stats().resident_bytes <= memory
        assert await continuation(second, [5], 9) == expected
        await first.aclose()
        assert await second.experts.prefetch(KEYS) > 2 * shared[1]


@pytest.mark.parametrize("experts", ["eager", "on_demand"])
async def test_usage_counts_the_tokens_routed_to_each_expert(tmp_path, experts, oracle):
    reference, ids = tiny.granite(num_local_experts=EXPERTS), tiny.random_ids(50)
    chosen = oracle.routes(reference, ids)
    expected = np.array([np.bincount(each.flatten(), minlength=EXPERTS) for each in chosen])

    source = tiny.save(reference, tmp_path)
    async with moe_sdk.load(source, experts=experts, kv_dtype="f32") as model:
        assert model.experts.hot() == []
        await model.logits(ids)
        assert (model.experts.usage() == expected).all()
        counts = [expected[key] for key in model.experts.hot()]
        assert counts == sorted(expected[expected > 0], reverse=True)
        assert model.experts.hot(3) == model.experts.hot()[:3]

"""Bringing Experts in ahead of need."""

import json

import anyio
import pytest

import moe_sdk
from tests.support import tiny
from tests.support.caches import KEYS, STORED_EXPERT_BYTES, Since, cached
from tests.support.sessions import assert_idle, continuation
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("cache_policy", ["frequency", "arc"])
async def test_a_hot_list_from_an_earlier_run_leaves_nothing_to_miss(sparse, cache_policy):
    async with moe_sdk.load(sparse) as model:
        expected = await continuation(model, [5], 3)
        kept = json.dumps(model.experts.hot())
    hot = json.loads(kept)
    async with cached(sparse, len(hot) + 8, cache_policy=cache_policy) as model:
        since = Since(model)
        assert await model.experts.prefetch(hot) == len(hot)
        assert since.bytes_read == len(hot) * STORED_EXPERT_BYTES
        assert await continuation(model, [5], 3) == expected
        assert (since.expert_misses, since.prefetches_used) == (0, len(hot))


async def test_a_list_longer_than_the_cache_keeps_its_first_keys(sparse):
    async with cached(sparse, 70) as model:
        assert await model.experts.prefetch(KEYS) == 70
        since = Since(model)
        assert await model.experts.prefetch(KEYS[:70]) == 70
        assert since.bytes_read == 0
        assert await model.experts.prefetch(KEYS[70:]) == since.prefetches_wasted == len(KEYS) - 70


async def test_warming_goes_on_while_the_application_does(sparse):
    async with cached(sparse, len(KEYS)) as model:
        since = Since(model)
        model.experts.warm(KEYS)
        await until(lambda: since.bytes_read == len(KEYS) * STORED_EXPERT_BYTES)
        await model.experts.prefetch(KEYS[-1:])
        await model.logits(tiny.random_ids(50))
        assert since.expert_misses == 0


async def test_concurrent_prefetches_each_get_their_answer(sparse):
    async def prefetch(keys):
        assert await model.experts.prefetch(keys) == len(keys)

    async with cached(sparse, len(KEYS)) as model:
        since = Since(model)
        async with anyio.create_task_group() as tasks:
            for keys in (KEYS, KEYS[::-1], KEYS[::3], []):
                tasks.start_soon(prefetch, keys)
        assert since.bytes_read == len(KEYS) * STORED_EXPERT_BYTES


async def test_an_eager_model_already_has_them_all(model):
    since = Since(model)
    assert await model.experts.prefetch([(0, 1), (1, 6), (0, 1)]) == 2
    assert since.bytes_read == 0


async def test_closing_ends_a_prefetch(sparse):
    async with cached(sparse, len(KEYS)) as model:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(model.aclose)
            with pytest.raises(moe_sdk.ClosedError):
                await model.experts.prefetch(KEYS)
        with pytest.raises(moe_sdk.ClosedError):
            model.experts.warm(KEYS)


@pytest.mark.parametrize(
    ("keys", "error", "cause"),
    [
        ([(2, 0)], ValueError, "layer"),
        ([(0, 7)], ValueError, "expert"),
        ([(0, -1)], ValueError, "expert"),
        ([(0, 1.5)], TypeError, "expert"),
        ((0, 1), TypeError, "pairs"),
        ("01", TypeError, "pairs"),
    ],
)
async def test_a_wrong_key_is_named(model, keys, error, cause):
    with pytest.raises(error, match=cause):
        await model.experts.prefetch(keys)


async def test_a_dense_model_has_no_experts(tmp_path):
    async with moe_sdk.load(tiny.save(tiny.llama(), tmp_path), experts="on_demand") as model:
        await model.logits([5])
        assert (model.plan.experts, model.experts.hot()) == ("eager", [])
        with pytest.raises(ValueError, match="layer 0 has no Experts"):
            await model.experts.prefetch([(0, 0)])


async def test_background_warming_spares_a_later_prefetch(sparse):
    async with cached(sparse, 70) as model:
        model.experts.warm(KEYS[:-8])
        assert await model.experts.prefetch(KEYS[-8:]) == 8
        await until(lambda: not model._loaded.prefetcher._running)
        assert model.stats().bytes_read > 68 * STORED_EXPERT_BYTES
        await assert_idle(model)
        since = Since(model)
        await model.experts.prefetch(KEYS[-8:])
        assert since.bytes_read == 0

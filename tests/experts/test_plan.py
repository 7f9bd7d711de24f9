"""`inspect`: the plan, from headers alone."""

import dataclasses
import json

import psutil
import pytest

import moe_sdk
from moe_sdk._base import hardware
from tests.support import tiny
from tests.support.caches import EXPERTS, KEYS, LAYERS, STORED_EXPERT_BYTES, TOP_K
from tests.support.commands import cli
from tests.support.sessions import logits_of

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("experts", ["auto", "eager", "on_demand"])
async def test_it_is_the_plan_that_load_follows(sparse, experts):
    options = {"memory": "64MiB", "experts": experts, "io": "buffered"}
    plan = await moe_sdk.inspect(sparse, **options)
    assert (plan.layers, plan.experts_per_layer, plan.experts_per_token) == (LAYERS, EXPERTS, TOP_K)
    assert plan.expert_bytes == len(KEYS) * STORED_EXPERT_BYTES
    async with moe_sdk.load(sparse, **options) as model:
        assert model.plan == plan


@pytest.mark.parametrize(
    "options", [{}, {"experts": "eager"}, {"expert_cache": "1MiB"}, {"context_length": 700}]
)
async def test_the_least_budget_works_and_a_byte_less_is_refused(sparse, options):
    least = (await moe_sdk.inspect(sparse, **options)).least_budget_bytes
    ids = tiny.random_ids(options.get("context_length", 32))
    assert len(await logits_of(sparse, ids, memory=least, **options)) == len(ids)

    assert not (await moe_sdk.inspect(sparse, memory=least - 1, **options)).fits
    reports = []
    with pytest.raises(moe_sdk.MemoryBudgetError, match=f"at least {least} bytes"):
        await logits_of(sparse, ids, memory=least - 1, on_progress=reports.append, **options)
    assert not reports


async def test_a_containers_limit_decides_between_eager_and_on_demand(sparse, monkeypatch):
    eager = await moe_sdk.inspect(sparse)
    assert (eager.experts, eager.expert_cache_bytes) == ("eager", 0)
    limit = eager.least_budget_bytes + eager.expert_bytes // 2
    monkeypatch.setattr(hardware, "available_memory", lambda: limit)
    plan = await moe_sdk.inspect(sparse)
    assert (plan.experts, plan.fits, plan.hardware.available_bytes) == ("on_demand", True, limit)
    parts = (plan.dense_bytes, plan.expert_cache_bytes, plan.scratch_bytes, plan.tokenizer_bytes)
    assert sum(parts) <= plan.budget_bytes < limit


async def test_a_cache_too_small_for_one_expert_is_refused(sparse):
    with pytest.raises(moe_sdk.MemoryBudgetError, match="largest Expert needs at least"):
        await logits_of(sparse, [1], expert_cache=STORED_EXPERT_BYTES - 1)


@pytest.mark.skipif(not psutil.LINUX, reason="counts the process's reads")
async def test_no_weight_is_read(sparse):
    await moe_sdk.inspect(sparse)  # and no module is left to import
    before = psutil.Process().io_counters().read_chars
    await moe_sdk.inspect(sparse)
    assert psutil.Process().io_counters().read_chars - before < sparse.stat().st_size / 20


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_command_prints_a_table_or_json(sparse, anyio_backend):
    plan = await moe_sdk.inspect(sparse, memory="1MiB")
    table = cli("inspect", "--model", sparse, "--memory", "1MiB")
    assert (table.returncode, table.stderr) == (0, b"")
    for text in (plan.hardware.cpu, "2 of 16 Experts", "TOO SMALL", str(plan.least_budget_bytes)):
        assert text in table.stdout.decode()

    printed = json.loads(cli("inspect", "--model", sparse, "--memory", "1MiB", "--json").stdout)
    assert printed["hardware"]["cores"] == plan.hardware.cores
    assert printed.pop("forecast")["tokens_per_second"] > 0
    assert printed == dataclasses.asdict(plan) | {
        "hardware": printed["hardware"],
        "formats": ["F32"],
        "draft_heads_seen": [],
        "devices": [],
        "device_notes": list(plan.device_notes),
    }


async def test_many_threads_get_longer_steps_on_a_sparse_model(tmp_path):
    made = tiny.granite(num_local_experts=64, num_experts_per_tok=2, max_position_embeddings=8192)
    source = tiny.save_gguf(made, tmp_path / "model.gguf")

    async def step_tokens(**options):
        return (await moe_sdk.inspect(source, **{"memory": "4GiB"} | options)).step_tokens

    assert [await step_tokens(threads=count) for count in (2, 8, 32)] == [512, 1024, 4096]
    assert await step_tokens(threads=32, context_length=2048) == 2048
    least = (await moe_sdk.inspect(source, threads=32, experts="eager")).least_budget_bytes
    assert await step_tokens(threads=32, experts="eager", memory=least) == 512

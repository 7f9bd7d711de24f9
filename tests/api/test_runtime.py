"""The lifetimes of a Runtime and its models, and the budget that they share."""

import re

import anyio
import psutil
import pytest
import safetensors.numpy

import moe_sdk
from tests.support import tiny
from tests.support.sessions import continuation, raw_session

pytestmark = pytest.mark.anyio


async def test_an_exception_from_the_body_comes_out_as_itself(folder):
    with pytest.raises(KeyError):
        async with moe_sdk.load(folder):
            raise KeyError


async def test_leaving_gives_back_every_thread_and_descriptor(folder):
    process, counts = psutil.Process(), []
    for _ in range(3):
        async with moe_sdk.load(folder, threads=8) as model:
            await continuation(model, [1], 3)
        counts.append((process.num_threads(), process.num_fds()))
    threads, descriptors = zip(*counts, strict=True)
    assert threads[-1] < threads[0] + 8  # the event loop keeps a few workers of its own
    assert descriptors[-1] <= descriptors[0]


@pytest.mark.parametrize("closed", ["runtime", "model", "session"])
async def test_closing_does_not_wait_for_a_reader(folder, closed):
    errors = []

    async def read():
        with pytest.raises(moe_sdk.ClosedError) as raised:
            await session.generate(ignore_eos=True)
        errors.append(raised.value)

    async with anyio.create_task_group() as tasks, moe_sdk.load(folder) as model:
        session = raw_session(model, [1])
        tasks.start_soon(read)
        while len(session.tokens) < 5:
            await anyio.lowlevel.checkpoint()
        if closed == "model":
            await model.aclose()
        elif closed == "session":
            session.close()
    assert len(errors) == 1
    with pytest.raises(moe_sdk.ClosedError):
        model.session()


async def test_a_runtime_works_only_inside_its_block(folder):
    runtime = moe_sdk.Runtime()
    with pytest.raises(moe_sdk.ClosedError, match="not open"):
        await runtime.load(folder)
    async with runtime:
        pass
    with pytest.raises(moe_sdk.ClosedError, match="closed"):
        await runtime.load(folder)


async def test_two_models_share_a_runtime_and_its_budget(folder):
    async with moe_sdk.Runtime(memory="1GiB") as runtime:
        first = await runtime.load(folder)
        second = await runtime.load(folder)
        assert second.plan.budget_bytes == (1 << 30) - first.stats().resident_bytes
        expected = await continuation(first, [1], 9)
        await first.aclose()
        assert await continuation(second, [1], 9) == expected


async def test_a_small_budget_is_refused_with_the_least_that_works(folder):
    with pytest.raises(moe_sdk.MemoryBudgetError) as raised:
        await moe_sdk.load(folder, memory="1MiB").__aenter__()
    least = int(re.search(r"at least (\d+) bytes", str(raised.value))[1])
    with pytest.raises(moe_sdk.MemoryBudgetError):
        await moe_sdk.load(folder, memory=least - 1).__aenter__()
    async with moe_sdk.load(folder, memory=least) as model:
        session = raw_session(model, [1])
        assert (await session.generate(ignore_eos=True)).finish_reason == "context"
        assert model.stats().resident_bytes == least


async def test_loading_reports_its_progress(large_folder):
    reports = []
    async with moe_sdk.load(large_folder, on_progress=reports.append) as model:
        assert {report.stage for report in reports} == {"weights"}
        assert [report.done for report in reports] == sorted(report.done for report in reports)
        assert reports[0].done == 0
        assert reports[-1].done == reports[-1].total == model.stats().bytes_read


async def test_the_plan_describes_the_model(model):
    plan = model.plan
    assert (plan.family, plan.layers, plan.formats) == ("Granite MoE", 2, ("F32",))
    assert plan.state_bytes_per_token == 2 * 2 * (16 + 32) * 2  # values are padded to 32
    assert "3 of 7 Experts" in str(plan)


async def test_a_weight_that_is_not_finite_is_an_error_for_its_session_alone(spare_folder):
    file = spare_folder / "model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    tensors["model.embed_tokens.weight"][9, 0] = float("nan")
    safetensors.numpy.save_file(tensors, file)
    async with moe_sdk.load(spare_folder) as model, anyio.create_task_group() as tasks:
        healthy = raw_session(model, [1], moe_sdk.Sampling(logit_bias={9: -100}))
        tasks.start_soon(lambda: healthy.generate(max_tokens=100, ignore_eos=True))
        with pytest.raises(moe_sdk.NumericError):
            await continuation(model, [1, 9, 1], 1)
    assert len(healthy.reply.tokens) == 100


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"threads": 0}, ValueError),
        ({"threads": "2"}, TypeError),
        ({"memory": "lots"}, ValueError),
        ({"backend": "cuda"}, ValueError),
        ({"backend": "vulkan", "devices": []}, ValueError),
        ({"backend": "vulkan", "devices": 0}, TypeError),
        ({"backend": "vulkan", "devices": [-1]}, ValueError),
        ({"backend": "auto", "device_memory": "much"}, ValueError),
        ({"devices": [0]}, ValueError),
        ({"isa": "mmx"}, moe_sdk.BackendError),
        ({"kv_dtype": "q4"}, ValueError),
        ({"context_length": 10**6}, ValueError),
        ({"adapter": "llama"}, TypeError),
    ],
)
async def test_a_wrong_option_is_named(folder, options, error):
    with pytest.raises(error, match=list(options)[-1]):
        await moe_sdk.load(folder, **options).__aenter__()


async def test_logits_checks_its_arguments(model):
    for ids, start in (([], 0), ([tiny.VOCABULARY], 0), ([1], 1)):
        with pytest.raises(ValueError, match=r"ids|start"):
            await model.logits(ids, start=start)
    with pytest.raises(moe_sdk.ContextOverflowError, match=r"8193.*8192"):
        await model.logits([1] * 8193)

"""Slow, short, interrupted, refused and failing reads. test_faulty_disk.py runs these."""

import ctypes

import anyio
import pytest

import moe_sdk
from tests.support import tiny
from tests.support.caches import (
    EXPERTS,
    KEYS,
    STORED_EXPERT_BYTES,
    Since,
    cached,
    reads_ended,
)
from tests.support.measures import same_bits
from tests.support.sessions import assert_idle, continuation, ids_of, logits_of, raw_session
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

IDS = tiny.random_ids(60)
FIELDS = """
    reads delay_microseconds most_bytes interrupt_every refuse_direct fail_from_offset
    buffered_delay_microseconds delayed_now
"""


class Disk(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_long) for name in FIELDS.split())


@pytest.fixture
def disk():
    state = Disk.in_dll(ctypes.CDLL(None), "faulty_disk")
    yield state
    for name in FIELDS.split()[:-1]:
        setattr(state, name, 0)


@pytest.mark.parametrize("io", ["direct", "buffered"])
@pytest.mark.parametrize("fault", [("most_bytes", 5000), ("interrupt_every", 2)], ids=str)
async def test_short_and_interrupted_reads_are_finished(sparse, disk, io, fault):
    expected = await logits_of(sparse, IDS)
    setattr(disk, *fault)
    async with cached(sparse, 5, io=io) as model:
        assert same_bits(await model.logits(IDS), expected)
    assert disk.reads > len(KEYS)


@pytest.mark.parametrize("io", ["direct", "auto"])
async def test_refused_direct_reads_fall_back(sparse, disk, io):
    expected = await logits_of(sparse, IDS)
    disk.refuse_direct = 1
    async with cached(sparse, 5, io=io) as model:
        assert model.plan.io == "buffered"
        assert same_bits(await model.logits(IDS), expected)


async def test_the_probe_takes_the_faster_mode(sparse, disk):
    async with cached(sparse, 5, io="direct") as model:
        if model.plan.io != "direct":
            pytest.skip("this file system has no direct reads")
    disk.buffered_delay_microseconds = 30_000
    async with cached(sparse, 5) as model:
        assert model.plan.io == "direct"
    disk.delay_microseconds, disk.buffered_delay_microseconds = 30_000, -30_000
    async with cached(sparse, 5) as model:
        assert model.plan.io == "buffered"


async def test_adjacent_experts_are_read_together(sparse, disk):
    async with cached(sparse, len(KEYS)) as model:
        disk.reads, since = 0, Since(model)
        await model.experts.prefetch(KEYS[:EXPERTS])
        assert since.bytes_read == EXPERTS * STORED_EXPERT_BYTES
        assert disk.reads < EXPERTS  # each has three tensors


async def test_a_cancel_does_not_wait_for_a_slow_read(sparse, disk):
    async with cached(sparse, 4) as model:
        step = model.plan.step_tokens
        prompt = tiny.random_ids(2 * step - 1)
        session = raw_session(model, prompt[:step])
        await session.prefill()
        session.append(prompt[step:])

        disk.delay_microseconds, disk.reads, since = 1_000_000, 0, Since(model)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(session.prefill)
            await until(lambda: disk.reads > 0)
            tasks.cancel_scope.cancel()
        await assert_idle(model)
        assert since.bytes_read == 0

        # Only the reads that had begun are finished.
        disk.delay_microseconds, begun = 0, disk.reads
        await until(lambda: since.bytes_read > 0 and not disk.delayed_now)
        await reads_ended()
        await assert_idle(model)
        assert disk.reads == begun
        reply = await session.generate(max_tokens=5, ignore_eos=True)
        assert session.stats().evaluated_tokens == len(prompt)
        assert ids_of(reply) == await continuation(model, prompt, 5)


async def test_a_session_overtakes_the_warming(sparse, disk):
    async with cached(sparse, len(KEYS)) as model:
        disk.delay_microseconds, since = 50_000, Since(model)
        model.experts.warm(KEYS[::-2] + KEYS[::2])
        await model.logits([5])
        assert since.bytes_read < len(KEYS) * STORED_EXPERT_BYTES


async def test_a_cancelled_prefetch_stops_after_its_batch(sparse, disk):
    async with cached(sparse, len(KEYS)) as model:
        disk.delay_microseconds, disk.reads, since = 20_000, 0, Since(model)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(model.experts.prefetch, KEYS)
            await until(lambda: disk.reads > 0)
            tasks.cancel_scope.cancel()
        assert await model.experts.prefetch(KEYS[:1]) == 1
        assert 0 < since.bytes_read < len(KEYS) * STORED_EXPERT_BYTES


async def test_a_reply_resumes_after_a_disk_error(sparse, disk):
    async with cached(sparse, 8) as model:
        expected = await continuation(model, [5], 40)
        session = raw_session(model, [5])
        await session.generate(max_tokens=20, ignore_eos=True)
        disk.fail_from_offset = sparse.stat().st_size // 2
        with pytest.raises(moe_sdk.ModelFileError, match=f"{sparse}: .*Input/output error"):
            await session.generate()
        await reads_ended()
        disk.fail_from_offset = 0
        assert ids_of(await session.generate()) == expected

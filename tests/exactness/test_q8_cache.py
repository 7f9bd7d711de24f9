"""The q8 cache: its size, its error, and the same bits however they come to be computed."""

import functools

import numpy as np
import pytest

import moe_sdk
from moe_sdk._native.engine import instruction_sets
from moe_sdk.drafting import PredictionDrafter
from tests.fuzz.targets import saved_parts
from tests.support import families, plain_llama, tiny
from tests.support.measures import relative_error, same_bits, typical_error
from tests.support.sessions import cold, logits_of, raw_session, together, use_chunks
from tests.support.turns import answer, bits

pytestmark = pytest.mark.anyio

IDS = families.text_ids(330)
# A key and a value are each rounded to about 2**-7 of their spread, in up to three layers.
ERROR = 4 * 2**-7


async def test_it_is_small_and_close_to_a_float_cache(source):
    async with moe_sdk.load(source, kv_dtype="q8") as narrow, moe_sdk.load(source) as wide:
        sizes = [each._loaded.native.footprint for each in (narrow, wide)]
        assert 0 < sizes[0].bare_page_bytes <= 0.56 * sizes[1].bare_page_bytes
        assert sizes[0].step_page_bytes <= 0.56 * sizes[1].step_page_bytes
        # The median, since some tokens go to other Experts.
        assert 0 < typical_error(await wide.logits(IDS), await narrow.logits(IDS)) < ERROR


@pytest.mark.parametrize("head_size", [4, 16, 40, 80, 256])
async def test_any_size_of_head_agrees_with_plain_numpy(tmp_path, head_size):
    made = tiny.llama(head_dim=head_size)
    logits = await logits_of(tiny.save(made, tmp_path), IDS, kv_dtype="q8")
    assert relative_error(plain_llama.logits(made, IDS), logits) < ERROR


async def test_a_size_that_it_cannot_hold_is_refused(tmp_path):
    with pytest.raises(moe_sdk.UnsupportedModelError, match=r'"q8" needs .* multiple of 4, not 6'):
        await moe_sdk.inspect(tiny.save(tiny.llama(head_dim=6), tmp_path), kv_dtype="q8")


@pytest.mark.parametrize("name", ["k_proj", "v_proj"])
async def test_keys_and_values_have_a_floats_range_and_a_nan_is_noticed(tmp_path, name):
    made = tiny.llama()
    for layer in range(2):
        made.tensors[f"model.layers.{layer}.self_attn.{name}.weight"] *= 2.0**20
        other = {"k_proj": "q_proj", "v_proj": "o_proj"}[name]
        made.tensors[f"model.layers.{layer}.self_attn.{other}.weight"] /= 2.0**20
    logits = await logits_of(tiny.save(made, tmp_path), IDS, kv_dtype="q8")
    assert relative_error(plain_llama.logits(made, IDS), logits) < ERROR
    made.tensors[f"model.layers.1.self_attn.{name}.weight"][3, 0] = np.nan
    with pytest.raises(moe_sdk.NumericError):
        await logits_of(tiny.save(made, tmp_path), IDS, kv_dtype="q8")


async def test_chunks_neighbours_and_instruction_sets_change_nothing(source, monkeypatch):
    expected = await logits_of(source, IDS, kv_dtype="q8", threads=1)
    for isa in instruction_sets()[1:]:
        assert same_bits(await logits_of(source, IDS[:70], kv_dtype="q8", isa=isa), expected[:70])
    async with moe_sdk.load(source, kv_dtype="q8", threads=3) as model:
        for chunk in (1, 37):
            use_chunks(monkeypatch, chunk)
            calls = [functools.partial(model.logits, IDS[:length]) for length in (3, 45, 330)]
            for logits in await together(*calls):
                assert same_bits(logits, expected[: len(logits)])


async def test_drafts_forks_and_files_change_nothing(source, tmp_path):
    async with moe_sdk.load(source, kv_dtype="q8") as model:
        expected = await answer(cold(raw_session(model, IDS[:241])), count=40)
        ids = [token.id for token in expected]
        session = raw_session(model, IDS[:241])
        await session.prefill()
        drafter = PredictionDrafter([*ids[:9], 1, 2, *ids[11:]])
        drafted = await answer(session.fork(), count=40, drafter=drafter, draft_length=5)
        assert bits(drafted) == bits(expected)
        await session.save(tmp_path / "after")
    async with moe_sdk.load(source, kv_dtype="q8") as model:
        restored = await model.restore(tmp_path / "after")
        assert bits(await answer(restored, count=40)) == bits(expected)
        assert restored.stats().evaluated_tokens <= 1


@pytest.mark.parametrize("length", [40, 41, 42, 43])
async def test_a_file_has_nothing_of_the_tokens_that_were_taken_back(folder, tmp_path, length):
    states = []
    for rest in ([1, 2, 3, 4], [5, 6, 7, 8]):
        async with moe_sdk.load(folder, kv_dtype="q8") as model:
            session = raw_session(model, IDS[:length] + rest)
            await session.prefill()
            session.rewind(length)
            await session.save(tmp_path / "saved")
        states.append(saved_parts(tmp_path / "saved")[1]["state"])
    assert states[0] == states[1]


async def test_an_error_suggests_it_only_if_it_would_fit(folder):
    least = (await moe_sdk.inspect(folder, context_length=4000, kv_dtype="q8")).least_budget_bytes
    for memory in (least, least - 1):
        with pytest.raises(moe_sdk.MemoryBudgetError) as raised:
            await moe_sdk.load(folder, context_length=4000, memory=memory)
        assert ('kv_dtype="q8"' in str(raised.value)) == (memory == least)
    async with moe_sdk.load(folder, memory=least) as model:
        for length in (3900, 4100):
            with pytest.raises(moe_sdk.ContextOverflowError) as raised:
                await raw_session(model, [1] * length).generate()
            assert ('kv_dtype="q8"' in str(raised.value)) == (length < 4000)

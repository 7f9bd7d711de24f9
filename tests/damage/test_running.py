"""A weight that is not finite is an error that says where it is, and never a token."""

import functools
import itertools
import math
import re
import shutil

import numpy as np
import pytest

import moe_sdk
from moe_sdk.drafting import HeadDrafter, PredictionDrafter
from tests.support import blocks, damage, families, heads, tiny
from tests.support.sessions import cold, continuation, ids_of, logits_of, raw_session, together

pytestmark = pytest.mark.anyio
IDS = list(range(tiny.VOCABULARY))
NOT_FINITE = (math.nan, math.inf, -math.inf)


@pytest.mark.slow
@pytest.mark.parametrize("kind", blocks.FORMATS.values(), ids=blocks.FORMATS)
async def test_a_bad_scale_of_each_format_is_named(kind, tmp_path):
    file = damage.save_quantized(kind, tmp_path / "model.gguf")
    places = {
        "layer 1, Expert 4 ": damage.last_block_of(file, "blk.1.ffn_gate_exps.weight", kind, 4),
        r"tensor blk\.1\.attn_q": damage.last_block_of(file, "blk.1.attn_q.weight", kind),
    }
    for block in (each for value in NOT_FINITE for each in damage.spoiled_blocks(kind, value)):
        for words, offset in places.items():
            with (
                damage.overwritten(file, offset, block.tobytes()),
                pytest.raises(moe_sdk.NumericError, match=words),
            ):
                await logits_of(file, IDS[:64], threads=1)


@pytest.mark.parametrize("experts", ["eager", "on_demand"])
async def test_an_activations_limit_does_not_hide_an_mxfp4_scale_of_255(experts, tmp_path):
    families.save_official("gpt_oss", tmp_path)
    name = "model.layers.1.mlp.experts.gate_up_proj_scales"
    _, rows, columns = damage.entries(tmp_path)[name]["shape"]
    for row in (0, 1):  # of the gate, and of up
        with damage.spoiled(tmp_path, name, index=(2 * rows + row) * columns):
            async with moe_sdk.load(tmp_path, experts=experts, threads=1) as model:
                refusals = [await refusal_of(model, token) for token in IDS[:40]]
        assert set(refusals) == {
            (False, None),
            (True, "layer 1, Expert 2"),
        }


async def refusal_of(model, token):
    """Whether the token alone goes to the last layer's Expert 2, and what its error names."""
    key = 2 - model.plan.experts_per_layer
    before, words = model._loaded.native.expert_tokens()[key], None
    try:
        await model.logits([token])
    except moe_sdk.NumericError as error:
        words = str(error).partition(" gave")[0]
    return model._loaded.native.expert_tokens()[key] > before, words


async def outcome(model, start, **keywords):
    """The ids of a reply, and the error that ended it."""
    session = cold(raw_session(model, start))
    try:
        await session.generate(max_tokens=3, ignore_eos=True, **keywords)
    except moe_sdk.NumericError as error:
        return session.tokens[len(start) :], str(error)
    return session.tokens[len(start) :], None


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("layer", [0, 1])
async def test_only_sessions_that_use_a_damaged_expert_fail_and_always_at_one_place(
    spare_folder, layer
):
    starts = [[token] for token in IDS[:48]]
    async with moe_sdk.load(spare_folder) as model:
        sound = [await continuation(model, start, 3) for start in starts]
    name = next(name for name in damage.entries(spare_folder) if is_down(name, layer))
    with damage.spoiled(spare_folder, name):
        async with moe_sdk.load(spare_folder) as model:
            alone = [await outcome(model, start) for start in starts]
            calls = [functools.partial(outcome, model, start) for start in starts]
            assert await together(*calls) == alone
            for start, ids, expected in zip(starts, sound, alone, strict=True):
                drafts = {"drafter": PredictionDrafter([*start, *ids]), "draft_length": 2}
                assert await outcome(model, start, **drafts) == expected
    assert {len(ids) for ids, _ in alone} == {0, 1, 2, 3}
    for (ids, error), whole in zip(alone, sound, strict=True):
        assert list(ids) == whole[: len(ids)]
        assert len(ids) == 3 if error is None else error.startswith(f"layer {layer}, Expert 6 ")


def is_down(name, layer):
    return f".{layer}." in name and ("down" in name or "output_linear" in name)


@pytest.mark.slow
async def test_no_gate_or_ranking_hides_a_damaged_tensor(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "model")
    async with moe_sdk.load(folder, draft_head=None) as model:
        sound = await model.logits(IDS)
    refused, values = 0, itertools.cycle(NOT_FINITE)
    for name, entry in damage.entries(folder).items():
        is_repeat = re.search(r"\.experts\.[1-9]", name)
        if not damage.is_float(name, entry) or "visual" in name or is_repeat:
            continue
        with damage.spoiled(folder, name, value := next(values)):
            try:
                logits = await logits_of(folder, IDS, threads=1, draft_head=None)
            except moe_sdk.NumericError:
                refused += 1
                continue
        # Only these are read for some tokens alone.
        assert "experts." in name or "ngram_embedding" in name, (name, value)
        assert np.array_equal(logits, sound), (name, value)
    assert refused > 16


@pytest.mark.parametrize(("matrix", "rows"), [("v_proj", slice(None)), ("k_proj", 0)])
async def test_an_overflowed_cache_names_its_layer_and_a_remedy(matrix, rows, tmp_path):
    reference = tiny.granite()
    reference.tensors[f"model.layers.1.self_attn.{matrix}.weight"][rows] *= 1e7
    tiny.save(reference, tmp_path)
    with pytest.raises(moe_sdk.NumericError, match=r"^layer 1 gave .*bf16"):
        await logits_of(tmp_path, [1, 2])
    assert np.isfinite(await logits_of(tmp_path, [1, 2], kv_dtype="bf16")).all()


@pytest.mark.slow
async def test_a_damaged_draft_head_fails_only_those_who_draft_with_it(tmp_path):
    heads.save_qwen("qwen3_5_moe", tmp_path)
    async with moe_sdk.load(tmp_path) as model:
        expected = await continuation(model, [1, 2], 8)
    with damage.spoiled(tmp_path, "mtp.fc.weight"):
        async with moe_sdk.load(tmp_path) as model:
            session = raw_session(model, [1, 2])
            with pytest.raises(moe_sdk.NumericError, match=r"tensor mtp\.fc\.weight"):
                await session.generate(
                    max_tokens=8, ignore_eos=True, drafter=HeadDrafter(model), draft_length=2
                )
            assert ids_of(await session.generate(drafter=None)) == expected

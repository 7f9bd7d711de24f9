"""The official configs and lists of tensors, at full size and with no weights."""

import os
import shutil
from pathlib import Path

import pytest

import moe_sdk
from benchmarks import hollow_checkpoint

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.slow,
    pytest.mark.skipif(
        not Path(os.environ.get("MOE_SDK_TEST_DATA", ""), "models/manifests").is_dir(),
        reason="MOE_SDK_TEST_DATA does not name the folder of official configs",
    ),
]

# Dense weights and Experts in GB, from the published totals, without vision towers and draft heads.
SIZES = {
    "OLMoE-1B-7B-0924": (1.0, 12.9),
    "Qwen3-30B-A3B": (3.1, 58.0),
    "DeepSeek-V2-Lite": (2.6, 28.8),
    "gpt-oss-20b": (3.6, 10.2),
    "gpt-oss-120b": (4.3, 61.0),
    "Qwen3.6-35B-A3B": (4.9, 64.4),
    "Qwen3.8-Flash-Next": (9.9, 241.6),
    "DeepSeek-V4-Flash": (8.9, 147.2),
    "DeepSeek-V4-Flash-DSpark": (8.9, 147.2),
}
HEADS = {
    "Qwen3.6-35B-A3B": ("mtp", 1.7),
    "Qwen3.8-Flash-Next": ("mtp", 5.2),
    "DeepSeek-V4-Flash": ("mtp", 3.6),
    "DeepSeek-V4-Flash-DSpark": ("block", 10.9),
}


@pytest.fixture
def hollow(tmp_path):
    yield lambda name: hollow_checkpoint.write(*hollow_checkpoint.official(name), tmp_path)
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("name", hollow_checkpoint.NAMES)
async def test_every_tensor_is_bound_or_skipped_and_the_plan_fits(hollow, name):
    folder = hollow(name)
    plan = await moe_sdk.inspect(folder, memory="16GiB", draft_head=None)
    # FP8 keeps a scale for each row of a tile, which is 3% more.
    assert plan.dense_bytes / 1e9 == pytest.approx(SIZES[name][0], rel=0.04, abs=0.06)
    assert plan.expert_bytes / 1e9 == pytest.approx(SIZES[name][1], abs=0.1)
    assert plan.fits
    assert plan.context_length >= 4096
    if name in HEADS:
        whole = await moe_sdk.inspect(folder, memory="16GiB")
        added = whole.dense_bytes + whole.expert_bytes - plan.dense_bytes - plan.expert_bytes
        assert (whole.draft_head, whole.fits) == (HEADS[name][0], True)
        assert added / 1e9 == pytest.approx(HEADS[name][1], abs=0.1)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("DeepSeek-V4-Flash", "tid2eid must name .* not only the first"),
        ("Qwen3.8-Flash-Next", "layer_multipliers must be positive"),
    ],
)
async def test_empty_tables_are_refused_before_the_weights_are_read(hollow, name, cause):
    with pytest.raises(moe_sdk.ModelFileError, match=cause):
        async with moe_sdk.load(hollow(name), memory="16GiB"):
            pass

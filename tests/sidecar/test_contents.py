"""What a sidecar holds, read with the `safetensors` and `gguf` packages."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest

import moe_sdk
from moe_sdk._sidecar.quantize import quantize
from tests.support import blocks, tiny
from tests.support.measures import mean_divergence, same_bits
from tests.support.scaled import each_scheme, save_granite
from tests.support.sessions import logits_of
from tests.support.sidecars import pack, weights_in, weights_of

pytestmark = pytest.mark.anyio

IDS = tiny.random_ids(40)


async def test_a_lossless_sidecar_holds_each_expert_whole_and_aligned(tmp_path):
    reference = tiny.granite(hidden_size=256, num_attention_heads=8, intermediate_size=64)
    formats = {"0.ffn_gate_exps": "Q4_K", "1.ffn_up_exps": "IQ2_XS", "down_exps": "Q5_0"}
    path = pack(
        tiny.save_gguf(reference, tmp_path / "model.gguf", formats, split_tensors=9).with_name(
            "model-00001-of-00003.gguf"
        )
    )
    stored, expected = weights_in(path), weights_of(reference)
    assert stored.keys() == expected.keys()
    assert all(np.array_equal(stored[key], expected[key]) for key in stored)

    content = path.read_bytes()
    data_offset = 8 + int.from_bytes(content[:8], "little")
    entries = json.loads(content[8:data_offset])
    del entries["__metadata__"]
    assert {(data_offset + each["data_offsets"][0]) % 4096 for each in entries.values()} == {0}


@pytest.mark.parametrize("experts", ["eager", "on_demand"])
async def test_a_lossless_sidecar_is_used_by_itself_and_changes_no_bit(spare_folder, experts):
    expected, path = await logits_of(spare_folder, IDS), pack(spare_folder)
    async with moe_sdk.load(spare_folder, experts=experts) as model:
        assert model.plan.sidecar == str(path)
        assert same_bits(await model.logits(IDS), expected)
    assert (await moe_sdk.inspect(spare_folder, sidecar=None)).sidecar is None

    with path.open("r+b") as file:  # shows that the Experts really come from it
        file.seek(-path.stat().st_size // 2, 2)
        file.write(bytes(path.stat().st_size // 2))
    assert not same_bits(await logits_of(spare_folder, IDS, experts=experts), expected)


@pytest.mark.slow
@each_scheme
async def test_scaled_experts_give_the_same_bits_on_demand_and_packed(scheme, tmp_path):
    save_granite(scheme, tmp_path)
    expected = await logits_of(tmp_path, IDS, experts="eager")
    pack(tmp_path)
    for sidecar in (None, "lossless"):
        for io in ("direct", "buffered", "mmap"):
            logits = await logits_of(tmp_path, IDS, experts="on_demand", io=io, sidecar=sidecar)
            assert same_bits(logits, expected)


@pytest.mark.parametrize("encoding", ["q8_0", "mxfp4"])
async def test_a_lossy_sidecar_runs_as_its_blocks_say_and_only_when_asked(
    encoding, oracle, tmp_path
):
    # Every Expert is used, so that no rounding can tip a router's choice.
    reference = tiny.granite(intermediate_size=64, num_local_experts=3, logits_scaling=1.0)
    narrow = reference.astype(tiny.DTYPES["BF16"])
    tiny.save(narrow, tmp_path)
    original = await logits_of(tmp_path, IDS)
    path = pack(tmp_path, encoding)
    assert same_bits(await logits_of(tmp_path, IDS), original)

    stored, reference = weights_in(path), narrow.astype(np.float32)
    for key, matrix in weights_of(reference).items():
        error = np.linalg.norm(stored[key] - matrix) / np.linalg.norm(matrix)
        assert 0 < error < {"q8_0": 2**-7, "mxfp4": 2**-3}[encoding]
        matrix[:] = stored[key]
    logits = await logits_of(tmp_path, IDS, sidecar=encoding)
    assert mean_divergence(oracle.logits(reference, IDS), logits) < 5e-5
    assert same_bits(await logits_of(tmp_path, IDS, sidecar=path, experts="on_demand"), logits)


@pytest.mark.parametrize("name", ["Q8_0", "MXFP4"])
@pytest.mark.parametrize("size", [0, 1e-30, 1e-6, 0.02, 1e4])
def test_rounding_is_at_least_as_close_as_the_gguf_packages(name, size):
    kind = blocks.FORMATS[name]
    weights = (np.random.default_rng(0).standard_t(4, (500, 32)) * size).astype(np.float32)
    ours = np.frombuffer(quantize(weights.tobytes(), "F32", name), np.uint8).reshape(500, -1)
    theirs = gguf.quants.quantize(weights, gguf.GGMLQuantizationType(kind.number))
    our_error, their_error = (
        np.linalg.norm(blocks.dequantize(kind, data).astype(np.float64) - weights)
        for data in (ours, theirs)
    )
    assert our_error <= their_error


@pytest.mark.parametrize("encoding", ["lossless", "mxfp4", "q8_0"])
async def test_a_stored_sidecar_of_format_1_still_opens(encoding, tmp_path):
    """These files stand for those on users' disks: never write them again."""
    folder = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "model")
    stored = await logits_of(folder, [1, 2, 3], sidecar=encoding, experts="on_demand")
    fresh = pack(folder, encoding, tmp_path / "fresh.safetensors")
    assert same_bits(stored, await logits_of(folder, [1, 2, 3], sidecar=fresh))

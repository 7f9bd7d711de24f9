"""`inspect --verify` finds what other libraries decode as not finite, and nothing else."""

import json
import math
import shutil

import numpy as np
import pytest

from moe_sdk._checkpoints.checkpoint import Tensor
from moe_sdk._checkpoints.formats import GGUF_FORMATS
from moe_sdk._checkpoints.source import open_checkpoint
from moe_sdk._compiler.adapters import describe
from moe_sdk._compiler.binding import bind
from moe_sdk._compiler.damage import find_damage, is_finite
from tests.support import blocks, damage, scaled, sidecars
from tests.support.commands import cli


def program_of(source):
    checkpoint = open_checkpoint(source)
    return bind(describe(checkpoint, None), checkpoint)


def found_in(program):
    return [(each.tensor, each.layer, each.expert) for each in find_damage(program, id)]


@pytest.mark.parametrize("kind", blocks.FORMATS.values(), ids=blocks.FORMATS)
def test_a_block_is_finite_if_its_values_are(kind, tmp_path):
    rng = np.random.default_rng(0)
    spoiled = [
        each for value in (math.nan, -math.inf) for each in damage.spoiled_blocks(kind, value)
    ]
    data = np.vstack([*spoiled, blocks.random_codes(kind, (150, kind.block_weights), rng)])
    if kind.name in ("MXFP4", "Q8_K"):  # whose largest finite scales overflow with a code
        data[len(spoiled) :, 0 if kind.name == "MXFP4" else 3] &= 0xBF
    with np.errstate(all="ignore"):
        expected = np.isfinite(blocks.dequantize(kind, data)).all(-1).tolist()
    (tmp_path / "blocks").write_bytes(data.tobytes())
    stored, shape = GGUF_FORMATS[kind.number], (kind.block_weights,)
    tensors = [
        Tensor("", stored, shape, tmp_path / "blocks", offset)
        for offset in range(0, data.size, kind.block_bytes)
    ]
    assert [is_finite(tensor, id) for tensor in tensors] == expected
    assert set(expected) == {False, True}


@pytest.mark.slow
@scaled.each_scheme
def test_a_bad_scale_is_traced_to_its_expert(scheme, tmp_path):
    scaled.save_granite(scheme, tmp_path)
    program = program_of(tmp_path)
    assert found_in(program) == []
    stacks = [name for name in damage.entries(tmp_path) if ".1." in name and "scale" in name]
    stacks = [name for name in stacks if "self_attn" not in name]
    assert len(stacks) == 2
    for name in stacks:
        for index, expert in ((0, 0), (-1, 2)):
            with damage.spoiled(tmp_path, name, math.inf, index):
                ((tensor, *place),) = found_in(program)
            assert place == [1, expert]
            assert tensor.startswith(name.partition("_scale")[0])


@pytest.mark.slow
def test_every_tensor_of_each_family_is_read(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "model")
    program = program_of(folder)
    assert found_in(program) == []
    for name, entry in damage.entries(folder).items():
        if damage.is_float(name, entry) and "visual" not in name:
            with damage.spoiled(folder, name):
                ((tensor, _, expert),) = found_in(program)
            assert tensor.startswith(name.removesuffix("_scales").removesuffix(".scale"))
            assert (expert is not None) == (
                ".experts." in name or "moe.input_linear" in name or "moe.output_linear" in name
            )


def test_a_tensor_of_many_pieces_is_read_to_its_end(gguf_file, monkeypatch):
    monkeypatch.setattr("moe_sdk._compiler.damage._PIECE_BYTES", 1001)
    offset = damage.last_block_of(gguf_file, "token_embd.weight", blocks.FORMATS["F32"])
    reports = []
    with damage.overwritten(gguf_file, offset, np.float32("inf").tobytes()):
        (found,) = find_damage(program_of(gguf_file), reports.append)
    assert found.tensor == "token_embd.weight"
    assert reports[-1].done == reports[-1].total


@pytest.mark.slow
def test_the_command_lists_all_damage_and_fails(tmp_path):
    kind = blocks.FORMATS["MXFP4"]
    file = damage.save_quantized(kind, tmp_path / "model.gguf")
    sound = cli("inspect", "--verify", "--model", file)
    assert (sound.returncode, sound.stdout.split()[-2:]) == (0, [b"all", b"finite"])

    expert = damage.last_block_of(file, "blk.1.ffn_up_exps.weight", kind, 5)
    dense = damage.last_block_of(file, "blk.0.attn_q.weight", kind)
    with damage.overwritten(file, expert, b"\xff"), damage.overwritten(file, dense, b"\xff"):
        text = cli("inspect", "--verify", "--model", file)
        assert cli("inspect", "--model", file).returncode == 0
        sidecar = tmp_path / "experts.safetensors"
        sidecars.pack(file, path=sidecar)
        record = cli("inspect", "--verify", "--json", "--model", file, "--sidecar", sidecar)
    assert (text.returncode, record.returncode) == (1, 1)
    assert text.stdout.decode().splitlines()[-2:] == [
        f"not finite     blk.0.attn_q.weight in {file}",
        f"not finite     layer 1, Expert 5: blk.1.ffn_up_exps.weight[5] in {file}",
    ]
    assert f"error: {file}: some weights are not finite" in text.stderr.decode()
    listed = json.loads(record.stdout)["not_finite"]
    assert {(each["file"], each["layer"], each["expert"]) for each in listed} == {
        (str(file), None, None),
        (str(sidecar), 1, 5),
    }

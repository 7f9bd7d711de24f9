"""A sidecar never harms its checkpoint, is never half there, and is never used once stale."""

import json
import os
import shutil
import signal
import subprocess
import time
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

import moe_sdk
from tests.support import tiny
from tests.support.commands import COMMAND, cli
from tests.support.measures import same_bits
from tests.support.sessions import logits_of
from tests.support.sidecars import pack

pytestmark = pytest.mark.anyio


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def change_one_weight(folder, value):
    path = folder / "model.safetensors"
    tensors = tiny.read_tensors(path)
    name = max(name for name, values in tensors.items() if values.ndim == 3)
    tensors[name][-1, -1, -1] = value
    tiny.write_tensors(tensors, path)


def test_the_command_shows_progress_and_adds_one_file(spare_folder):
    before = files_in(spare_folder)
    done = cli("pack", "--model", spare_folder, "--experts", "MXFP4", "--json")
    path = spare_folder / "moe-sdk/model.mxfp4.safetensors"
    expected = {"path": str(path), "encoding": "mxfp4", "bytes": path.stat().st_size}
    assert json.loads(done.stdout) == expected
    assert b"Packing Experts" in done.stderr
    assert b"--sidecar mxfp4" in done.stderr
    assert files_in(spare_folder) == before | {path: path.read_bytes()}


async def test_one_changed_weight_makes_it_stale(spare_folder):
    pack(spare_folder)
    change_one_weight(spare_folder, 0.5)
    with pytest.raises(moe_sdk.ModelFileError, match=r"lossless\.safetensors: is stale.*pack"):
        await logits_of(spare_folder, [1])
    expected = await logits_of(spare_folder, [1], sidecar=None)
    pack(spare_folder)
    assert same_bits(await logits_of(spare_folder, [1]), expected)


@pytest.mark.parametrize("change", [{"num_local_experts": 5}, {"vocab_size": 301}])
async def test_another_models_sidecar_is_refused_from_the_headers(folder, tmp_path, change):
    path = pack(tiny.save(tiny.granite(**change), tmp_path))
    with pytest.raises(moe_sdk.ModelFileError, match="is stale"):
        await moe_sdk.inspect(folder, sidecar=path)


async def test_only_a_copied_checkpoint_is_compared_in_full(spare_folder, tmp_path):
    async def stages(source):
        reports = []
        await logits_of(source, [1], on_progress=reports.append)
        return {report.stage for report in reports}

    pack(spare_folder)
    assert await stages(spare_folder) == {"weights"}
    copy = shutil.copytree(spare_folder, tmp_path / "copy", copy_function=shutil.copy)
    assert await stages(copy) == {"sidecar", "weights"}


@pytest.mark.parametrize(
    ("damage", "error", "cause"),
    [
        (lambda data: data[:-1], moe_sdk.ModelFileError, "truncated"),
        (lambda data: b"", moe_sdk.ModelFileError, "lossless.safetensors"),
        (
            lambda data: data.replace(b'"version":"1"', b'"version":"2"'),
            moe_sdk.UnsupportedModelError,
            "a later moe-sdk",
        ),
        (
            lambda data: data.replace(b'"lossless"', b'"q8_0"    '),
            moe_sdk.ModelFileError,
            "holds q8_0 Experts, not lossless",
        ),
    ],
)
async def test_a_damaged_sidecar_is_refused(spare_folder, damage, error, cause):
    path = pack(spare_folder)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(error, match=cause):
        await logits_of(spare_folder, [1])


async def test_a_missing_sidecar_says_how_to_make_it(folder):
    with pytest.raises(moe_sdk.ModelFileError, match="moe-sdk pack --experts q8_0"):
        await logits_of(folder, [1], sidecar="q8_0")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_only_a_sidecar_is_ever_replaced(spare_folder, name):
    before = files_in(spare_folder)
    with pytest.raises(moe_sdk.ModelFileError, match="left alone"):
        pack(spare_folder, path=spare_folder / name)
    assert files_in(spare_folder) == before


def test_a_failed_pack_keeps_the_old_sidecar(spare_folder):
    pack(spare_folder, "q8_0")
    path = spare_folder / "model.safetensors"
    tensors = {
        name: np.full_like(values, np.inf) if ".1." in name and values.ndim == 3 else values
        for name, values in tiny.read_tensors(path).items()
    }
    tiny.write_tensors(tensors, path)
    before = files_in(spare_folder)
    with pytest.raises(moe_sdk.NumericError, match=r"layers\.1.*not finite"):
        pack(spare_folder, "q8_0")
    assert files_in(spare_folder) == before


def test_a_checkpoint_that_changes_meanwhile_is_not_packed(spare_folder):
    with pytest.raises(moe_sdk.ModelFileError, match="changed during packing"):
        pack(spare_folder, on_progress=lambda _: os.utime(spare_folder / "model.safetensors"))
    assert not any((spare_folder / "moe-sdk").iterdir())


def test_a_full_disk_is_refused_before_writing(spare_folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4096))
    with pytest.raises(moe_sdk.ModelFileError, match=r"has 4096 free"):
        pack(spare_folder)


def test_what_cannot_be_packed_says_why(tmp_path):
    with pytest.raises(moe_sdk.UnsupportedModelError, match="no Experts"):
        pack(tiny.save(tiny.llama(), tmp_path))
    file = tiny.save_gguf(tiny.granite(intermediate_size=64), tmp_path / "m.gguf", {"exps": "Q4_0"})
    with pytest.raises(moe_sdk.UnsupportedModelError, match="needs Experts in BF16"):
        pack(file, "mxfp4")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Two Experts of 48 MiB."""
    reference = tiny.granite(
        num_hidden_layers=1, num_local_experts=2, num_experts_per_tok=1, intermediate_size=43_712
    )
    folder = tiny.save(reference, tmp_path_factory.mktemp("wide"))
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("encoding", ["lossless", "mxfp4"])
def test_packing_holds_far_less_than_an_expert(wide, encoding):
    tracemalloc.start()
    try:
        pack(wide, encoding).unlink()
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()


def test_a_terminated_pack_leaves_nothing(wide, tmp_path):
    arguments = ["pack", "-m", wide, "--experts", "mxfp4", "-o", tmp_path / "out.safetensors"]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(tmp_path.iterdir()):
            time.sleep(0.001)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 130
    assert not any(tmp_path.iterdir())

"""`inspect`'s forecast. Its accuracy is a matter for `benchmarks.forecast`."""

import json

import gguf
import pytest

from moe_sdk._native.engine import Engine
from tests.support import tiny
from tests.support.hub import hub

__all__ = ["hub"]


@pytest.fixture
def forecast(command):
    return lambda *options: json.loads(command("inspect", "--json", *options).out)["forecast"]


def test_it_says_that_it_is_an_estimate(command, folder):
    text = command("inspect", "-m", folder).out
    assert "tokens a second on the CPU" in text
    assert "This is an estimate" in text


def test_a_token_reads_the_dense_matrices_and_its_share_of_experts(forecast, tmp_path):
    path = tiny.save_gguf(tiny.granite(), tmp_path / "m.gguf", {"ffn_gate_exps": "Q4_0"})
    reader = gguf.GGUFReader(path)
    used, held = (
        reader.fields[f"granitemoe.expert_{key}"].contents() for key in ("used_count", "count")
    )
    sizes = {each.name: each.n_bytes for each in reader.tensors if len(each.shape) > 1}
    if "output.weight" in sizes:
        del sizes["token_embd.weight"]
    expected = sum(size * (used / held if "_exps" in name else 1) for name, size in sizes.items())
    found = forecast("-m", path)
    assert (found["bytes_per_token"], found["disk_bytes_per_token"]) == (round(expected), 0)


def test_every_family_has_one(forecast, source):
    assert forecast("-m", source)["tokens_per_second"] > 0


def test_a_slower_disk_or_a_smaller_cache_lowers_it(forecast, folder, monkeypatch):
    async def time_formats(_, formats, size_bytes):
        return [1e-10] * len(formats)

    def speed(cache, disk_seconds):
        async def time_reads(*_, **__):
            return disk_seconds

        monkeypatch.setattr(Engine, "time_reads", time_reads)
        options = ("--experts", "on_demand", "--expert-cache", cache)
        return forecast("-m", folder, *options)["tokens_per_second"]

    monkeypatch.setattr(Engine, "time_formats", time_formats)
    in_memory = forecast("-m", folder)["tokens_per_second"]
    assert in_memory > speed("512KiB", 1e-9) > speed("256KiB", 1e-9) > speed("256KiB", 1e-8)


def test_the_disk_is_timed_with_no_weight_downloaded(forecast, hub, tmp_path):
    tiny.save(tiny.granite(), hub.folder)
    found = forecast("-m", "owner/repo", "--experts", "on_demand", "--expert-cache", "256KiB")
    assert 0 < found["disk_bytes_per_token"] < found["bytes_per_token"]
    assert found["disk_bytes_per_second"] > 0
    assert "model.safetensors" not in hub.fetched
    assert not [*(tmp_path / "cache").rglob("sample")]

"""`list`, `pull` and `rm`, on a cache that the real client fills from a mock of the Hub."""

import json
import shutil

import huggingface_hub
import pytest

import moe_sdk
from tests.support import tiny
from tests.support.hub import COMMIT, hub

__all__ = ["hub"]


@pytest.fixture
def listed(command):
    return lambda: {m["name"]: m for m in json.loads(command("list", "--json").out)["models"]}


@pytest.fixture
def two_ggufs(hub, command, gguf_file):
    for tag in ("Q4_K_M", "Q8_0"):
        shutil.copy(gguf_file, hub.folder / f"tiny-{tag}.gguf")
        assert command("pull", f"owner/repo:{tag}").status == 0


def bytes_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return sum(path.stat().st_size for path in files)


def test_the_version_is_the_packages(command):
    done = command("--version")
    assert (done.status, done.out) == (0, f"moe-sdk {moe_sdk.__version__}\n")


def test_a_missing_cache_lists_nothing_and_is_not_made(hub, command, listed, tmp_path):
    done = command("list")
    assert (done.status, done.out, listed()) == (0, "", {})
    assert "moe-sdk pull" in done.err
    assert command("rm", "owner/repo").status == 1
    assert not (tmp_path / "cache").exists()


def test_a_pulled_model_is_listed_and_runs_offline(hub, command, listed, monkeypatch):
    tiny.save(tiny.granite(), hub.folder, max_shard_size="600KB")
    size = sum(path.stat().st_size for path in hub.folder.glob("*.safetensors"))
    pulled = command("pull", "owner/repo")
    assert "Downloading model-0000" in pulled.err
    (model,) = listed().values()
    assert (model["name"], model["bytes"], model["whole"]) == ("owner/repo", size, True)
    assert model["path"] == pulled.out.strip()
    assert command("list").out.splitlines()[1].startswith("owner/repo ")

    hub.fetched.clear()
    assert command("pull", "owner/repo").out == pulled.out
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert command("run", "-m", "owner/repo", "--max-tokens", 1, "Hi").status == 0
    assert hub.fetched == []


def test_a_model_that_cannot_run_is_refused_before_its_weights(hub, command):
    tiny.save(tiny.granite(), hub.folder)
    (hub.folder / "config.json").write_text('{"model_type": "unheard_of"}')
    done = command("pull", "owner/repo")
    assert (done.status, "unheard_of" in done.err) == (1, True)
    assert "model.safetensors" not in hub.fetched


def test_a_download_that_stopped_is_listed_as_a_part(hub, command, listed):
    tiny.save(tiny.granite(), hub.folder, max_shard_size="600KB")
    for name in ("model.safetensors.index.json", min(hub.folder.glob("*.safetensors")).name):
        huggingface_hub.hf_hub_download("owner/repo", name)
    assert not listed()["owner/repo"]["whole"]
    assert "in part" in command("list").out


def test_each_listed_name_gives_that_model_back(two_ggufs, hub, command, listed, gguf_file):
    (hub.folder / "old").mkdir()
    for name in ("plain.gguf", "old/tiny-Q8_0.gguf"):
        shutil.copy(gguf_file, hub.folder / name)
        huggingface_hub.hf_hub_download("owner/repo", name)
    models = listed()
    assert len(models) == 4
    for name, model in models.items():
        assert command("pull", name).out.strip() == model["path"]


def test_a_pinned_model_is_listed_with_its_revision(hub, command, listed):
    tiny.save(tiny.granite(), hub.folder)
    command("pull", f"owner/repo@{COMMIT}")
    assert list(listed()) == [f"owner/repo@{COMMIT}"]
    assert command("rm", "-y", "owner/repo@v2").status == 1
    assert command("rm", "-y", f"owner/repo@{COMMIT}").status == 0
    assert listed() == {}


@pytest.mark.parametrize("answer", [b"", b"\n", b"no\n"])
def test_rm_says_what_it_would_delete_and_needs_a_yes(two_ggufs, command, listed, answer):
    done = command("rm", "owner/repo:Q8_0", stdin=answer)
    assert (done.status, len(listed())) == (1, 2)
    assert "owner/repo:Q8_0" in done.err
    assert "Q4_K_M" not in done.err


def test_rm_deletes_one_quantization_with_its_sidecar(two_ggufs, command, listed, tmp_path):
    for tag in ("Q4_K_M", "Q8_0"):
        assert command("pack", "-m", f"owner/repo:{tag}").status == 0
    before, held = listed(), bytes_in(tmp_path / "cache")
    doomed = before.pop("owner/repo:Q8_0")
    assert "lossless" in command("list").out
    done = command("rm", "--json", "hf.co/owner/repo:q8_0", stdin=b"Y\r\n")
    freed = doomed["bytes"] + doomed["sidecars"]["lossless"]
    assert json.loads(done.out) == {"deleted": ["owner/repo:Q8_0"], "bytes": freed}
    assert (listed(), bytes_in(tmp_path / "cache")) == (before, held - freed)


def test_rm_of_a_repository_leaves_a_fork_of_it(two_ggufs, command, listed, tmp_path):
    cache = tmp_path / "cache"
    for fork in ("a--repo", "z--repo"):
        shutil.copytree(cache / "models--owner--repo", cache / f"models--{fork}", symlinks=True)
    assert command("rm", "--yes", "owner/repo").status == 0
    assert {name.partition(":")[0] for name in listed()} == {"a/repo", "z/repo"}
    assert not (cache / "models--owner--repo").exists()


@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [
        ("owner/repo:Q6_K", 1, "did you mean owner/repo:Q"),
        ("repo:Q8_0", 1, "did you mean owner/repo:Q8_0?"),
        ("zzz", 1, "moe-sdk list"),
        (".", 2, "is a path"),
    ],
)
def test_rm_of_anything_else_deletes_nothing(two_ggufs, command, listed, name, status, cause):
    done = command("rm", "--yes", name)
    assert (done.status, len(listed())) == (status, 2)
    assert cause in done.err

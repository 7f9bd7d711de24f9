"""Downloads by the real client, from a mock of the Hub on loopback."""

import logging
import shutil
import time
from types import SimpleNamespace

import anyio
import huggingface_hub
import huggingface_hub.constants
import pytest

import moe_sdk
from moe_sdk._checkpoints import hub as downloads
from moe_sdk._checkpoints import hub_client
from moe_sdk._checkpoints.source import HubSource, choose_gguf, parse_source
from tests.support import converter, heads, tiny
from tests.support.hub import COMMIT, hub
from tests.support.measures import same_bits
from tests.support.sessions import logits_of

pytestmark = pytest.mark.anyio

__all__ = ["hub"]


async def test_only_the_files_that_the_model_needs_are_fetched(folder, hub):
    tiny.save(tiny.granite(), hub.folder, max_shard_size="600KB")
    needed = {path.name for path in hub.folder.iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py"):
        (hub.folder / name).touch()
    reports = []
    logits = await logits_of("owner/repo", [1, 2], on_progress=reports.append)
    assert same_bits(logits, await logits_of(folder, [1, 2]))
    assert set(hub.fetched) == needed
    assert (reports[0].stage, reports[-1].stage) == ("download", "weights")


async def test_a_quantization_picks_every_part_of_its_gguf(hub):
    (hub.folder / "Q4_K_M").mkdir()
    tiny.save_gguf(tiny.granite(), hub.folder / "Q4_K_M/tiny-Q4_K_M.gguf", split_tensors=12)
    (hub.folder / "tiny-Q8_0.gguf").touch()
    plan = await moe_sdk.inspect("owner/repo:q4_k_m", memory="1GiB")
    assert plan == await moe_sdk.inspect(hub.folder / "Q4_K_M", memory="1GiB")
    hub.fetched.clear()
    assert (await logits_of("owner/repo:q4_k_m", [1])).shape == (1, tiny.VOCABULARY)
    assert hub.fetched == [f"Q4_K_M/tiny-Q4_K_M-0000{part}-of-00002.gguf" for part in (1, 2)]


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
@pytest.mark.parametrize("takes_ranges", [True, False])
async def test_inspect_leaves_the_weights_on_the_hub(tmp_path, hub, kind, takes_ranges):
    hub.takes_ranges = takes_ranges
    reference = tiny.granite(intermediate_size=2048)
    if kind == "gguf":
        tiny.save_gguf(reference, hub.folder / "model.gguf", split_tensors=12)
    else:
        tiny.save(reference, hub.folder, max_shard_size="20MB")
    plan = await moe_sdk.inspect("owner/repo", memory="1GiB")
    assert plan == await moe_sdk.inspect(hub.folder, memory="1GiB")
    assert not any(tmp_path.glob(f"cache/**/*.{kind}"))
    assert 0 < hub.sent_bytes < plan.expert_bytes / 10
    assert takes_ranges or await anyio.to_thread.run_sync(hub.hung_up.wait, 30)


async def test_a_header_that_the_hub_refuses_is_named(folder, hub):
    shutil.copytree(folder, hub.folder, dirs_exist_ok=True)
    hub.refuses = lambda path: path.endswith(".safetensors")
    with pytest.raises(moe_sdk.ModelFileError, match=r"did not supply model\.safetensors.*403"):
        await moe_sdk.inspect("owner/repo")


async def test_an_unknown_repository_is_named(hub):
    with pytest.raises(moe_sdk.ModelFileError, match=r"owner/other: is not a local path.*404"):
        await logits_of("owner/other", [1])


@pytest.mark.parametrize("cause", ["403", "offline mode"])
async def test_a_cached_model_loads_without_the_hub(folder, hub, cause, caplog, monkeypatch):
    shutil.copytree(folder, hub.folder, dirs_exist_ok=True)
    (hub.folder / "README.md").write_text("It is never fetched.")
    # The client then knows of a file that its cache lacks.
    huggingface_hub.snapshot_download("owner/repo", allow_patterns="config.json")
    expected = await logits_of("owner/repo", [1])
    hub.refuses = lambda path: True
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", cause == "offline mode")
    assert same_bits(await logits_of("owner/repo", [1]), expected)
    (record,) = (each for each in caplog.records if each.name.startswith("moe_sdk._checkpoints"))
    assert record.levelno == logging.WARNING
    assert record.message.startswith("owner/repo: using the cached copy")
    assert cause in record.message


async def test_cancelling_stops_the_transfer(hub):
    with tiny.save_gguf(tiny.granite(), hub.folder / "model.gguf").open("ab") as file:
        file.truncate(1 << 30)
    with anyio.CancelScope() as scope:
        await logits_of("owner/repo", [1], on_progress=lambda _: scope.cancel())
    assert scope.cancelled_caught
    assert await anyio.to_thread.run_sync(hub.hung_up.wait, 30)


NAMES = ["m-BF16.gguf", "m-F16.gguf", "m.Q4_K.gguf", "m-Q4_K_M.gguf", "mmproj-F16.gguf"]


@pytest.mark.parametrize("name", NAMES[:4])
def test_a_quantization_matches_a_whole_tag(name):
    assert choose_gguf("repo", NAMES, name[2:].removesuffix(".gguf")) == name


@pytest.mark.parametrize("tag", [None, "Q2_K"])
def test_an_unclear_choice_lists_the_files(tag):
    with pytest.raises(moe_sdk.ModelFileError, match=r"name one of m-BF16\.gguf, m-F16"):
        choose_gguf("repo", NAMES, tag)


BESIDE = ["m-Q8_0.gguf", "mtp-m-Q8_0.gguf", "eagle3-m-BF16.gguf", "dflash-m-Q8_0.gguf"]
BESIDE += ["m.mmproj-Q8_0.gguf", "imatrix_unsloth.gguf", "m.imatrix.gguf"]


@pytest.mark.parametrize("tag", [None, "Q8_0", "m-Q8_0", "m-Q8_0.gguf", "latest"])
def test_files_that_go_with_a_model_are_not_taken_for_it(tag):
    assert choose_gguf("repo", BESIDE, tag) == "m-Q8_0.gguf"


def test_the_closest_name_wins():
    names = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "big-m-Q8_0.gguf", "m-Q8_0.gguf"]
    names += ["m-MTP-imatrix-Q2_K.gguf"]
    for tag, place in {"Q4_K_M": 0, "UD-Q4_K_M": 1, "m-Q8_0.gguf": 3, "Q2_K": 4}.items():
        assert choose_gguf("repo", names, tag) == names[place]
    with pytest.raises(moe_sdk.ModelFileError, match="no GGUF matches 'BF16'"):
        choose_gguf("repo", BESIDE, "BF16")
    with pytest.raises(moe_sdk.ModelFileError, match="holds no model"):
        choose_gguf("repo", BESIDE[1:], None)


def test_a_folder_takes_a_quantization_too(tmp_path):
    for name in ("m-Q8_0.gguf", "m-F16.gguf"):
        (tmp_path / name).touch()
    assert parse_source(f"{tmp_path}:f16") == tmp_path / "m-F16.gguf"


@pytest.mark.parametrize(
    ("name", "tag", "revision", "folder"),
    [
        ("hf.co/o/r:Q4_K_M", "Q4_K_M", None, "."),
        ("https://huggingface.co/o/r/", None, None, "."),
        ("https://huggingface.co/o/r/tree/v2/Q8_0", None, "v2", "Q8_0"),
        ("https://huggingface.co/o/r/blob/main/config.json", None, "main", "."),
        (
            "https://hf.co/o/r/resolve/refs%2Fpr%2F1/a/m.gguf?download=true",
            "a/m.gguf",
            "refs/pr/1",
            "",
        ),
        ("huggingface.co/o/r?show_file_info=m-Q8_0.gguf", "m-Q8_0.gguf", None, ""),
        ("hf://o/r@v2/m.gguf", "m.gguf", "v2", ""),
        ("o/r@refs/pr/1:Q8_0", "Q8_0", "refs/pr/1", ""),
        (" o/r:Q8_0@v2\n", "Q8_0", "v2", ""),
    ],
)
def test_a_name_is_read_as_people_copy_it(name, tag, revision, folder):
    assert parse_source(name) == HubSource("o/r", tag, revision, folder)


@pytest.mark.parametrize("revision", ["v2", COMMIT])
async def test_a_revision_pins_a_model_offline_too(folder, hub, revision):
    shutil.copytree(folder, hub.folder / "inner")
    name = f"https://huggingface.co/owner/repo/tree/{revision}/inner"
    expected = await logits_of(name, [1])
    assert all(revision in path for path in hub.requests if "owner" in path)
    hub.refuses = lambda path: True
    assert same_bits(await logits_of(name, [1]), expected)
    with pytest.raises(moe_sdk.ModelFileError, match="403"):
        await logits_of(name.replace(revision, "v3"), [1])


async def test_a_cached_model_costs_one_request_until_it_changes(folder, hub):
    shutil.copytree(folder, hub.folder, dirs_exist_ok=True)
    await logits_of("owner/repo", [1])
    hub.requests.clear()
    await logits_of("owner/repo", [1])
    assert len(hub.requests) == 1
    (hub.folder / "model.safetensors").touch()
    await logits_of("owner/repo", [1])
    assert any(path.endswith("model.safetensors") for path in hub.requests)


@pytest.mark.parametrize("change", [{"model_type": "mamba"}, {"hidden_act": "gelu"}])
async def test_a_model_that_its_config_rules_out_costs_no_request_for_weights(hub, change):
    model = tiny.granite()
    model.config |= change
    tiny.save(model, hub.folder, max_shard_size="600KB")
    with pytest.raises(moe_sdk.UnsupportedModelError, match=next(iter(change.values()))):
        await logits_of("owner/repo", [1])
    assert not any(path.endswith(".safetensors") for path in hub.requests)


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
async def test_no_weight_is_fetched_for_a_model_that_cannot_fit(hub, kind, monkeypatch):
    if kind == "gguf":
        tiny.save_gguf(tiny.granite(), hub.folder / "model.gguf")
    else:
        tiny.save(tiny.granite(), hub.folder)
    with pytest.raises(moe_sdk.MemoryBudgetError):
        await logits_of("owner/repo", [1], memory="1MiB")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    with pytest.raises(moe_sdk.ModelFileError, match="has 100,000 free"):
        await logits_of("owner/repo", [1])
    assert f"model.{kind}" not in hub.fetched


@pytest.mark.slow
async def test_a_silent_hub_is_not_waited_for(folder, hub, monkeypatch):
    shutil.copytree(folder, hub.folder, dirs_exist_ok=True)
    with monkeypatch.context() as patch:
        patch.setattr(hub_client, "SECONDS_TO_ANSWER", 1)
        patch.setattr(downloads, "_SECONDS_WITHOUT_PROGRESS", 2)
        for ending in ("main", "config.json", "safetensors"):
            hub.stalls = lambda path, ending=ending: path.endswith(ending)
            with pytest.raises(moe_sdk.ModelFileError, match=r"timed out|sent nothing"):
                await logits_of("owner/repo", [1])
    hub.stalls = lambda path: False
    expected = await logits_of("owner/repo", [1])
    hub.stalls, started = lambda path: True, time.monotonic()
    assert same_bits(await logits_of("owner/repo", [1]), expected)
    assert time.monotonic() - started < 10


@pytest.mark.converter
async def test_an_mtp_file_in_the_repository_is_fetched_only_if_it_is_used(
    hub, tmp_path, peer_source, monkeypatch
):
    heads.save_with_mtp("glm4_moe", source := tmp_path / "source")
    (hub.folder / "MTP").mkdir()
    files = {"m-F16.gguf": [], "m-Q8_0.gguf": ["--no-mtp"], "MTP/mtp-m-Q8_0.gguf": ["--mtp"]}
    for name, flags in files.items():
        converter.convert(peer_source, source, hub.folder / name, "--outtype", "q8_0", *flags)
    (hub.folder / "MTP/mtp-m-BF16.gguf").write_bytes(b"not wanted")

    def held():
        return sorted(each.name for each in (tmp_path / "cache").rglob("*.gguf"))

    plan = await moe_sdk.inspect("owner/repo:Q8_0")
    assert (plan.draft_head, held()) == ("mtp", [])
    assert plan.draft_heads_seen == ("MTP/mtp-m-BF16.gguf", "MTP/mtp-m-Q8_0.gguf")
    async with moe_sdk.load("owner/repo:F16") as model:
        assert (model.plan.draft_head, held()) == ("mtp", ["m-F16.gguf"])
    for is_offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
        async with moe_sdk.load("owner/repo:Q8_0") as model:
            assert model.plan.draft_head == "mtp"
            assert held() == ["m-F16.gguf", "m-Q8_0.gguf", "mtp-m-Q8_0.gguf"]

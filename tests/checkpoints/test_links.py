"""Names and links that come with a model stay in its folder. The Hub cache's own links work."""

import hashlib
import json

import pytest

import moe_sdk
from tests.support.measures import same_bits
from tests.support.refusals import assert_refused
from tests.support.sessions import logits_of

pytestmark = pytest.mark.anyio

OUTSIDE = "outside the model's folder"


def move_and_link(file, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    file.symlink_to(file.rename(target))


async def test_a_shard_name_cannot_leave_the_folder(copy_of):
    index = copy_of("safetensors") / "model.safetensors.index.json"
    sound = copy_of("sidecar", "other") / "model.safetensors"
    for name in (
        "../other/model.safetensors",
        "a/../../other/model.safetensors",
        str(sound),
        "..\\other\\model.safetensors",
        "C:model.safetensors",
        "a\0",
        "",
    ):
        index.write_text(json.dumps({"weight_map": {"a": name}}))
        await assert_refused(index.parent, index, OUTSIDE)


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ("safetensors", "model-00002-*"),
        ("safetensors", "*.index.json"),
        ("safetensors", "config.json"),
        ("safetensors", "tokenizer.json"),
        ("gguf", "model-00002-*"),
    ],
)
@pytest.mark.parametrize("target", ["private/file", f"private/{'a' * 64}"])
async def test_a_link_cannot_leave_the_folder(copy_of, tmp_path, form, pattern, target):
    (file,) = copy_of(form).glob(pattern)
    move_and_link(file, tmp_path / target)
    await assert_refused(file.parent, file, OUTSIDE)


async def test_a_template_cannot_read_another_file_into_the_prompt(spare_folder, tmp_path):
    (tmp_path / "notes").write_text("private")
    (spare_folder / "chat_template.jinja").symlink_to("../notes")
    await assert_refused(spare_folder, spare_folder / "chat_template.jinja", OUTSIDE)


async def test_a_linked_subfolder_cannot_leave_the_folder(copy_of):
    index = copy_of("safetensors") / "model.safetensors.index.json"
    index.with_name("parts").symlink_to(copy_of("sidecar", "other"))
    index.write_text(json.dumps({"weight_map": {"a": "parts/model.safetensors"}}))
    await assert_refused(index.parent, index.parent / "parts", OUTSIDE)


async def test_a_loop_of_links_is_named(spare_folder):
    file = spare_folder / "config.json"
    file.unlink()
    file.symlink_to(file.name)
    await assert_refused(spare_folder, file, "cannot be read")


@pytest.mark.parametrize("shared_store", [False, True])
@pytest.mark.parametrize("form", ["safetensors", "gguf"])
async def test_the_hub_caches_links_work(copy_of, tmp_path, form, shared_store):
    snapshot = copy_of(form, "hub/models--owner--repo/snapshots/0123")
    expected, blobs = await logits_of(snapshot, [1, 2]), snapshot.parents[1] / "blobs"
    blobs.mkdir()
    for file in list(snapshot.iterdir()):
        name = hashlib.sha256(file.read_bytes()).hexdigest()
        file.rename(blobs / name)
        file.symlink_to(f"../../blobs/{name}")
        if shared_store:
            move_and_link(blobs / name, tmp_path / "hub/blobs" / name[:2] / name)
    (tmp_path / "mine").symlink_to(snapshot)
    for source in (snapshot, tmp_path / "mine", max(snapshot.glob(f"*.{form}"))):
        assert same_bits(await logits_of(source, [1, 2]), expected)
    if not shared_store:
        snapshot.parents[1].rename(tmp_path / "another disk")
        snapshot.parents[1].symlink_to(tmp_path / "another disk")
        assert same_bits(await logits_of(snapshot, [1, 2]), expected)


async def test_the_link_that_the_user_names_leads_anywhere(gguf_file, tmp_path):
    link = tmp_path / "links/latest.gguf"
    link.parent.mkdir()
    link.symlink_to(gguf_file)
    for source in (link, link.parent):
        assert (await moe_sdk.inspect(source)).layers == 2

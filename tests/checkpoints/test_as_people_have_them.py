"""Files that have been through an editor, odd paths, and folders that cannot be written."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import moe_sdk
from tests.support import tiny
from tests.support.measures import same_bits
from tests.support.refusals import assert_refused
from tests.support.sessions import SEEDED, ids_of, logits_of
from tests.support.sidecars import pack

pytestmark = pytest.mark.anyio


async def chat_with(source, **options):
    async with moe_sdk.load(source, **options) as model:
        session = model.session(sampling=moe_sdk.Sampling(seed=1))
        await session.generate("the café", max_tokens=8)
        return session.tokens


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_text_files_may_have_a_bom_and_crlf(copy_of, encoding):
    folder = copy_of("safetensors")
    template = "é\n{% if true %}\n{{ bos_token + '\n' }}\n{% endif %}\n" + tiny.TEMPLATE + "\n"
    (folder / "chat_template.jinja").write_text(template, "utf-8")
    (folder / "special_tokens_map.json").write_text('{"bos_token": "<|start|>"}')
    (folder / "generation_config.json").write_text('{"temperature": 9.0}')
    expected = await chat_with(folder)
    assert expected[:5] == [*"é\n".encode(), tiny.START, ord("\n")]

    for file in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        text = file.read_text("utf-8")
        if file.suffix == ".json":
            text = json.dumps(json.loads(text), indent=1, ensure_ascii=False)
        file.write_text(text, encoding, newline="\r\n")
    assert await chat_with(folder) == expected


@pytest.mark.parametrize(
    "name",
    [
        "mes modèles [1] 日本",
        "cafe\u0301 ~ 100%",
        pytest.param(
            "caf\udce9",  # Latin-1
            marks=pytest.mark.skipif(sys.platform != "linux", reason="names are Unicode here"),
        ),
    ],
)
@pytest.mark.parametrize("form", ["safetensors", "gguf"])
async def test_paths_may_have_spaces_accents_and_a_tilde(
    copy_of, tmp_path, monkeypatch, form, name
):
    monkeypatch.setenv("HOME", str(tmp_path))
    expected = await logits_of(copy_of(form, "plain"), [1, 2])
    folder = copy_of(form, name)
    for file in folder.glob("*.gguf"):
        file.rename(file.with_name(file.name.replace("model", name)))
    sidecar = pack(folder, path=tmp_path / f"{name}.experts")
    options = {"sidecar": f"~/{sidecar.name}", "experts": "on_demand"}
    async with moe_sdk.load(f"~/{name}", **options) as model:
        assert same_bits(await model.logits([1, 2]), expected)
        session = model.session(sampling=SEEDED)
        await session.generate("Hi", max_tokens=2)
        await session.save(f"~/{name} saved/{name}")
        assert (tmp_path / f"{name} saved" / name).is_file()
        restored = await model.restore(f"~/{name} saved/{name}")
        replies = [await each.generate("More", max_tokens=4) for each in (session, restored)]
        assert ids_of(replies[0]) == ids_of(replies[1])

    os.truncate(sidecar, 0)
    await assert_refused(f"~/{name}", sidecar, "is truncated", **options)


async def test_a_folder_with_one_gguf_is_that_model(gguf_file):
    folder, expected = gguf_file.parent, await logits_of(gguf_file, [1, 2])
    for name in ("README.md", "config.json", "mmproj-F16.gguf", "._model.gguf", "a.gguf.part"):
        (folder / name).write_text("{}")
    pack(folder)
    assert same_bits(await logits_of(folder, [1, 2]), expected)
    shutil.copy(gguf_file, folder / "other.gguf")
    await assert_refused(folder, folder, r"several GGUF models match; name one of model\.gguf, oth")


async def test_sizes_are_taken_as_people_type_them(folder):
    sizes = {"8G": 8 << 30, "8 gb": 8 * 10**9, "1.5GiB": 3 << 29, " 64 mib\n": 64 << 20}
    for text, size in sizes.items():
        assert (await moe_sdk.inspect(folder, memory=text)).budget_bytes == size
    for text in ("8 gigs", "1,5G", "-8G", "G", "", "1e9", "9" * 5000):
        with pytest.raises(ValueError, match="memory must be"):
            await moe_sdk.inspect(folder, memory=text)


_READ_ONLY_USER = """
import sys, anyio, moe_sdk
from moe_sdk._cli import main

async def use(folder):
    async with moe_sdk.load(folder, experts="on_demand") as model:
        session = await model.restore(f"{folder}/saved")
        print([token.id for token in (await session.generate("More", max_tokens=4)).tokens])
        try:
            await session.save(f"{folder}/saved")
        except moe_sdk.SnapshotError as error:
            print(error)
    try:
        await moe_sdk.inspect(folder, sidecar=f"{folder}/closed/sidecar")
    except moe_sdk.ModelFileError as error:
        print(error)

anyio.run(use, sys.argv[1])
sys.argv[1:] = ["pack", "--model", sys.argv[1]]
sys.exit(main())
"""


@pytest.mark.parametrize("form", ["sidecar", pytest.param("gguf", marks=pytest.mark.slow)])
async def test_a_read_only_folder_loads_and_refuses_writes_clearly(copy_of, form):
    command = [sys.executable, "-c", _READ_ONLY_USER]
    if os.geteuid() == 0:  # modes bind root only once it gives up the right to ignore them
        if shutil.which("setpriv") is None:
            pytest.skip("root needs setpriv to be bound by a folder's mode")
        rights = "-dac_override,-dac_read_search"
        command[:0] = ["setpriv", f"--bounding-set={rights}", f"--inh-caps={rights}"]
    folder = copy_of(form)
    async with moe_sdk.load(folder) as model:
        session = model.session(sampling=SEEDED)
        await session.generate("Hi", max_tokens=2)
        await session.save(folder / "saved")
        expected = ids_of(await session.generate("More", max_tokens=4))
    paths = [folder, *folder.rglob("*")]
    (folder / "closed").mkdir(0)
    for path in paths:
        path.chmod(0o555 if path.is_dir() else 0o444)
    done = subprocess.run([*command, folder], capture_output=True, text=True, check=False)
    for path in (*paths, folder / "closed"):
        path.chmod(0o755)
    assert done.stdout.splitlines() == [
        str(expected),
        f"{folder}/saved: cannot be written: Permission denied",
        f"{folder}/closed/sidecar: cannot be read: Permission denied",
    ], done.stderr
    assert "cannot be written: Permission denied; choose another place" in done.stderr


async def test_a_stated_head_that_the_file_lacks_costs_no_layer(tmp_path, gguf_file):
    def edit(writer):
        writer.add_uint32("granitemoe.nextn_predict_layers", 1)

    stating = tiny.save_gguf(tiny.granite(), tmp_path / "stating.gguf", edit=edit)
    assert same_bits(await logits_of(stating, [1, 2]), await logits_of(gguf_file, [1, 2]))


async def test_a_gguf_may_give_a_count_for_each_layer(tmp_path, gguf_file):
    def with_heads(counts):
        def edit(writer):
            writer.add_array("granitemoe.attention.head_count_kv", counts)

        return tiny.save_gguf(tiny.granite(), tmp_path / "listing.gguf", edit=edit)

    heads = tiny.granite().settings.num_key_value_heads
    listing = with_heads([heads, heads])
    assert same_bits(await logits_of(listing, [1, 2]), await logits_of(gguf_file, [1, 2]))
    with pytest.raises(moe_sdk.UnsupportedModelError, match="differs between layers"):
        await logits_of(with_heads([heads, 2 * heads]), [1])


async def test_whole_numbers_may_be_written_with_a_point(folder, spare_folder):
    config = json.loads((folder / "config.json").read_text(), parse_int=float)
    (spare_folder / "config.json").write_text(json.dumps(config))
    (spare_folder / "generation_config.json").write_text('{"top_k": 1.0, "eos_token_id": [7.0]}')
    assert same_bits(await logits_of(spare_folder, [1, 2]), await logits_of(folder, [1, 2]))
    async with moe_sdk.load(spare_folder) as model:
        reply = await model.session().generate("Hi", sampling=moe_sdk.Sampling(logit_bias={7: 99}))
    assert [token.id for token in reply.tokens] == [7]

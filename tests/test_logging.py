"""Each failure that the library works around is logged, and the log holds no prompt."""

import dataclasses
import errno
import json
import logging
import os
import shutil
import subprocess
import sys

import pytest

import moe_sdk
from moe_adapters.granite import GraniteMoe
from moe_sdk import ir
from tests.support.sidecars import pack

pytestmark = pytest.mark.anyio


@pytest.fixture
def logged(caplog):
    """Gives the level of each record of the library that holds a text."""
    caplog.set_level(logging.DEBUG, "moe_sdk")
    return lambda text: [
        record.levelname
        for record in caplog.records
        if record.name.startswith("moe_sdk.") and text in record.getMessage()
    ]


async def test_a_sound_model_logs_no_warning_and_no_prompt(folder, logged):
    async with moe_sdk.load(folder) as model:
        await model.session().generate("a secret", max_tokens=2)
    assert set(logged("")) <= {"DEBUG", "INFO"}
    assert logged("secret") == []


async def test_a_broken_adapter_is_logged_when_another_serves(
    folder, tmp_path, monkeypatch, logged, caplog
):
    package = tmp_path / "broken-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[moe_sdk.adapters]\nbroken = no_such_module:A\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert (await moe_sdk.inspect(folder)).family == "Granite MoE"
    assert logged("the adapter 'broken' failed to load") == ["WARNING"]
    assert "No module named 'no_such_module'" in caplog.text


async def test_a_draft_head_that_is_left_out_is_logged(folder, logged):
    class WithAbsentHead(GraniteMoe):
        def describe(self, config):
            model = super().describe(config)
            head = ir.MtpHead(
                embedding_norm=model.head_input,
                hidden_norm=model.head_input,
                embedding=ir.Weight("mtp.absent"),
                layer=model.layers[0],
                head_input=model.head_input,
            )
            return dataclasses.replace(model, draft_head=head)

    assert (await moe_sdk.inspect(folder, adapter=WithAbsentHead())).draft_head is None
    assert logged("the model needs the tensor mtp.absent") == ["WARNING"]


async def test_comparing_a_sidecar_in_full_is_logged(spare_folder, logged):
    pack(spare_folder)
    async with moe_sdk.load(spare_folder):
        assert logged("comparing all Experts") == []
    os.utime(spare_folder / "model.safetensors", (0, 0))
    async with moe_sdk.load(spare_folder):
        assert logged("comparing all Experts") == ["INFO"]


async def test_saved_state_that_cannot_be_used_is_logged(folder, model, tmp_path, logged):
    session, path = model.session(), tmp_path / "chat.safetensors"
    await session.generate("Hello", max_tokens=2)
    await session.save(path)
    await model.restore(path)
    assert logged("is rebuilt") == []
    async with moe_sdk.load(folder, kv_dtype="f32") as other:
        await other.restore(path)
    assert logged("is rebuilt") == ["INFO"]


async def test_permissions_that_cannot_be_kept_are_logged(model, tmp_path, monkeypatch, logged):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    session, path = model.session(), tmp_path / "chat.safetensors"
    await session.save(path)
    assert logged("permissions") == []
    monkeypatch.setattr(shutil, "copymode", refuse)
    await session.save(path)
    assert logged("its permissions are not kept: Operation not permitted") == ["WARNING"]


async def test_a_templates_refusal_is_logged_without_the_messages(spare_folder, logged):
    template = (
        "{% for each in messages %}"
        "{% if each.role == 'system' and not loop.first %}{{ raise_exception(each.content) }}"
        "{% endif %}{{ each.content }}{% endfor %}"
    )
    (spare_folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    async with moe_sdk.load(spare_folder) as model:
        session = model.session()
        session.add("user", "Hello")
        session.add("system", "a secret")
        await session.generate(max_tokens=1)
    assert set(logged("rejected a chat")) == {"DEBUG"}
    assert logged("secret") == []


def test_a_warning_is_not_printed_unless_the_program_sets_up_logging():
    program = "import logging, moe_sdk; logging.getLogger('moe_sdk._saved').warning('seen')"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert done.stdout + done.stderr == b""

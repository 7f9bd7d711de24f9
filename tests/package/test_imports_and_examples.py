"""The package as users get it: its imports, and its examples."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import chats, tiny

CHECKOUT = Path(__file__).parents[2]
# tests/integrations runs those that need an extra.
EXAMPLES = [
    example
    for example in sorted(CHECKOUT.glob("examples/*.py"))
    if "moe_sdk.integrations" not in example.read_text()
]


def python(*arguments, cwd=CHECKOUT):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | {"PYTHONIOENCODING": "utf-8"},
        capture_output=True,
        check=False,
    )


def test_importing_works_inside_the_checkout_and_outside(tmp_path):
    program = (
        "import moe_sdk, pathlib, sys\n"
        "assert pathlib.Path(moe_sdk.__file__).with_name('py.typed').exists()\n"
        "heavy = {'torch', 'transformers', 'typer', 'huggingface_hub', 'pydantic', 'llguidance'}\n"
        "assert not heavy & set(sys.modules)"
    )
    for folder in (CHECKOUT, tmp_path):
        done = python("-c", program, cwd=folder)
        assert (done.returncode, done.stderr) == (0, b"")


def test_a_missing_core_explains_itself():
    done = python("-c", "import sys; sys.modules['_moe_sdk_native'] = None; import moe_sdk")
    assert b"run `pip install .`" in done.stderr


def test_a_core_built_from_other_sources_explains_itself(tmp_path):
    shutil.copytree(CHECKOUT / "moe_sdk", tmp_path / "moe_sdk")
    (tmp_path / "csrc/include").mkdir(parents=True)
    (tmp_path / "csrc/include/moe.h").write_text("changed")
    assert b"built from other sources" in python("-c", "import moe_sdk", cwd=tmp_path).stderr


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda p: p.name)
def test_each_example_runs(example, folder, tmp_path):
    if "mixtral" in example.name:
        folder = tiny.save(tiny.mixtral(), tmp_path)
    elif example.name == "tools.py":
        folder = chats.save_chat_model(tmp_path, "json")
    done = python("-W", "error", example, folder, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout.strip()


@pytest.mark.slow
def test_the_example_that_pauses_resumes_when_it_is_run_again(tmp_path, tmp_path_factory):
    folder = tiny.save(tiny.granite(eos_token_id=None), tmp_path_factory.mktemp("endless"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    runs = [python(CHECKOUT / "examples/pause.py", folder, cwd=tmp_path) for _ in range(3)]
    assert [run.stdout.splitlines()[-1][:7] for run in runs] == [b"[paused"] * 2 + [b"[finish"]
    assert not list(tmp_path.iterdir())

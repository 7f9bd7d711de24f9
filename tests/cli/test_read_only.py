"""Folders that may be read and not written, as on a shared disk or in a container's image."""

import json
import os
import shutil
import subprocess

import pytest

from tests.support.commands import COMMAND

pytestmark = pytest.mark.slow

# Root may write anywhere, unless it gives that up.
AS_A_USER = ["setpriv", "--bounding-set", "-dac_override"] if os.geteuid() == 0 else []


def cli(*arguments):
    command = [*AS_A_USER, *COMMAND, *map(str, arguments)]
    return subprocess.run(command, input="Hi\n", capture_output=True, text=True, check=False)


@pytest.fixture
def locked(folder, tmp_path):
    """A model's folder, with a config file in it."""
    locked = shutil.copytree(folder, tmp_path / "petit modèle")
    (locked / "config.toml").write_text("model = '.'\nthreads = 1\nmax_tokens = 3\n")
    for path in locked.iterdir():
        path.chmod(0o444)
    locked.chmod(0o555)
    yield locked
    locked.chmod(0o755)


def test_a_model_runs_from_one_and_is_packed_to_another(locked, tmp_path):
    config = ("--config", locked / "config.toml")
    refused = cli("pack", *config)
    assert refused.returncode == 1
    assert refused.stderr.endswith("Permission denied; choose another place with --output\n")
    sidecar = tmp_path / "model.lossless.safetensors"
    assert cli("pack", *config, "--output", tmp_path).stdout == f"{sidecar}\n"
    flags = ("--sidecar", sidecar, "--experts", "on_demand", "--seed", 1, "--json")
    assert len(json.loads(cli("run", *config, *flags, "Hi").stdout)["tokens"]) == 3


def test_a_chat_needs_to_write_only_if_it_is_saved(locked, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(locked))
    assert cli("chat", "--config", locked / "config.toml").returncode == 0
    refused = cli("chat", "--config", locked / "config.toml", "trip")
    assert (refused.returncode, refused.stderr) == (
        2,
        f"error: {locked}/moe-sdk/conversations: cannot be written: Permission denied\n",
    )


def test_tuning_shows_its_trials_though_it_cannot_store_them(locked):
    work = ("--prefill", 2, "--decode", 0, "--repeats", 1)
    done = cli("bench", "--config", locked / "config.toml", "--tune", *work)
    assert (done.returncode, done.stdout.startswith("threads")) == (2, True)
    assert done.stderr.endswith("config.toml: cannot be written: Permission denied\n")

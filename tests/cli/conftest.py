import json
import sys
from types import SimpleNamespace

import pytest

from moe_sdk._cli import main


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


@pytest.fixture
def config_file(tmp_path):
    """The default one, which does not exist yet."""
    (tmp_path / "config/moe-sdk").mkdir(parents=True)
    return tmp_path / "config/moe-sdk/config.toml"


@pytest.fixture
def conversations(tmp_path):
    return tmp_path / "data/moe-sdk/conversations"


@pytest.fixture
def saved(conversations):
    return lambda name: json.loads((conversations / name / "transcript.json").read_bytes())


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the program in this process, where replies can be scripted."""
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # which typer replaces

    def run(*arguments, stdin=b""):
        (tmp_path / "stdin").write_bytes(stdin)
        with (tmp_path / "stdin").open() as file, monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", file)
            patch.setattr(sys, "argv", ["moe-sdk", *map(str, arguments)])
            with pytest.raises(SystemExit) as ending:
                main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ending.value.code, out=out, err=err)

    return run


@pytest.fixture
def chat(command, agent_folder):
    def run(lines, *arguments, model=agent_folder):
        stdin = "".join(f"{line}\n" for line in lines).encode()
        return command("chat", "--model", model, "--threads", 1, *arguments, stdin=stdin)

    return run

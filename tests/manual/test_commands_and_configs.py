"""The manual's shell and TOML samples, on the real command line and the real config reader."""

import re
import signal
import tomllib
from pathlib import Path

import pytest

from moe_sdk._cli.config import Config
from tests.manual import pages


def own_commands(sample):
    return [words[1:] for words in pages.commands(sample) if Path(words[0]).name == "moe-sdk"]


def case(sample):
    is_slow = any(arguments[0] == "bench" for arguments in own_commands(sample))
    return pytest.param(sample, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize(
    "sample", [case(each) for each in pages.samples("sh") if own_commands(each)], ids=str
)
def test_the_commands_of_a_sample_run_in_turn(sample, workspace, command, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # `pack` would keep this process's
    for arguments in own_commands(sample):
        stdin = b"Hello\n"
        if arguments[-2:-1] == ["<"]:
            arguments, stdin = arguments[:-2], Path(arguments[-1]).read_bytes()
        if arguments[0] == "serve":  # it never returns; the sample of a client runs it
            assert Path(pages.parsed(arguments)["model"]).exists()
        else:
            done = command(*arguments, stdin=stdin)
            assert done.status == 0, (arguments, done.err)


@pytest.mark.parametrize("sample", pages.samples("sh"), ids=str)
def test_the_scripts_and_extras_of_a_sample_exist(sample):
    extras = pages.PROJECT["optional-dependencies"]
    for words in pages.commands(sample):
        for word in words:
            if re.fullmatch(r"benchmarks\.\w+", word):
                assert (pages.CHECKOUT / f"{word.replace('.', '/')}.py").exists()
            elif re.fullmatch(r"(benchmarks|examples|release|\.ci)/[\w./]+", word):
                assert (pages.CHECKOUT / word).exists()
            elif found := re.fullmatch(r"\.\[(.*)\]", word):
                assert set(found[1].split(",")) <= set(extras)


@pytest.mark.parametrize("sample", pages.samples("toml"), ids=str)
def test_a_toml_sample_is_a_config_or_registers_an_adapter(sample, workspace):
    table = tomllib.loads(sample.text)
    if "project" in table:
        assert set(table["project"]["entry-points"]) <= set(pages.PROJECT["entry-points"])
        return
    (workspace / "config.toml").write_text(sample.text, encoding="utf-8")
    config = Config.read("config.toml")
    for source, section in table.pop("models", {}).items():
        assert config.settings_of(source).keys() == table.keys() | section.keys()
    assert config.general.keys() == table.keys()

"""Prompts, drafts, schemas and config files, as editors and other systems save them."""

import json
import os
import shutil
import sys

import pytest

import moe_sdk
from moe_sdk import drafting
from moe_sdk._cli import text_input
from moe_sdk._cli.serve import _name_of
from tests.support.commands import cli

TEXT = "Größe?\n\nÇa va\n"
SAVED = {
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "notepad": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
}
OTHER_ENCODINGS = ["cp1252", "utf-16", "utf-16-le"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "Mes modèles").mkdir()
    return tmp_path / "Mes modèles"


@pytest.fixture
def run(command, folder):
    def run(*arguments, **keywords):
        flags = ("-m", folder, "--threads", 1, "--max-tokens", 12, "--seed", 1)
        return command("run", *flags, *arguments, **keywords)

    return run


@pytest.fixture
def sessions(monkeypatch):
    seen, stream = [], moe_sdk.Session.stream

    def spy(session, *arguments, **keywords):
        seen.append(session)
        return stream(session, *arguments, **keywords)

    monkeypatch.setattr(moe_sdk.Session, "stream", spy)
    return seen


@pytest.mark.parametrize("kind", SAVED)
def test_a_prompt_is_the_same_however_it_was_saved(run, sessions, kind):
    assert run("-", stdin=SAVED[kind]).status == 0
    assert sessions[0].messages[0] == {"role": "user", "content": TEXT}


def test_an_argument_may_be_the_content_of_a_file(run, sessions):
    content = os.fsdecode(SAVED["notepad"])
    assert run("--system", content, content).status == 0
    assert [message["content"] for message in sessions[0].messages[:2]] == [TEXT, TEXT]
    done = run(os.fsdecode(TEXT.encode("cp1252")))
    assert (done.status, done.err) == (2, "error: PROMPT: is not UTF-8 text; save it as UTF-8\n")


def test_a_block_of_a_piped_chat_is_the_same_however_it_was_saved(command, folder, sessions):
    stdin = f'"""\n{TEXT}"""\n'.replace("\n", "\r\n").encode("utf-8-sig")
    assert command("chat", "-m", folder, "--max-tokens", 1, stdin=stdin).status == 0
    assert sessions[-1].messages[0]["content"] == TEXT.rstrip()


def test_a_draft_is_the_same_however_it_was_saved(run, home, monkeypatch):
    drafts, drafter = [], drafting.PredictionDrafter
    monkeypatch.setattr(
        drafting, "PredictionDrafter", lambda ids: drafts.append(ids) or drafter(ids)
    )
    for content in (TEXT.encode(), SAVED["notepad"]):
        (home / "déjà vu.txt").write_bytes(content)
        assert run("--draft", "text:~/Mes modèles/déjà vu.txt", "Hi").status == 0
    assert drafts[0] == drafts[1] != []


@pytest.mark.parametrize("encoding", OTHER_ENCODINGS)
def test_text_in_another_encoding_is_refused_by_name(run, home, encoding):
    content = (TEXT if encoding == "cp1252" else "Plain words").encode(encoding)
    (home / "a.txt").write_bytes(content)
    for name, done in {
        "stdin": run("-", stdin=content),
        home / "a.txt": run("--draft", f"text:{home}/a.txt", "Hi"),
    }.items():
        assert (done.status, done.out) == (2, "")
        assert done.err.startswith(f"error: {name}: ")
        assert done.err.endswith("is not UTF-8 text; save it as UTF-8\n")


def test_a_piped_chat_goes_on_after_a_line_in_another_encoding(command, folder, sessions):
    done = command("chat", "-m", folder, "--max-tokens", 1, stdin=b"Gr\xf6\xdfe\nHi\n")
    assert (done.status, "is not UTF-8" in done.err) == (1, True)
    assert sessions[-1].messages[0]["content"] == "Hi"


def test_an_empty_or_closed_stdin_is_no_prompt(run, monkeypatch):
    done = run("-", stdin="".encode("utf-8-sig"))
    assert (done.status, done.err) == (2, "error: stdin: is empty, so there is no prompt\n")
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises(ValueError, match="stdin: is empty"):
        text_input.stdin_text()


def test_a_config_and_the_paths_in_it_may_have_spaces_accents_and_a_tilde(
    command, folder, home, sessions
):
    shutil.copytree(folder, home / "petit modèle")
    (home / "déjà vu.txt").write_bytes(SAVED["notepad"])
    schema = '{\r\n"enum": ["é"]\r\n}\r\n'
    (home / "schéma 1.json").write_bytes(schema.encode("utf-8-sig"))
    config = (
        'model = "~/Mes modèles/petit modèle"\nmemory = "1 gb"\ndraft = "text:déjà vu.txt"\n'
        f'[models."petit modèle"]\nsystem = """\n{TEXT}"""\n'
    )
    (home / "réglages 2.toml").write_bytes(config.replace("\n", "\r\n").encode("utf-8-sig"))
    done = command(
        *("run", "--config", "~/Mes modèles/réglages 2.toml"),
        *("--json-schema", "~/Mes modèles/schéma 1.json", "Hi"),
    )
    assert (done.status, json.loads(done.out), "drafted" in done.err) == (0, "é", True)
    assert sessions[0].messages[0] == {"role": "system", "content": TEXT}


@pytest.mark.parametrize("flag", ["--config=", "--json-schema=", "--draft=text:", "--model="])
def test_the_home_of_an_unknown_user_is_a_missing_file(run, flag):
    done = run(f"{flag}~no-such-user/é x", "Hi")
    assert (done.status in (1, 2), done.err.count("\n")) == (True, 1)
    assert "~no-such-user/é x: " in done.err


def test_a_served_model_is_named_after_its_file(home):
    (home / "petit.gguf").touch()
    assert _name_of("~/Mes modèles/petit.gguf") == "petit"
    assert _name_of("~no-such-user/a") == "~no-such-user/a"


LATIN_1_NAME = os.fsdecode(b"mod\xe8le")


def test_a_name_that_is_not_utf_8_can_be_reported_and_saved(command, folder, home, saved):
    model = shutil.copytree(folder, home / LATIN_1_NAME)
    sizes = ("--prefill", 2, "--decode", 0, "--repeats", 1)
    assert json.loads(command("bench", "-m", model, *sizes, "--json").out)["model"] == str(model)
    assert command("chat", "-m", model, "--max-tokens", 1, "trip", stdin=b"Hi\n").status == 0
    assert saved("trip")["model"] == f"{home}/mod\ufffdle"


@pytest.mark.slow
def test_a_path_is_printed_as_it_is_whatever_the_locale(folder, home, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = cli("pack", "-m", folder, "-o", f"~/Mes modèles/{LATIN_1_NAME}")
    assert (done.returncode, done.stdout) == (0, os.fsencode(home / LATIN_1_NAME) + b"\n")

import errno
import shutil
import sys
from pathlib import Path

import pytest

import moe_sdk
from moe_sdk._checkpoints import writing
from moe_sdk._cli.chat import store
from moe_sdk._cli.chat.store import Transcript
from moe_sdk._cli.config import Config
from tests.support import chats

SAMPLE = Path(__file__).with_name("format_1")


def contents(record):
    return [message["content"] for message in record["messages"]]


@pytest.fixture
def saves(monkeypatch):
    """The statistics of each session whose state was saved."""
    seen, save = [], moe_sdk.Session.save

    async def spy(session, path):
        seen.append(session.stats())
        await save(session, path)

    monkeypatch.setattr(moe_sdk.Session, "save", spy)
    return seen


def test_the_state_is_saved_once_and_spares_the_next_start_its_prefill(chat, say, saved, saves):
    say("Ok")
    chat(["x" * 500, "b", "c"], "n")
    chat(["/history"], "n")
    chat(["d"], "n")
    assert contents(saved("n"))[::2] == ["x" * 500, "b", "c", "d"]
    assert len(saves) == 2
    assert saves[1].evaluated_tokens < 100


@pytest.mark.parametrize("harm", ["missing", "damaged", "older", "other model"])
def test_messages_outlive_their_state(chat, say, saved, conversations, folder, harm):
    say("One two three")
    state = conversations / "n/state.safetensors"
    chat(["a"], "n")
    older = state.read_bytes()
    chat(["b"], "n", "--max-tokens", 5)
    if harm == "missing":
        state.unlink()
    elif harm != "other model":
        state.write_bytes(older if harm == "older" else older[:-9])
    done = chat(["/resume"], "n", **({"model": folder} if harm == "other model" else {}))
    assert (done.status, done.out) == (0, "wo three\n")
    assert (f"read again: {state}" in done.err) == (harm in ("damaged", "other model"))
    assert contents(saved("n")) == ["a", "One two three", "b", "One two three"]


def test_a_reply_that_goes_on_from_its_text_keeps_its_reasoning(chat, say, saved, conversations):
    say("<think>\nhm\n</think>\n\n12345678", "12345678")
    chat(["a"], "n", "--max-tokens", 12)
    (conversations / "n/state.safetensors").unlink()
    chat(["/resume"], "n")
    reply = {"role": "assistant", "content": "12345678", "reasoning_content": "hm"}
    assert saved("n")["messages"][1] == reply


def test_the_stored_sample_opens(chat, say, saved, conversations):
    content = (SAMPLE / "trip/transcript.json").read_bytes()
    assert Transcript.decode(content).encode() == content
    shutil.copytree(SAMPLE, conversations)
    say("." * 20)
    done = chat(["/resume", "/history", "/system"], "trip")
    assert "..\n> I am going to Zürich.\nEnjoy it.\n" in done.out
    assert "The user is going to Zürich." in done.out
    assert "System: Be brief." in done.err
    assert contents(saved("trip"))[-1] == "Start with the" + done.out.partition("\n")[0]


@pytest.mark.slow
@pytest.mark.parametrize("markup", ["xml", "harmony", "dsml"])
def test_resuming_with_another_markup_keeps_the_text_or_says_so(
    chat, saved, conversations, tmp_path, markup
):
    shutil.copytree(SAMPLE, conversations)
    model = chats.save_chat_model(tmp_path / "model", markup)
    done = chat(["/resume"], "trip", "--max-tokens", 3, "--seed", 1, model=model)
    assert done.status == 0
    assert contents(saved("trip"))[-1].startswith("Start with the") != ("starts again" in done.err)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "later moe-sdk"),
        ('"summarized": 2', '"summarized": 6', "is damaged"),
        ('"Enjoy it."', "null", "damaged at message 2"),
        ("]", "", "is damaged"),
    ],
)
def test_a_damaged_transcript_is_reported_and_left_alone(
    chat, command, conversations, old, new, cause
):
    path = shutil.copytree(SAMPLE, conversations) / "trip/transcript.json"
    path.write_bytes(damaged := path.read_bytes().replace(old.encode(), new.encode()))
    done = chat(["Hi"], "trip")
    assert (done.status, str(path) in done.err, cause in done.err) == (2, True, True)
    assert path.read_bytes() == damaged
    listed = command("chat", "--list")
    assert ("cannot be read" in listed.out, cause in listed.err) == (True, True)


@pytest.mark.parametrize("platform", ["linux", "darwin", "win32"])
@pytest.mark.parametrize("variable", [None, "", "relative", "~/elsewhere"])
def test_files_are_found_where_the_first_release_kept_them(
    tmp_path, monkeypatch, platform, variable
):
    folders = {"XDG_CONFIG_HOME": ".config", "XDG_DATA_HOME": ".local/share"}
    if variable == "~/elsewhere":
        folders = dict.fromkeys(folders, "elsewhere")
    config, data = (tmp_path / folder / "moe-sdk" for folder in folders.values())
    config.mkdir(parents=True)
    (config / "config.toml").write_text("threads = 3")
    shutil.copytree(SAMPLE, data / "conversations")
    with monkeypatch.context() as patch:
        patch.setenv("HOME", str(tmp_path))
        for name in folders:
            patch.delenv(name) if variable is None else patch.setenv(name, variable)
        patch.setattr(sys, "platform", platform)
        assert (Config.read(None).general, store.names()) == ({"threads": 3}, ["trip"])


def test_only_a_flag_replaces_a_saved_system_message(chat, say, saved, config_file):
    say("Ok")
    chat(["a"], "n", "--system", "first")
    config_file.write_text("system = 'configured'")
    chat(["b"], "n")
    assert saved("n")["system"] == "first"
    chat(["c"], "n", "--system", "second")
    assert saved("n")["system"] == "second"


def test_conversations_are_saved_listed_opened_and_deleted(chat, command, say, saved):
    say("Ok")
    done = chat(["a", "/save één", "/new two", "b", "/save één", "/open één", "c", "/delete two"])
    assert done.err.count("error") == done.err.count("'één' is taken") == 1
    assert contents(saved("één")) == ["a", "Ok", "c", "Ok"]
    (line,) = command("chat", "--list").out.splitlines()
    assert (line.startswith("één"), line.endswith("4 messages  a")) == (True, True)
    assert command("chat", "--delete", "één").status == 0
    assert command("chat", "--list").out == ""
    assert command("chat", "--delete", "één").status == 2


def test_what_was_undone_leaves_the_disk(chat, say, conversations):
    say("Ok")
    chat(["a", "secret"], "n")
    chat(["/undo"], "n")
    assert not any(b"secret" in path.read_bytes() for path in (conversations / "n").iterdir())


@pytest.mark.parametrize("name", ["../out", "a/b", "a\\b", "..", ".a", "a.", "", "a\n", "x" * 300])
def test_a_name_cannot_lead_outside_the_folder(chat, command, tmp_path, name):
    for done in (chat(["Hi"], name), command("chat", "--delete", name)):
        assert (done.status, "cannot name a conversation" in done.err) == (2, True)
    assert not (tmp_path / "data").exists()


def test_a_name_is_open_in_one_chat_at_a_time(chat, say, saved):
    say("Ok")
    chat(["a"], "n")
    held = store.LockedFolder("n")
    assert "open in another chat" in chat(["b"], "n").err
    assert chat(["/open n", "/delete n"]).err.count("open in another chat") == 2
    held.close()
    chat(["c"], "n")
    assert contents(saved("n"))[::2] == ["a", "c"]


def test_a_full_disk_is_reported_and_loses_nothing_that_was_saved(chat, say, saved, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    say("Ok")
    chat(["a"], "n")
    monkeypatch.setattr(writing.os, "fsync", fail)
    done = chat(["b", "/new", "/history"], "n")
    assert (done.status, "not saved" in done.err, "> b\nOk" in done.out) == (1, True, True)
    assert contents(saved("n")) == ["a", "Ok"]

"""What the library logs reaches stderr, and breaks into no reply."""

import logging
import sys

import pytest

import moe_sdk

logger = logging.getLogger("moe_sdk.somewhere")


@pytest.fixture
def troubled(monkeypatch, say):
    """Logs in the middle of each reply."""
    say("One two")
    next_token = moe_sdk.Stream.__anext__

    async def log(stream):
        token = await next_token(stream)
        if token.text == " ":
            logger.info("only for those who ask")
            logger.warning("the %s is slow", "disk\x1b[2J", exc_info=OSError("it spins"))
        return token

    monkeypatch.setattr(moe_sdk.Stream, "__anext__", log)


WARNING = "warning: the disk␛[2J is slow: it spins\n"


def test_a_warning_is_one_line_on_stderr(command, agent_folder, troubled, caplog):
    caplog.set_level(logging.INFO, "moe_sdk")
    handlers = list(logging.getLogger("moe_sdk").handlers)
    done = command("run", "-m", agent_folder, "--threads", 1, "Hi")
    assert (done.out, done.err.count(WARNING), "who ask" in done.err) == ("One two\n", 1, False)
    assert logging.getLogger("moe_sdk").handlers == handlers


def test_a_warning_waits_for_the_end_of_a_reply(chat, command, agent_folder, troubled, monkeypatch):
    monkeypatch.setattr(sys, "stderr", sys.stdout)  # as on a terminal
    assert chat(["a", "b"]).out.endswith(f"One two\n{WARNING}" * 2)
    shown = command("run", "-m", agent_folder, "--threads", 1, "Hi").out
    assert ("\nOne two\n" in shown, shown.endswith(WARNING)) == (True, True)


def test_a_closed_stderr_does_not_fail_the_reply(command, agent_folder, troubled, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    done = command("run", "-m", agent_folder, "--threads", 1, "Hi")
    assert (done.status, done.out) == (0, "One two\n")


def test_a_warning_during_a_load_is_shown_at_once(command, folder, monkeypatch):
    async def load(*_, **__):
        logger.warning("the sidecar is old")
        sys.stderr.write("still loading\n")
        raise moe_sdk.ModelFileError("it is gone")

    monkeypatch.setattr(moe_sdk.Runtime, "load", load)
    done = command("run", "-m", folder, "Hi")
    assert done.err == "warning: the sidecar is old\nstill loading\nerror: it is gone\n"

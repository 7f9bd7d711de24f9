"""The chat behind a real pseudo-terminal, with a model whose replies do not end."""

import json
import os
import re
import select
import signal
import subprocess
import sys
import time

import pytest

from tests.support import tiny
from tests.support.commands import COMMAND

termios = pytest.importorskip("termios")
pytestmark = pytest.mark.slow

# Makes the terminal the process's own, so that Ctrl-C becomes a signal.
ADOPT = (
    "import fcntl, os, signal, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); "
    "signal.signal(signal.SIGINT, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
)
ESCAPES = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]")


class Terminal:
    def __init__(self, *arguments):
        self.descriptor, far = os.openpty()
        termios.tcsetwinsize(far, (24, 100))
        self.process = subprocess.Popen(
            [sys.executable, "-c", ADOPT, *COMMAND, "chat", *map(str, arguments)],
            stdin=far,
            stdout=far,
            stderr=far,
            start_new_session=True,
            env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
        )
        os.close(far)
        self._unread = ""

    def wait_for(self, text):
        deadline = time.monotonic() + 60
        while text not in self._unread:
            assert time.monotonic() < deadline, ESCAPES.sub("", self._unread)
            if select.select([self.descriptor], [], [], 1)[0]:
                self._unread += os.read(self.descriptor, 1 << 16).decode(errors="replace")
        self._unread = self._unread.partition(text)[2]

    def press(self, keys):
        os.write(self.descriptor, keys.encode())

    def enter(self, keys):
        self.wait_for("\x1b[?2004h")  # a prompt switches bracketed paste on
        self.press(keys)

    def hang_up(self):
        if self.descriptor is not None:
            os.close(self.descriptor)
        self.descriptor = None


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    model = tiny.granite(eos_token_id=None, max_position_embeddings=65536)
    folder = tiny.save(model, tmp_path_factory.mktemp("endless"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    return folder


@pytest.fixture
def terminal(endless):
    made = Terminal("n", "-m", endless, "--threads", 1, "--isa", "scalar", "--metrics")
    yield made
    made.process.kill()
    made.process.wait()
    made.hang_up()


def test_ctrl_c_stops_a_reply_which_then_resumes(terminal, saved):
    replies = []
    for keys, echo in (("one\x1b\rtwo", "two"), ("/res\t", "ume")):
        terminal.enter(keys)
        terminal.wait_for(echo)
        terminal.press("\r")
        terminal.wait_for("tokens/s")
        terminal.press("\x03")
        terminal.wait_for("Stopped. /resume goes on.")
        question, reply = saved("n")["messages"]
        replies.append(reply["content"])
    assert question["content"] == "one\ntwo"
    assert replies[1].startswith(replies[0])
    assert len(replies[1]) > len(replies[0])
    terminal.enter("dropped\x03\x03\x04")
    assert terminal.process.wait(60) == 0
    assert termios.tcgetattr(terminal.descriptor)[3] & termios.ECHO


def test_edit_puts_the_last_message_in_the_editor(terminal, saved):
    terminal.enter("/set max_tokens 2\r")
    terminal.enter("one\x1b\rtwo\r")
    terminal.enter("/edit\r")
    terminal.enter("\x7f\x7fen\r")
    terminal.enter("\x04")
    assert terminal.process.wait(60) == 0
    assert [message["content"] for message in saved("n")["messages"][::2]] == ["one\nten"]


def test_ctrl_c_stops_a_prefill(terminal, saved):
    terminal.enter("\x1b[200~" + "a line\n" * 5000 + "\x1b[201~\r")
    terminal.wait_for("Reading…")
    terminal.press("\x03")
    terminal.wait_for("Stopped. /resume answers that message")
    assert [message["content"] for message in saved("n")["messages"]] == ["a line\n" * 5000]


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM])
def test_a_chat_that_is_ended_from_outside_saves_its_reply(terminal, saved, conversations, number):
    terminal.enter("Hi\r")
    terminal.wait_for("tokens/s")
    if number == signal.SIGHUP:
        terminal.hang_up()
    else:
        terminal.process.send_signal(number)
        terminal.wait_for("first in")
    assert terminal.process.wait(60) == 128 + number
    assert saved("n")["messages"][1]["content"]
    assert (conversations / "n/state.safetensors").exists()

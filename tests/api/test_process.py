"""The process may end or fork at any moment: soon, without noise, and without harm to a parent."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.api.hosts import INTERRUPTED

SECONDS_TO_END = 2
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and fork()")


@contextmanager
def running(host, folder, loop):
    # From Python 3.12 on, forking with threads is itself warned of.
    flags = ["-X", "dev", "-W", "ignore:This process:DeprecationWarning"]
    command = [sys.executable, *flags, Path(__file__).with_name("hosts.py"), host, folder, loop]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def ending(process, seconds=SECONDS_TO_END):
    """Its status, and all that it wrote but for its signs of being ready."""
    output, errors = process.communicate(timeout=seconds)
    return process.returncode, (output.strip(b".") + errors).decode()


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.parametrize("host", ["exit_in_a_stream", *slow("exit_beside_a_stream")])
def test_exiting_in_mid_stream_is_quick_and_silent(host, folder, anyio_backend):
    with running(host, folder, anyio_backend) as process:
        process.stdout.read(1)
        assert ending(process) == (7, "")


@pytest.mark.slow
def test_exiting_in_mid_load_is_quick_and_silent(large_folder, anyio_backend):
    with running("exit_in_a_load", large_folder, anyio_backend) as process:
        process.stdout.read(1)
        assert ending(process) == (7, "")


@posix
@pytest.mark.slow
@pytest.mark.parametrize("host", ["streaming", "prefilling", "reading_headers", "reading_weights"])
def test_ctrl_c_is_quick_and_silent(host, folder, large_folder, anyio_backend):
    source = large_folder if host == "reading_weights" else folder
    with running(host, source, anyio_backend) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert ending(process) == (INTERRUPTED, "")


@posix
@pytest.mark.slow
@pytest.mark.parametrize("host", ["in_the_runtimes_own_task", "just_after_a_submit"])
def test_ctrl_c_comes_out_as_itself_wherever_it_is_raised(host, folder, anyio_backend):
    with running(host, folder, anyio_backend) as process:
        process.stdout.read(1)
        assert ending(process) == (INTERRUPTED, "")


@posix
@pytest.mark.slow
def test_a_forked_child_gets_clear_errors_and_its_parent_goes_on(folder, anyio_backend):
    with running("fork_beside_a_stream", folder, anyio_backend) as process:
        assert ending(process, seconds=60) == (0, "")

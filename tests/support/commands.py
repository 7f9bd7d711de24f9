"""Runs the command line as a user does."""

import subprocess
import sys

COMMAND = [sys.executable, "-X", "utf8", "-m", "moe_sdk"]


def cli(*arguments, stdin=b""):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, check=False
    )

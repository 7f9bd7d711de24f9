"""Files are replaced whole, and a killed writer's leftovers do not stay."""

import subprocess
import sys

from moe_sdk._checkpoints import writing

KILLED = """
import os, pathlib, sys
from moe_sdk._checkpoints import writing
with writing.replacing(pathlib.Path(sys.argv[1]), 1):
    os._exit(0)
"""


def test_the_next_write_removes_leftovers_and_nothing_else(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED, tmp_path / "killed"], check=True)
    (tmp_path / "first.0123abcd.partial").touch()  # as earlier releases named them
    (tmp_path / "backup.20240101.partial").touch()
    assert len(list(tmp_path.iterdir())) == 3
    with writing.replacing(tmp_path / "first", 1) as first:
        with writing.replacing(tmp_path / "second", 1) as second:
            second.write(b"2")
        first.write(b"1")
    found = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert found == {"first": b"1", "second": b"2", "backup.20240101.partial": b""}

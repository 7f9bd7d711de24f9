"""Runs on_a_faulty_disk.py in a process whose reads go through faulty_disk.cpp."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_core_copes_with_a_faulty_disk(tmp_path):
    library = tmp_path / "faulty_disk.so"
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC"]
    subprocess.run([*compiler, HERE / "faulty_disk.cpp", "-o", library, "-ldl"], check=True)
    tests = ["-q", "-m", "", f"--basetemp={tmp_path / 'inner'}", HERE / "on_a_faulty_disk.py"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *tests],
        env=os.environ | {"LD_PRELOAD": str(library)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr

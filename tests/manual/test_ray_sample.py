"""The manual's samples for Ray Serve, each on a local cluster of its own."""

import os
import subprocess
import sys

import pytest

from tests.manual import pages

# In a process of its own, since Ray Serve remembers the cluster that it was last on.
PROGRAM = """
import runpy
import httpx
from tests.integrations.clusters import local_cluster

with local_cluster(cpus=4) as url:
    runpy.run_path("sample.py", run_name="__main__")
    body = {"input": "Hello", "max_output_tokens": 1}
    response = httpx.post(f"{url}/responses", json=body, timeout=120, trust_env=False)
    assert response.json()["usage"]["output_tokens"] == 1, response.text
"""


@pytest.mark.integrations
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "sample", [each for each in pages.samples("python") if pages.uses_ray(each)], ids=str
)
def test_it_deploys_replicas_that_answer(sample, workspace):
    (workspace / "sample.py").write_text(pages.program(sample), encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        env=os.environ | {"PYTHONPATH": pages.IMPORT_PATH},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr

import shutil

import pytest

from tests.support import tiny
from tests.support.sidecars import pack


@pytest.fixture(scope="session")
def _forms(tmp_path_factory):
    root, reference = tmp_path_factory.mktemp("forms"), tiny.granite()
    tiny.save(reference, root / "safetensors", max_shard_size="300KB")
    (root / "gguf").mkdir()
    tiny.save_gguf(reference, root / "gguf/model.gguf", split_tensors=9)
    pack(tiny.save(reference, root / "sidecar"))
    return root


@pytest.fixture
def copy_of(_forms, tmp_path):
    """Makes a spare folder of one model: in shards, as a split GGUF, or with a sidecar."""
    return lambda form, name="model": shutil.copytree(_forms / form, tmp_path / name)

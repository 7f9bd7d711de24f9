import shutil

import pytest

from tests.support import tiny
from tests.support.caches import EXPERTS, LAYERS, TOP_K
from tests.support.loops import anyio_backend

__all__ = ["anyio_backend"]


@pytest.fixture(scope="session")
def sparse(tmp_path_factory):
    """A model of many equal Experts, of which a token uses few."""
    reference = tiny.granite(
        num_hidden_layers=LAYERS,
        num_local_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        intermediate_size=64,
    )
    return tiny.save_gguf(reference, tmp_path_factory.mktemp("sparse") / "model.gguf")


@pytest.fixture
def spare(sparse, tmp_path):
    """A copy that a test may damage."""
    return shutil.copy(sparse, tmp_path / "model.gguf")

import shutil

import pytest

from tests.support import tiny


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="session")
def large_folder(tmp_path_factory):
    """230 MB: enough that reading it, or a step of it, would be felt on the event loop."""
    reference = tiny.granite(
        hidden_size=512,
        num_attention_heads=8,
        num_hidden_layers=6,
        intermediate_size=384,
        num_local_experts=15,
    )
    folder = tiny.save(reference, tmp_path_factory.mktemp("large"))
    yield folder
    shutil.rmtree(folder)

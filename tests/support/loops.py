"""Both event loops, for folders whose tests are too many to run on trio every time."""

import pytest


@pytest.fixture(params=["asyncio", pytest.param("trio", marks=pytest.mark.slow)])
def anyio_backend(request):
    return request.param

import pytest

import moe_sdk
from tests.support import families

# Pages alone, windows, and recurrent state; and then the families that mix or vary those.
FAMILIES = [
    "granite",
    "gpt_oss",
    "qwen3_5_moe",
    *(
        pytest.param(name, marks=pytest.mark.slow)
        for name in ("olmoe", "qwen3_moe", "deepseek_v2", "deepseek_v4", "qwen4_exp")
    ),
]


def pytest_collection_modifyitems(items):
    """The event loop has nothing to do with the family, so trio runs with one."""

    def is_wanted(item):
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        other_family = "source" in chosen and chosen["source"] != "qwen3_5_moe"
        return not (chosen.get("anyio_backend") == "trio" and other_family)

    items[:] = filter(is_wanted, items)


@pytest.fixture(params=["asyncio", pytest.param("trio", marks=pytest.mark.slow)])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="session", params=FAMILIES)
def source(request, folder, tmp_path_factory):
    """The folder of a tiny model of each family."""
    if request.param == "granite":
        return folder
    made = tmp_path_factory.mktemp(request.param)
    families.save_official(request.param, made)
    return made


@pytest.fixture
async def family(source):
    async with moe_sdk.load(source, threads=2) as loaded:
        yield loaded

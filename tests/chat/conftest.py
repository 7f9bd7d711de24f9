import pytest

from tests.support import chats


@pytest.fixture(scope="session")
def chat_folders(tmp_path_factory):
    made = {}

    def folder_of(name):
        if name not in made:
            made[name] = chats.save_chat_model(tmp_path_factory.mktemp(name), name)
        return made[name]

    return folder_of


@pytest.fixture
async def chat_model(chat_folders, markup):
    """For tests with a parameter `markup`."""
    async with chats.load(chat_folders(markup), markup, threads=1) as loaded:
        yield loaded

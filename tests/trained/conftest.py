"""Trained models: these tests download from the Hub, and skip if it cannot be reached."""

from pathlib import Path

import huggingface_hub
import pytest


def download(repository):
    try:
        patterns = ["*.json", "*.txt", "model*.safetensors"]
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns))
    except Exception as error:
        pytest.skip(f"cannot download {repository}: {error}")


@pytest.fixture(scope="session")
def smollm():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def granite():
    return download("ibm-granite/granite-3.1-1b-a400m-instruct")

"""Trained models: a download that fails skips these tests, and nothing else does."""

from pathlib import Path

import huggingface_hub
import pytest


def download(repository):
    patterns = ["*.json", "*.txt", "model*.safetensors"]
    try:
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns))
    except Exception as error:  # of the Hub client, or of its HTTP library
        pytest.skip(f"cannot download {repository}: {error}")


@pytest.fixture(scope="session")
def smollm():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def granite():
    return download("ibm-granite/granite-3.1-1b-a400m-instruct")

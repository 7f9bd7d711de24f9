"""Trained models: these tests download from the Hub, and skip if it cannot be reached."""

import os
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


@pytest.fixture(scope="session")
def peer():
    folder = Path(os.environ.get("MOE_SDK_PEER", "~/.cache/moe-sdk-peer")).expanduser()
    if not folder.is_dir():
        pytest.skip(f"{folder} is missing: run benchmarks/setup_peer.sh")
    return folder

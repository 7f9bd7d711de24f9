"""A pytest plugin that runs the package on another release of `tokenizers` than is installed.

transformers, the oracle, needs 0.23, so one environment cannot hold it and 1.x. One process can:
the oracle keeps the installed library, and the package is bound to the one in a given folder.

    pip install --no-deps --target build/tokenizers "tokenizers>=1,<2"
    python -m pytest -p tests.support.other_tokenizers --tokenizers build/tokenizers tests/text
"""

import importlib
import sys
from pathlib import Path

import pytest


def _take_modules():
    names = [name for name in sys.modules if name.partition(".")[0] == "tokenizers"]
    return {name: sys.modules.pop(name) for name in names}


def _import_from(folder):
    installed = _take_modules()
    sys.path.insert(0, str(folder))
    try:
        return importlib.import_module("tokenizers")
    finally:
        sys.path.remove(str(folder))
        _take_modules()
        sys.modules.update(installed)


def pytest_addoption(parser):
    parser.addoption("--tokenizers", type=Path, required=True, help="holds the other release")


def pytest_configure(config):
    from moe_sdk._text import tokenizer

    folder = config.getoption("tokenizers").resolve()
    other = _import_from(folder)
    if not Path(other.__file__).is_relative_to(folder):
        raise pytest.UsageError(f"{folder} holds no release of tokenizers")
    # The only module of the package that imports the library.
    tokenizer.tokenizers = other


def pytest_terminal_summary(terminalreporter):
    from moe_sdk._text import tokenizer

    terminalreporter.write_line(f"The package ran on tokenizers {tokenizer.tokenizers.__version__}")

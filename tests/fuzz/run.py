"""Fuzzes one reader: `python -m tests.fuzz.run TARGET [CORPUS] [-max_total_time=120]`.

It needs the dependency group `fuzz`. The options are libFuzzer's; a file in place of the corpus
replays one finding.
"""

import functools
import importlib.metadata
import sys
import tempfile
import warnings
from pathlib import Path

import atheris


def main(name, *options):
    with atheris.instrument_imports(include=["moe_sdk", "moe_adapters"]):
        from tests.fuzz.choices import Choices
        from tests.fuzz.targets import TARGETS

        for group in ("moe_sdk.adapters", "moe_sdk.draft_heads"):
            for entry in importlib.metadata.entry_points(group=group):
                entry.load()
    # Scanning the installed packages would take most of each run.
    importlib.metadata.entry_points = functools.cache(importlib.metadata.entry_points)
    warnings.simplefilter("error")

    with tempfile.TemporaryDirectory() as scratch, TARGETS[name](Path(scratch)) as check:

        def run(data):
            check(Choices(data))

        defaults = ["-max_len=96", "-len_control=0", "-timeout=60", "-rss_limit_mb=1024"]
        atheris.Setup([sys.argv[0], *defaults, *options], run)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])

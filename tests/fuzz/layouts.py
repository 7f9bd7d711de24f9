"""The settings and tensor shapes of a tiny model of each family, as a folder and as a GGUF.

layouts.json.gz has those of tests/support's models, and of what llama.cpp's converter makes of
them. They are stored so that fuzzing needs neither torch nor the converter.
"""

import gzip
import json
from pathlib import Path

from tests.fuzz import writing

_STORED = json.loads(gzip.decompress(Path(__file__).with_name("layouts.json.gz").read_bytes()))
HEAD = "dflash"
NAMES = [name for name in _STORED if name != HEAD]


def layout(name):
    """A copy of its settings and of its tensors."""
    copy = json.loads(json.dumps(_STORED[name]))
    return copy["settings"], copy["tensors"]


def write(path, settings, tensors):
    """A GGUF if `path` says so, and else a folder. Every weight is zero."""
    if path.suffix == ".gguf":
        prefix = f"{settings.get('general.architecture')}."
        metadata = {
            key if key.startswith(("general.", "split.", "tokenizer.")) else prefix + key: value
            for key, value in settings.items()
        }
        return writing.write_hollow(path, *writing.gguf_header(metadata, tensors))
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(settings))
    entries, size = writing.safetensors_entries(tensors)
    writing.write_hollow(path / "model.safetensors", writing.safetensors_header(entries), size)
    return path

"""Each fuzz target on seeded inputs, and properties that need no damage."""

import json
import random

import gguf
import numpy as np
import pytest

import moe_sdk
from moe_sdk._base import limits
from moe_sdk._checkpoints.files import check_structure
from moe_sdk._checkpoints.source import open_checkpoint
from tests.fuzz.choices import Choices
from tests.fuzz.targets import TARGETS
from tests.support import blocks

RUNS = {"gguf": 300, "safetensors": 200, "config": 25, "sidecar": 100, "session": 40}
RUNS |= {"markup": 100, "prefix_cache": 20}


@pytest.mark.parametrize("times", [1, pytest.param(5, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", TARGETS)
def test_a_reader_accepts_a_file_or_raises_its_own_error(name, times, tmp_path):
    rng = random.Random(times)
    with TARGETS[name](tmp_path) as check:
        assert check(Choices(b""))
        accepted = {check(Choices(rng.randbytes(96))) for _ in range(RUNS[name] * times)}
    assert accepted == {False, True}


def random_json(rng, depth):
    def text():
        return "".join(rng.choices('"\\[]{},:é', k=rng.randrange(5)))

    if depth == 0:
        return rng.choice([text(), 1.5, None])
    items = [random_json(rng, rng.randrange(depth)) for _ in range(rng.randrange(1, 5))]
    return items if rng.random() < 0.5 else {f"{text()}{n}": item for n, item in enumerate(items)}


def count_values(value):
    items = list(value.values()) if isinstance(value, dict) else value
    return sum(1 + count_values(item) for item in items) if isinstance(items, list) else 0


def test_json_values_are_counted_as_a_parser_would(tmp_path):
    rng = random.Random(0)
    values = [random_json(rng, 6) for _ in range(100)]
    for value in (*values, values * 30):  # the last is scanned in several parts
        content, count = json.dumps(value).encode(), count_values(value)
        check_structure(tmp_path, content, limits.Limit(count, "values"))
        with pytest.raises(moe_sdk.ModelFileError, match="over the limit"):
            check_structure(tmp_path, content, limits.Limit(count - 1, "values"))


@pytest.mark.parametrize("seed", range(5))
def test_a_gguf_is_read_as_the_gguf_package_reads_it(seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "model.gguf"
    writer = gguf.GGUFWriter(path, "a")
    writer.add_custom_alignment(rng.choice([8, 32, 4096]))
    for number in range(20):
        items = rng.choice([["é", "", "a\0"], [0, -7, 2**31 - 1], [0.5, -2.0], [True, False]])
        value = rng.choices(items, k=rng.randrange(1, 9)) if rng.random() < 0.5 else items[0]
        writer.add_key_value(f"key{number}", value, gguf.GGUFValueType.get_type(value))
        shape = [rng.randrange(1, 5) for _ in range(rng.randrange(1, 5))]
        writer.add_tensor(f"tensor{number}", np.zeros(shape, rng.choice(["f2", "f4", "i4"])))
    blocks.finish(writer)

    ours, theirs = open_checkpoint(path), gguf.GGUFReader(path)
    for key in (f"key{number}" for number in range(20)):
        assert ours.settings[key] == theirs.fields[key].contents()
    assert [(t.name, t.shape, t.offset, t.size_bytes) for t in ours.tensors.values()] == [
        (t.name, t.data.shape, t.data_offset, t.n_bytes) for t in theirs.tensors
    ]

"""Each limit on a file is stated, is above what real models need, and is refused cheaply."""

import json
import os
import re
import struct
from pathlib import Path

import pytest

import moe_sdk
from benchmarks import hollow_checkpoint
from moe_adapters.toolkit import limits as adapter_limits
from moe_sdk._base import limits
from moe_sdk._checkpoints.source import open_checkpoint
from tests.fuzz import layouts, targets, writing
from tests.support.refusals import assert_refused, past

pytestmark = pytest.mark.anyio

MIB = 1 << 20
INDEX = "model.safetensors.index.json"


def all_limits():
    for value in vars(limits).values():
        if isinstance(value, limits.JsonLimits):
            yield from (value.size, value.values)
        elif isinstance(value, limits.Limit):
            yield value


def test_the_manual_states_every_limit():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    rows = re.findall(r"^\| ([\d,]+)( MiB)? \| (.+?) \|$", page, re.MULTILINE)
    stated = [(int(n.replace(",", "")) * (MIB if mib else 1), unit) for n, mib, unit in rows]
    own = [(limit.most, limit.unit.removeprefix("bytes ")) for limit in all_limits()]
    assert set(own) <= set(stated)
    others = [value for name, value in vars(adapter_limits).items() if name.isupper()]
    assert sorted(row[0] for row in stated if row not in own) == sorted(others)


def key(kind, value):
    return writing.gguf_start(0, 1) + writing.gguf_string("a") + struct.pack("<I", kind) + value


def array(kind, count):
    return struct.pack("<IQ", kind, count)


def length(limit):
    return struct.pack("<Q", limit.most + 1)


GGUF_HEADERS = {
    limits.TENSORS: writing.gguf_start(limits.TENSORS.most + 1, 0),
    limits.GGUF_KEYS: writing.gguf_start(0, limits.GGUF_KEYS.most + 1),
    limits.NAME_LENGTH: writing.gguf_start(1, 0) + length(limits.NAME_LENGTH),
    limits.GGUF_STRING: key(8, length(limits.GGUF_STRING)),
    limits.GGUF_ITEMS: key(9, array(8, limits.GGUF_ITEMS.most + 1)),
    limits.GGUF_NESTING: key(9, array(9, 1) * 10_000),
}


def unit(limit):
    return limit.unit if isinstance(limit, limits.Limit) else ""


@pytest.mark.parametrize("limit", GGUF_HEADERS, ids=unit)
def test_a_gguf_is_refused_by_its_counts_before_they_are_read(tmp_path, limit):
    file = writing.write_hollow(tmp_path / "model.gguf", GGUF_HEADERS[limit], 1 << 30)
    with past(limit, MIB):
        open_checkpoint(file)


def test_more_gguf_parts_do_not_allow_more(tmp_path):
    header = key(8, struct.pack("<Q", 50 * MIB))
    for part in (1, 2, 3):
        writing.write_hollow(tmp_path / f"a-0000{part}-of-00003.gguf", header, 51 * MIB)
    with past(limits.HEADERS.size, 2 * limits.HEADERS.size.most):
        open_checkpoint(tmp_path)
    with past(limits.SHARDS, MIB):
        open_checkpoint(tmp_path / "a-00001-of-99999.gguf")


def nested(depth):
    return b'{"a":' + b"[" * depth + b"]" * depth + b"}"


def many(limit):
    return b'{"a":[' + b"0," * limit.most + b"0]}"


def tensor(name, shape):
    return json.dumps(writing.safetensors_entries({name: ["U8", *shape]})[0]).encode()


def shards(count):
    return json.dumps({"weight_map": {str(n): str(n) for n in range(count)}}).encode()


@pytest.mark.parametrize(
    ("name", "limit", "content"),
    [
        ("model.safetensors", limits.JSON_NESTING, lambda _: nested(100_000)),
        ("model.safetensors", limits.HEADERS.values, many),
        ("model.safetensors", limits.NAME_LENGTH, lambda limit: tensor("a" * 1025, [1])),
        ("model.safetensors", limits.DIMENSIONS, lambda limit: tensor("a", [1] * 9)),
        (INDEX, limits.SHARDS, lambda limit: shards(limit.most + 1)),
        (INDEX, limits.JSON_NESTING, lambda limit: nested(limit.most)),
        ("config.json", limits.JSON_NESTING, lambda limit: nested(limit.most)),
        ("config.json", limits.SETTINGS.values, many),
    ],
    ids=unit,
)
def test_json_is_refused_without_building_its_values(tmp_path, name, limit, content):
    (tmp_path / "config.json").write_text('{"model_type": "a"}')
    content = content(limit)
    size = struct.pack("<Q", len(content)) * (name == "model.safetensors")
    (tmp_path / name).write_bytes(size + content)
    with past(limit, 3 * len(content) + 4 * MIB):
        open_checkpoint(tmp_path)


def test_more_shards_do_not_allow_more_tensors(copy_of, monkeypatch):
    folder = copy_of("safetensors")
    count = len(open_checkpoint(folder).tensors)
    monkeypatch.setattr(limits, "TENSORS", limits.Limit(count, "tensors"))
    open_checkpoint(folder)
    monkeypatch.setattr(limits, "TENSORS", limits.Limit(count - 1, "tensors"))
    with past(limits.TENSORS, MIB):
        open_checkpoint(folder)


async def test_a_huge_file_is_refused_by_its_size(copy_of):
    folder = copy_of("safetensors")
    await moe_sdk.inspect(folder)
    # Each is read before those above it.
    for name, most in {
        "generation_config.json": limits.SETTINGS,
        "chat_template.jinja": limits.SETTINGS,
        "tokenizer_config.json": limits.SETTINGS,
        "tokenizer.json": limits.TOKENIZER,
        INDEX: limits.HEADERS,
        "config.json": limits.SETTINGS,
    }.items():
        writing.write_hollow(folder / name, b"{", most.size.most)
        with past(most.size, 4 * MIB) as raised:
            await moe_sdk.inspect(folder)
        assert name in str(raised.value)


async def test_a_safetensors_header_has_the_formats_own_limit(spare_folder):
    file = spare_folder / "model.safetensors"
    writing.write_hollow(file, struct.pack("<Q", 100_000_001), 1 << 30)
    await assert_refused(spare_folder, file, "has a limit of 100,000,000 bytes")


async def test_a_saved_session_is_refused_before_it_is_parsed(model, tmp_path):
    path, session = tmp_path / "saved", model.session()
    await session.save(path)
    metadata, parts = targets.saved_parts(path)

    entries, data = targets.signed(metadata, parts | {"record": nested(100_000)})
    path.write_bytes(writing.safetensors_header(entries) + data)
    with pytest.raises(moe_sdk.SnapshotError, match=limits.JSON_NESTING.unit):
        await model.restore(path)

    huge, size = writing.safetensors_entries(
        {"tokens": ["I32", 1 << 27], "outline": ["I32", 0], "record": ["U8", 2], "state": ["U8", 0]}
    )
    writing.write_hollow(path, writing.safetensors_header(entries | huge), size)
    with past(limits.SAVED_SESSION.size, MIB):
        await model.restore(path)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3_moe", {"num_hidden_layers": 10**9}, "from 1 to 1024"),
        ("qwen3_moe", {"num_attention_heads": 10**9}, "from 1 to 1024"),
        ("qwen3_moe", {"head_dim": 10**9}, "from 1 to 1024"),
        ("qwen3_moe", {"num_experts": 10**9}, "from 1 to 16384"),
        ("qwen3_moe", {"num_hidden_layers": 1024, "num_experts": 16384}, "limit of 262,144"),
        ("qwen3_moe", {"mlp_only_layers": [0] * 4097}, "limit of 4,096 values"),
        ("deepseek_v4", {"hc_sinkhorn_iters": 10**9}, "from 1 to 1024"),
    ],
)
async def test_a_setting_that_sizes_a_loop_is_bounded(tmp_path, family, changes, cause):
    settings, tensors = layouts.layout(family)
    folder = layouts.write(tmp_path / "model", settings | changes, tensors)
    await assert_refused(folder, folder / "config.json", cause)


@pytest.mark.slow
@pytest.mark.skipif(
    not Path(os.environ.get("MOE_SDK_TEST_DATA", ""), "models/manifests").is_dir(),
    reason="MOE_SDK_TEST_DATA does not name the folder of official configs",
)
@pytest.mark.parametrize("name", hollow_checkpoint.NAMES)
def test_an_official_model_needs_under_an_eighth_of_each_limit(tmp_path, monkeypatch, name):
    used = {}

    def note(limit, _, amount):
        used[limit] = max(amount, used.get(limit, 0))

    monkeypatch.setattr(limits.Limit, "check", note)
    open_checkpoint(hollow_checkpoint.write(*hollow_checkpoint.official(name), tmp_path))
    assert used.keys() >= {limits.TENSORS, limits.HEADERS.size, limits.SETTINGS.values}
    assert not {limit.unit: amount for limit, amount in used.items() if amount > limit.most / 8}

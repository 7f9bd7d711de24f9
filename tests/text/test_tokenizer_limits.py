"""A tokenizer that the library would not survive never reaches it."""

import json
from pathlib import Path

import pytest

from moe_sdk._base import limits
from moe_sdk._checkpoints.source import open_checkpoint
from moe_sdk._text.gguf_tokenizer import check_gguf_tokens
from moe_sdk._text.tokenizer_spec import checked_spec
from tests.support.refusals import assert_refused, past

FILE, MIB = Path("tokenizer.json"), 1 << 20
MODEL = {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []}


def normalizers(*steps):
    return {"normalizer": {"type": "Sequence", "normalizers": list(steps)}}


def replace(old, new):
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


@pytest.mark.parametrize(
    ("limit", "changes"),
    [
        (limits.VOCABULARY, {"model": MODEL | {"vocab": {"a": 2**32 - 1}}}),
        (limits.VOCABULARY, {"added_tokens": [{"id": 2**32 - 1, "content": "c"}]}),
        (limits.ADDED_TOKENS, {"added_tokens": [{"id": 2, "content": "c" * 1000}] * 1100}),
        (limits.TOKENIZER_STEPS, normalizers(*[{"type": "NFC"}] * 65)),
        (limits.TOKENIZER_GROWTH, normalizers(*[replace("a", "aa")] * 40)),
        (limits.UNIGRAM_TOKEN, {"model": {"type": "Unigram", "vocab": [["a" * 1025, 0.0]]}}),
    ],
)
def test_a_tokenizer_past_a_limit_is_refused(limit, changes):
    with past(limit, MIB):
        checked_spec(FILE, {"model": MODEL} | changes)


def test_long_sentence_pieces_are_refused_before_they_are_cut():
    metadata = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a" * 10_000]}
    with past(limits.PIECE_CUTS, MIB):
        check_gguf_tokens(FILE, metadata)


@pytest.mark.anyio
async def test_a_tokenizer_that_would_panic_is_refused_in_silence(spare_folder, capfd):
    file = spare_folder / FILE
    spec = json.loads(file.read_text())
    for changes in (
        normalizers(replace("", "a")),
        normalizers({"type": "Prepend", "prepend": ""}),
        normalizers({"type": "Precompiled", "precompiled_charsmap": "AAAA"}),
        {"pre_tokenizer": {"type": "FixedLength", "length": 0}},
        {"model": MODEL | {"merges": [["a", "b"]]}},
        {"model": None},
    ):
        file.write_text(json.dumps(spec | changes))
        await assert_refused(spare_folder, file, "does not hold a usable tokenizer")
    assert capfd.readouterr() == ("", "")


@pytest.mark.converter
def test_real_vocabularies_need_under_a_quarter_of_each_limit(peer_source, monkeypatch):
    used = {}

    def note(limit, _, amount):
        used[limit] = max(amount, used.get(limit, 0))

    monkeypatch.setattr(limits.Limit, "check", note)
    for name in ("llama-spm", "qwen35", "gemma-4"):
        file = peer_source / f"models/ggml-vocab-{name}.gguf"
        check_gguf_tokens(file, open_checkpoint(file).settings)
    assert used.keys() >= {limits.GGUF_ITEMS, limits.VOCABULARY, limits.PIECE_CUTS}
    assert not {limit.unit: amount for limit, amount in used.items() if amount > limit.most / 4}

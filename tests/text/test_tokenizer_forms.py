"""Each form that a tokenizer takes gives the ids of the installed `tokenizers`, used directly.

With `tests.support.other_tokenizers`, this compares the library's two generations.
"""

import json
import random
from pathlib import Path

import pytest
import tokenizers

import moe_sdk
from moe_sdk._text.gguf_tokenizer import PRE_TOKENIZERS, byte_level, splitting
from moe_sdk._text.tokenizer import Tokenizer
from tests.support import tiny

pytestmark = pytest.mark.anyio

FRAGMENTS = [
    *" \t\n\r\x00\x0b\x1c\x85\xa0\u2028\u3000\u200d\ufeff\u2581",
    *"abcAZ019.,/+=<_'\"\u017f\u212aßǅʰ²٣Ⅷω日の한😀\uff01",
    *["  ", "\r\n", "'s", "'LL", "e\u0301", "the", "Case", "1234", "<added>"],
]
BYTES = tiny.pieces()[:256]
FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
METASPACE = {"type": "Metaspace", "replacement": "\u2581", "split": False}
SPACE_TO_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}

_random = random.Random(0)
TEXTS = ["", *("".join(_random.choices(FRAGMENTS, k=_random.randint(1, 12))) for _ in range(150))]


def spec_of(pieces, merges=(), model=(), added=(), **parts):
    vocab = {piece: token for token, piece in enumerate(dict.fromkeys(pieces))}
    return {
        "version": "1.0",
        "added_tokens": [{"id": len(vocab), "content": "<added>"} | FLAGS | dict(added)],
        "pre_tokenizer": byte_level(split_words=True),
        "decoder": byte_level(split_words=True),
        "model": {"type": "BPE", "vocab": vocab, "merges": list(merges)} | dict(model),
    } | parts


def sentence_pieces(**parts):
    merges = [("\u2581", "a"), ("\u2581", "\u2581"), ("t", "h"), ("th", "e"), ("a", "\u2581")]
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"\u2581abthe"]
    defaults = {
        "model": {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    }
    return spec_of([*pieces, *map("".join, merges)], merges, **defaults | parts)


def ours_of(spec):
    return Tokenizer(Path("tokenizer.json"), spec, 1 << 20)


async def check_against_the_library(spec):
    ours, theirs = ours_of(spec), tokenizers.Tokenizer.from_str(json.dumps(spec))
    for text in TEXTS:
        assert await ours.encode(text) == theirs.encode(text, add_special_tokens=False).ids, text


@pytest.mark.parametrize("rules", sorted(set(PRE_TOKENIZERS.values()), key=repr))
async def test_words_are_cut_where_the_library_cuts_them(rules):
    steps = splitting(rules)
    cutter = tokenizers.Tokenizer.from_str(json.dumps(spec_of(BYTES, pre_tokenizer=steps)))
    words = [word for text in TEXTS for word, _ in cutter.pre_tokenizer.pre_tokenize_str(text)]
    # Each word is one token, so a cut anywhere else gives other ids.
    await check_against_the_library(
        spec_of([*BYTES, *words], model={"ignore_merges": True}, pre_tokenizer=steps)
    )


def byte_pairs(**parts):
    return spec_of(tiny.pieces(), tiny.MERGES, **parts)


FORMS = {
    "composed": byte_pairs(normalizer={"type": "NFC"}),
    "no normalizers": byte_pairs(normalizer={"type": "Sequence", "normalizers": []}),
    "prefix space": byte_pairs(
        pre_tokenizer=byte_level(split_words=True) | {"add_prefix_space": True}
    ),
    "digits": byte_pairs(
        pre_tokenizer={
            "type": "Sequence",
            "pretokenizers": [
                {"type": "Digits", "individual_digits": True},
                byte_level(split_words=True),
            ],
        }
    ),
    "merges as text": spec_of(tiny.pieces(), map(" ".join, tiny.MERGES)),
    "empty affixes": byte_pairs(model={"continuing_subword_prefix": "", "end_of_word_suffix": ""}),
    "missing bytes": spec_of(tiny.pieces()[32:], tiny.MERGES),
    "stripping token": byte_pairs(added={"lstrip": True, "rstrip": True}),
    "normalized token": byte_pairs(added={"normalized": True}, normalizer={"type": "NFC"}),
    "prepended mark": sentence_pieces(
        normalizer={
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "\u2581"}, SPACE_TO_MARK],
        }
    ),
    **{
        f"metaspace {scheme}": sentence_pieces(pre_tokenizer=METASPACE | {"prepend_scheme": scheme})
        for scheme in ("first", "always", "never")
    },
}


@pytest.mark.parametrize("name", FORMS)
async def test_a_form_of_tokenizer_encodes_as_in_the_library(name):
    await check_against_the_library(FORMS[name])


@pytest.mark.parametrize(
    "spec",
    [
        byte_pairs(model={"continuing_subword_prefix": "#####"}),
        byte_pairs(normalizer={"type": "Precompiled", "precompiled_charsmap": ""}),
        spec_of(["z"], model={"unk_token": "<absent>"}),
    ],
    ids=["prefix longer than its pieces", "empty character map", "no unknown token"],
)
def test_a_file_on_which_the_library_panics_or_fails_late_is_refused_at_load(spec):
    with pytest.raises(moe_sdk.ModelFileError, match=r"tokenizer\.json: does not hold a usable"):
        ours_of(spec)


async def test_a_pattern_that_gives_up_is_blamed_on_the_file_unless_the_text_is_huge():
    pattern = {"Regex": "(a|aa)+(?=b)c"}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    steps = {"type": "Sequence", "pretokenizers": [split, byte_level(split_words=False)]}
    ours = ours_of(byte_pairs(pre_tokenizer=steps))
    with pytest.raises(moe_sdk.ModelFileError, match=r"tokenizer\.json"):
        await ours.encode("a" * 60 + " c")
    with pytest.raises(ValueError, match="the text cannot be tokenized"):
        await ours.encode("a" * 100_000 + " c")
    assert await ours.encode("abc") == list(b"abc")

"""Rebuilds the content of a tokenizer.json from GGUF metadata."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moe_sdk._errors import ModelFileError, UnsupportedModelError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE_MARK = "\u2581"


def _byte_level(*, split_words: bool) -> dict[str, Any]:
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": split_words,
    }


_DIGITS_THEN_WORDS = [{"type": "Digits", "individual_digits": True}, _byte_level(split_words=True)]
_WORDS_AND_DIGIT_TRIPLES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By the value of tokenizer.ggml.pre. A wrong guess would quietly make a model worse.
_PRE_TOKENIZERS = {
    "gpt-2": [_byte_level(split_words=True)],
    "refact": _DIGITS_THEN_WORDS,
    "smollm": _DIGITS_THEN_WORDS,
    "starcoder": _DIGITS_THEN_WORDS,
    "llama-bpe": [
        {
            "type": "Split",
            "pattern": {"Regex": _WORDS_AND_DIGIT_TRIPLES},
            "behavior": "Isolated",
            "invert": False,
        },
        _byte_level(split_words=False),
    ],
}
_WHOLE_WORDS_SKIP_MERGES = {"llama-bpe"}


class _Vocabulary:
    def __init__(self, file: Path, metadata: Mapping[str, Any]) -> None:
        self._file = file
        self._metadata = metadata
        self.tokens: list[str] = self.list_of("tokens", str)
        self.kinds: list[int] = self.list_of("token_type", int, len(self.tokens))
        self.ids = {token: index for index, token in enumerate(self.tokens)}

    def list_of(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        values = self._metadata.get(f"tokenizer.ggml.{key}")
        if not (
            isinstance(values, list)
            and all(type(value) is kind for value in values[:1])
            and length in (None, len(values))
        ):
            raise ModelFileError(f"{self._file}: tokenizer.ggml.{key} is missing or malformed")
        return values

    def added_tokens(self) -> list[dict[str, Any]]:
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        return [
            {"id": index, "content": token, "special": kind != _USER_DEFINED} | flags
            for index, (token, kind) in enumerate(zip(self.tokens, self.kinds, strict=True))
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and token
        ]


def _byte_pairs(file: Path, vocabulary: _Vocabulary, pre: object) -> dict[str, Any]:
    if not isinstance(pre, str) or pre not in _PRE_TOKENIZERS:
        raise UnsupportedModelError(
            f"{file}: the pre-tokenizer {pre!r:.80} is not supported; the known ones are "
            f"{', '.join(_PRE_TOKENIZERS)}"
        )
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _PRE_TOKENIZERS[pre]},
        "decoder": _byte_level(split_words=True),
        "model": {
            "merges": vocabulary.list_of("merges", str),
            "ignore_merges": pre in _WHOLE_WORDS_SKIP_MERGES,
        },
    }


def _sentence_pieces(vocabulary: _Vocabulary, *, prefix_space: bool) -> dict[str, Any]:
    """SentencePiece joins whichever neighbours make the best piece, so every cut is a merge."""
    scores = vocabulary.list_of("scores", float, len(vocabulary.tokens))
    merges = [
        [token[:cut], token[cut:]]
        for token in sorted(vocabulary.ids, key=lambda token: -scores[vocabulary.ids[token]])
        if vocabulary.kinds[vocabulary.ids[token]] == _NORMAL
        for cut in range(1, len(token))
        if token[:cut] in vocabulary.ids and token[cut:] in vocabulary.ids
    ]
    normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE_MARK}]
    decoders: list[dict[str, Any]] = [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if prefix_space:
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE_MARK})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": merges, "byte_fallback": True},
    }


def tokenizer_spec(
    file: Path, metadata: Mapping[str, Any], pre_tokenizer: str | None
) -> dict[str, Any] | None:
    kind = metadata.get("tokenizer.ggml.model", "none")
    if kind in ("none", "no_vocab"):
        return None
    if kind not in ("gpt2", "llama"):
        raise UnsupportedModelError(f"{file}: the tokenizer model {kind!r:.80} is not supported")
    vocabulary = _Vocabulary(file, metadata)
    if kind == "gpt2":
        spec = _byte_pairs(file, vocabulary, pre_tokenizer or metadata.get("tokenizer.ggml.pre"))
    else:
        prefix_space = bool(metadata.get("tokenizer.ggml.add_space_prefix", True))
        spec = _sentence_pieces(vocabulary, prefix_space=prefix_space)
    spec["model"] |= {"type": "BPE", "vocab": vocabulary.ids}
    absent = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor"))
    return {"version": "1.0", "added_tokens": vocabulary.added_tokens()} | absent | spec

"""Rebuilds the content of a tokenizer.json from GGUF metadata."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moe_sdk._base.errors import ModelFileError, UnsupportedModelError
from moe_sdk._text.pre_tokenizers import PRE_TOKENIZERS, byte_level
from moe_sdk._text.tokenizer import SPACE_MARK

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5


class _Vocabulary:
    def __init__(self, file: Path, metadata: Mapping[str, Any]) -> None:
        self._file = file
        self._metadata = metadata
        self.tokens: list[str] = self.list_of("tokens", str)
        self.kinds: list[int] = self.list_of("token_type", int, len(self.tokens))
        # The converter pads the list to the length of the logits.
        used = len(self.tokens)
        while used > 1 and self.kinds[used - 1] == _UNUSED:
            used -= 1
        self.ids = {token: index for index, token in enumerate(self.tokens[:used])}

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
    if not isinstance(pre, str) or pre not in PRE_TOKENIZERS:
        raise UnsupportedModelError(
            f"{file}: the pre-tokenizer {pre!r:.80} is not supported; the known ones are "
            f"{', '.join(PRE_TOKENIZERS)}"
        )
    rules = PRE_TOKENIZERS[pre]
    return {
        "normalizer": {"type": "NFC"} if rules.composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": rules.steps()},
        "decoder": byte_level(split_words=True),
        "model": {
            "merges": vocabulary.list_of("merges", str),
            "ignore_merges": rules.whole_words_skip_merges,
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
    normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}]
    decoders: list[dict[str, Any]] = [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if prefix_space:
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE_MARK})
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

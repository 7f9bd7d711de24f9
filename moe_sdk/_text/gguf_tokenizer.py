"""Rebuilds the content of a tokenizer.json from GGUF metadata.

A GGUF only names its pre-tokenizer, which cuts text into words. A wrong guess would quietly make
a model worse, so an unknown name is refused.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moe_sdk._base import limits
from moe_sdk._base.errors import ModelFileError, UnsupportedModelError
from moe_sdk._text.tokenizer import SPACE_MARK
from moe_sdk.ir import PreTokenizer


def byte_level(*, split_words: bool) -> dict[str, Any]:
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": split_words,
    }


def splitting(rules: PreTokenizer) -> dict[str, Any]:
    splits = [
        {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
        for each in rules.patterns
    ]
    last = byte_level(split_words=rules.gpt2_words)
    return {"type": "Sequence", "pretokenizers": [*splits, last]}


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(letters: str, digits: str) -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}|{signs}|{_SPACES}"


def _cased_words(digits: str, *, suffix: str = "", unless: str = "", tail: str = r"\r\n/") -> str:
    """Words that end where a capital follows a small letter. `unless` rules letters out."""
    upper, lower = (f"(?:(?!{unless}){each})" if unless else each for each in (_UPPER, _LOWER))
    return (
        rf"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
        rf"|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{tail}]*|{_SPACES}"
    )


_TRIPLES, _HAN = r"\p{N}{1,3}", r"\p{Han}"
_CL100K = _words(r"\p{L}", _TRIPLES)
_O200K = _cased_words(_TRIPLES, suffix=f"{_CONTRACTION}?")
_KIMI = f"{_HAN}+|" + _cased_words(_TRIPLES, suffix=f"{_CONTRACTION}?", unless=_HAN, tail=r"\r\n")
# The original pattern spells out every letter that has case, except these.
_UNLISTED_LETTERS = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\uab6f"
    "\U00010570-\U000105bf\U00010d40-\U00010d8f\U00016e40-\U0001dfff"
)
_CASED_LETTERS_AND_CJK = (
    r"[\r\n]",
    rf"\s?(?:(?![{_UNLISTED_LETTERS}])[\p{{Lu}}\p{{Ll}}\p{{Lt}}])+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    r"\p{N}",
)
_DIGIT_TRIPLES_AND_CJK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)

PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer(gpt2_words=True),
    "olmo": PreTokenizer(gpt2_words=True, composes=True),
    "refact": PreTokenizer(patterns=(r"\p{N}",), gpt2_words=True),
    "dbrx": PreTokenizer(patterns=(_CL100K,)),
    "llama-bpe": PreTokenizer(patterns=(_CL100K,), whole_words_skip_merges=True),
    "glm4": PreTokenizer(patterns=(_CL100K,), whole_words_skip_merges=True),
    "qwen2": PreTokenizer(patterns=(_words(r"\p{L}", r"\p{N}"),), composes=True),
    "qwen35": PreTokenizer(patterns=(_words(r"\p{L}\p{M}", r"\p{N}"),)),
    "gpt-4o": PreTokenizer(patterns=(_O200K,), whole_words_skip_merges=True),
    "minimax-m2": PreTokenizer(patterns=(_O200K,), composes=True),
    "tekken": PreTokenizer(patterns=(_cased_words(r"\p{N}"),), whole_words_skip_merges=True),
    "kimi-k2": PreTokenizer(patterns=(_KIMI,), whole_words_skip_merges=True),
    "deepseek-llm": PreTokenizer(patterns=_CASED_LETTERS_AND_CJK),
    "deepseek-v3": PreTokenizer(patterns=_DIGIT_TRIPLES_AND_CJK),
}
# Other names that the converter gives to the same rules.
_ALIASES = {
    "gpt-2": ("phi-2", "gigachat", "a.x-4.0", "mellum"),
    "olmo": ("mpt",),
    "refact": ("smollm", "starcoder"),
    "llama-bpe": ("llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2"),
    "glm4": ("glm5",),
    "qwen2": ("deepseek-r1-qwen", "kormo"),
    "gpt-4o": ("llama4",),
    # llama.cpp cuts these by another rule, but the vocabulary is Tekken, and was trained as such.
    "tekken": ("pixtral",),
    "deepseek-v3": ("joyai-llm",),
}
_WITH_BOS = ("llama-bpe", *_ALIASES["llama-bpe"], "tekken", *_ALIASES["tekken"])
PRE_TOKENIZERS |= {alias: PRE_TOKENIZERS[name] for name in _ALIASES for alias in _ALIASES[name]}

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
    rules = PRE_TOKENIZERS.get(pre) if isinstance(pre, str) else pre
    if not isinstance(rules, PreTokenizer):
        raise UnsupportedModelError(
            f"{file}: the pre-tokenizer {pre!r:.80} is not supported; the known ones are "
            f"{', '.join(PRE_TOKENIZERS)}, and an adapter can state another"
        )
    return {
        "normalizer": {"type": "NFC"} if rules.composes else None,
        "pre_tokenizer": splitting(rules),
        "decoder": byte_level(split_words=True),
        "model": {
            "merges": vocabulary.list_of("merges", str),
            "ignore_merges": rules.whole_words_skip_merges,
        },
    }


def _merges_by_score(vocabulary: _Vocabulary) -> list[list[str]]:
    """SentencePiece joins whichever neighbours make the best piece, so every cut is a merge."""
    scores = vocabulary.list_of("scores", float, len(vocabulary.tokens))
    return [
        [token[:cut], token[cut:]]
        for token in sorted(vocabulary.ids, key=lambda token: -scores[vocabulary.ids[token]])
        if vocabulary.kinds[vocabulary.ids[token]] == _NORMAL
        for cut in range(1, len(token))
        if token[:cut] in vocabulary.ids and token[cut:] in vocabulary.ids
    ]


def _sentence_pieces(merges: list[Any], *, prefix_space: bool) -> dict[str, Any]:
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


def check_gguf_tokens(file: Path, metadata: Mapping[str, Any]) -> None:
    """Call it before `tokenizer_spec`, which tries every cut of each SentencePiece token."""
    tokens = metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list) and tokens and isinstance(tokens[0], str):
        limits.VOCABULARY.check(file, len(tokens))
        if metadata.get("tokenizer.ggml.model") == "llama":
            limits.PIECE_CUTS.check(file, sum(len(token) ** 2 for token in tokens))


def adds_bos(metadata: Mapping[str, Any]) -> bool:
    """Older files do not say. These kinds of tokenizer then do."""
    pre, kind = metadata.get("tokenizer.ggml.pre"), metadata.get("tokenizer.ggml.model")
    stated = metadata.get("tokenizer.ggml.add_bos_token", kind == "llama" or pre in _WITH_BOS)
    # The first files with this tokenizer wrongly say no, and its models write badly without it.
    return kind == "gemma4" or bool(stated)


def tokenizer_spec(
    file: Path, metadata: Mapping[str, Any], pre_tokenizer: str | PreTokenizer | None
) -> dict[str, Any] | None:
    kind = metadata.get("tokenizer.ggml.model", "none")
    if kind in ("none", "no_vocab"):
        return None
    if kind not in ("gpt2", "llama", "gemma4"):
        raise UnsupportedModelError(f"{file}: the tokenizer model {kind!r:.80} is not supported")
    vocabulary = _Vocabulary(file, metadata)
    if kind == "gpt2":
        spec = _byte_pairs(file, vocabulary, pre_tokenizer or metadata.get("tokenizer.ggml.pre"))
    else:
        is_scored = kind == "llama"
        merges = _merges_by_score(vocabulary) if is_scored else vocabulary.list_of("merges", str)
        prefix_space = bool(metadata.get("tokenizer.ggml.add_space_prefix", is_scored))
        spec = _sentence_pieces(merges, prefix_space=prefix_space)
    spec["model"] |= {"type": "BPE", "vocab": vocabulary.ids}
    absent = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor"))
    return {"version": "1.0", "added_tokens": vocabulary.added_tokens()} | absent | spec

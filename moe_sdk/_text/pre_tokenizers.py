"""How each byte-level vocabulary cuts text into words, by the name that a GGUF gives for it.

A wrong guess would quietly make a model worse, so there is no default.
"""

from dataclasses import dataclass
from typing import Any


def byte_level(*, split_words: bool) -> dict[str, Any]:
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": split_words,
    }


@dataclass(frozen=True, slots=True)
class PreTokenizer:
    patterns: tuple[str, ...] = ()
    """Each one cuts the pieces that the last has left."""
    gpt2_words: bool = False
    """GPT-2's own pattern comes last."""
    composes: bool = False
    """Text is first normalised to NFC."""
    whole_words_skip_merges: bool = False

    def steps(self) -> list[dict[str, Any]]:
        splits = [
            {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
            for each in self.patterns
        ]
        return [*splits, byte_level(split_words=self.gpt2_words)]


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(letters: str, digits: str) -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}|{signs}|{_SPACES}"


_CASED_WORDS = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
# The original lists every letter that has case, but for these.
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
    **dict.fromkeys(("olmo", "mpt"), PreTokenizer(gpt2_words=True, composes=True)),
    **dict.fromkeys(("refact", "smollm", "starcoder"), PreTokenizer((r"\p{N}",), gpt2_words=True)),
    "llama-bpe": PreTokenizer((_words(r"\p{L}", r"\p{N}{1,3}"),), whole_words_skip_merges=True),
    "qwen2": PreTokenizer((_words(r"\p{L}", r"\p{N}"),), composes=True),
    "qwen35": PreTokenizer((_words(r"\p{L}\p{M}", r"\p{N}"),)),
    "gpt-4o": PreTokenizer((_CASED_WORDS,), whole_words_skip_merges=True),
    "deepseek-llm": PreTokenizer(_CASED_LETTERS_AND_CJK),
    **dict.fromkeys(("deepseek-v3", "joyai-llm"), PreTokenizer(_DIGIT_TRIPLES_AND_CJK)),
}

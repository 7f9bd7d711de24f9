"""Checks the content of a tokenizer.json, and adds what its folder's settings say.

The `tokenizers` library trusts its file. On a damaged one it panics, which prints and is not an
Exception, or it aborts the process. So `checked_spec` first refuses the damage that can be seen.
"""

import base64
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moe_sdk._base import limits
from moe_sdk._base.errors import ModelFileError, MoeError, UnsupportedModelError

_Spec = dict[str, Any]
_NO_TOKEN = "\U0010fffc"  # for private use, so no text is made of it
_TRIE_BLOCK_BYTES = 1024
_MOST_ADDED_TOKENS = 16


@contextmanager
def naming_failures(file: Path) -> Iterator[None]:
    """Turns the library's plain Exceptions and panics into errors that name the file."""
    try:
        yield
    except MoeError:
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise ModelFileError(f"{file}: does not hold a usable tokenizer: {error!r:.300}") from error


def steps_of(step: _Spec | None) -> Iterator[_Spec]:
    """A normalizer, a decoder or the like, and all the steps that it holds."""
    if step is not None:
        yield step
        for key in ("normalizers", "pretokenizers", "decoders", "processors"):
            for inner in step.get(key, ()):
                yield from steps_of(inner)


def _check_character_map(encoded: str) -> None:
    content = base64.b64decode(encoded, validate=True)
    trie_bytes = int.from_bytes(content[:4], "little")
    if not 0 < trie_bytes <= len(content) - 4 or trie_bytes % _TRIE_BLOCK_BYTES:
        raise ValueError("its character map is damaged")
    content[4 + trie_bytes :].decode()


def _growth(step: _Spec) -> float:
    """By how many times a sound step can lengthen a text."""
    match step:
        case {"precompiled_charsmap": encoded}:
            _check_character_map(encoded)
        case {"type": "Precompiled"} | {"prepend": ""} | {"length": 0}:
            raise ValueError(f"its {step.get('type')} step is empty")
        case {"pattern": {"String": ""} | {"Regex": ""}, "content": _}:
            raise ValueError("it replaces the empty string")
        case {"pattern": pattern, "content": content}:
            return max(1, len(content) / len(pattern.get("String", " ")))
        case {"prepend": prefix}:
            return 1 + len(prefix)
        case {"type": "ByteLevel"}:
            return 2
    return 1


def _check_merges(file: Path, model: _Spec) -> None:
    if model.get("continuing_subword_prefix"):
        raise UnsupportedModelError(f"{file}: continuing_subword_prefix is not supported")
    merges = model["merges"]
    if merges and isinstance(merges[0], str):
        results = (each.replace(" ", "") for each in merges if not each.startswith("#version"))
    else:
        results = ("".join(each) for each in merges)
    if not all(map(model["vocab"].__contains__, results)):
        raise ValueError("a merge makes a token that is not in the vocabulary")


def _without_gaps(file: Path, vocabulary: dict[str, int]) -> dict[str, int]:
    """Fills unused ids. The library numbers added tokens from the vocabulary's size on."""
    ids = set(vocabulary.values())
    end = max(ids, default=-1) + 1
    limits.VOCABULARY.check(file, end)
    if len(ids) == end:
        return vocabulary
    return vocabulary | {f"{_NO_TOKEN}{gap}": gap for gap in range(end) if gap not in ids}


def checked_spec(file: Path, spec: _Spec) -> _Spec:
    """`spec` is the content of a tokenizer.json."""
    with naming_failures(file):
        steps = [*steps_of(spec.get("normalizer")), *steps_of(spec.get("pre_tokenizer"))]
        limits.TOKENIZER_STEPS.check(file, len(steps))
        limits.TOKENIZER_GROWTH.check(file, math.ceil(math.prod(map(_growth, steps))))
        added = [token for token in spec.get("added_tokens") or () if token["content"]]
        limits.ADDED_TOKENS.check(file, sum(len(token["content"]) for token in added))
        limits.VOCABULARY.check(file, max((token["id"] + 1 for token in added), default=0))
        model = spec["model"]
        limits.VOCABULARY.check(file, len(model["vocab"]))
        if "merges" in model:
            _check_merges(file, model)
        if isinstance(model["vocab"], dict):
            model = model | {"vocab": _without_gaps(file, model["vocab"])}
        else:  # Unigram, whose tokens go in a trie that is freed by recursion
            limits.UNIGRAM_TOKEN.check(file, max(len(token) for token, _ in model["vocab"]))
    # The post-processor only adds tokens, which is left to the template and to `tokens_around`.
    return spec | {"added_tokens": added, "model": model, "post_processor": None}


def tokens_around(file: Path, spec: _Spec) -> tuple[list[object], list[object]]:
    """The tokens that the post-processor puts before a text, and those after it."""
    before: list[object] = []
    after: list[object] = []
    with naming_failures(file):
        for step in steps_of(spec.get("post_processor")):
            tokens = before
            for piece in step["single"] if step["type"] == "TemplateProcessing" else ():
                if "SpecialToken" in piece:
                    tokens += step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
                else:
                    tokens = after
    return before[:_MOST_ADDED_TOKENS], after[:_MOST_ADDED_TOKENS]


def with_listed_tokens(file: Path, spec: _Spec, settings: Mapping[str, Any]) -> _Spec:
    """Adds the tokens that only tokenizer_config.json lists, and marks those that it names."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    with naming_failures(file):
        added = list(spec.get("added_tokens") or ())
        taken = {token[key] for token in added for key in ("id", "content")}
        names = (settings.get(f"{name}_token") for name in ("bos", "eos"))
        special = {name["content"] if isinstance(name, dict) else name for name in names}
    with naming_failures(file.with_name("tokenizer_config.json")):
        for number, token in (settings.get("added_tokens_decoder") or {}).items():
            special |= {token["content"]} if token.get("special") else set()
            if not {int(number), token["content"]} & taken:
                stated = {key: token[key] for key in token.keys() & {"content", *flags}}
                added.append(flags | stated | {"id": int(number)})
    marked = [each | {"special": True} if each["content"] in special else each for each in added]
    return spec | {"added_tokens": marked}

"""Follows one reply through its grammar.

llguidance takes a token either for markup or for text. A token that can be both, such as `<think>`
within a string, therefore has a second id past the vocabulary, under which it is text.
"""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher


def error_of(matcher: "LLMatcher") -> str:
    """Without the library's listing of the grammar, which is ours and not the user's."""
    lines = matcher.get_error().partition("<state>")[0].splitlines()
    kept = (line.strip() for line in lines if "|" not in line[:8] and line.strip(" ^"))
    return re.sub(r"^at \d+\(\d+\): ", "", " ".join(kept))[:500]


def allows(mask: bytes | bytearray, token: int) -> bool:
    return token // 8 < len(mask) and mask[token // 8] >> token % 8 & 1 == 1


class Matcher:
    def __init__(self, start: "LLMatcher", text_ids: Mapping[int, int], size_bytes: int) -> None:
        """`start` is only copied. `size_bytes` estimates the memory that the copy keeps alive."""
        self.size_bytes = size_bytes
        self._text_ids = text_ids
        self._current = start.deep_copy()

    def copy(self) -> "Matcher":
        return Matcher(self._current, self._text_ids, self.size_bytes)

    @property
    def has_failed(self) -> bool:
        return self._current.is_error()

    def advance(self, tokens: Sequence[int]) -> None:
        """A failure shows in the next mask."""
        for token in tokens:
            is_text = token in self._text_ids and not self._current.validate_tokens([token])
            self._current.consume_token(self._text_ids[token] if is_text else token)

    def go_back(self, count: int) -> None:
        if count:
            self._current.rollback(count)

    def mask(self) -> bytearray:
        mask = bytearray(self._current.compute_bitmask())
        if self.has_failed:
            raise ValueError(f"the reply's format cannot be enforced: {error_of(self._current)}")
        for token, text_id in self._text_ids.items():
            if allows(mask, text_id):
                mask[text_id // 8] ^= 1 << text_id % 8
                mask[token // 8] |= 1 << token % 8
        return mask

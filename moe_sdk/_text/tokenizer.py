"""Text to ids and back, over either generation of the `tokenizers` library.

Plain text must never turn into control tokens. So the library is given each control token under
an alias that no text will hold, and only a chat template's own markup is rewritten to aliases.
Markers, such as `<think>`, are ordinary tokens everywhere but in messages, where they stay text.
"""

import re
import secrets
import time
from array import array
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import anyio.to_thread
import numpy as np
import orjson
import tokenizers
from numpy.typing import NDArray

from moe_sdk._base import validate
from moe_sdk._base.errors import (
    ClosedError,
    ContextOverflowError,
    ModelFileError,
    UnsupportedModelError,
)
from moe_sdk._base.validate import Sealed, TokenArray
from moe_sdk._text.tokenizer_spec import naming_failures, steps_of

# Byte-level vocabularies write each unprintable byte as a character from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
_TO_BYTES = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
BYTE_PIECES = [chr(b if b in _PRINTABLE else 0x100 + _UNPRINTABLE.index(b)) for b in range(256)]
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_MARKER = re.compile(r"\W\S{3,}\W")  # added tokens can also be plain words or spaces
SPACE_MARK = "\u2581"
_UNMERGEABLE = "\U0010fffd"  # for private use, so no vocabulary has a piece with it
# An allowance for the library's tables and ours, above what either generation was seen to take.
_BYTES_PER_TOKEN = 1000
_SLICE_TOKENS = 1 << 15
_PART_CHARACTERS = 1 << 16
_MANY_CHARACTERS_A_TOKEN = 8
_TOKENS_FROM_A_CUT = 256  # more than cutting a word or a control string in two can add


def _slices(length: int) -> Iterator[slice]:
    """Cuts work that holds the GIL into slices, and offers the GIL to the loop before each."""
    for start in range(0, length, _SLICE_TOKENS):
        if length > _SLICE_TOKENS:
            time.sleep(0)
        yield slice(start, start + _SLICE_TOKENS)


def _ids_of(encoding: Any) -> NDArray[Any]:
    if hasattr(encoding, "ids_dlpack"):
        return np.from_dlpack(encoding.ids_dlpack)
    listed = encoding.ids
    ids = np.empty(len(listed), np.int32)
    for part in _slices(len(listed)):
        ids[part] = array("i", listed[part])
    return ids


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")


class Tokenizer(Sealed):
    """A model's tokenizer, for plain text. It adds nothing, and makes no control tokens."""

    def __init__(
        self,
        file: Path,
        spec: dict[str, Any],
        vocabulary_size: int,
        controls: Collection[str] = (),
        tags: Collection[str] = (),
    ) -> None:
        """`spec` is the content of a tokenizer.json. Added tokens that `controls` lists count as
        special, and added tokens that occur within one of `tags` are the markers."""
        self._vocabulary_size = vocabulary_size
        self._file = file
        with naming_failures(file):
            self._read_decoder(file, spec)
            self._build(spec, controls, tags)
            # 0.23 finds some faults of a file only when it is used.
            self._library.encode("a b", add_special_tokens=False)

    def _read_decoder(self, file: Path, spec: dict[str, Any]) -> None:
        steps = {step["type"]: step for step in steps_of(spec.get("decoder") or None)}
        self._byte_level = "ByteLevel" in steps
        if not self._byte_level and not steps.keys() & {"ByteFallback", "Metaspace"}:
            raise UnsupportedModelError(
                f"{file}: only byte-level and SentencePiece tokenizers are supported, and this "
                f"one decodes with {', '.join(steps) or 'nothing'}"
            )
        prepends = "Metaspace" in steps and steps["Metaspace"].get("prepend_scheme") != "never"
        self._strips_first_space = "Strip" in steps or prepends

    def _build(
        self, spec: dict[str, Any], controls: Collection[str], tags: Collection[str]
    ) -> None:
        added = spec.get("added_tokens") or []
        self._added = {token["id"]: token["content"] for token in added}
        control_ids = {
            token["content"]: token["id"]
            for token in added
            if token["special"] or token["content"] in controls
        }
        marker_ids = {
            content: token
            for token, content in self._added.items()
            if _MARKER.fullmatch(content) and any(content in tag for tag in tags)
        }
        self._markup_ids: dict[str, int] = marker_ids | control_ids
        self._control_set = frozenset(control_ids.values())
        key = secrets.token_hex(8)
        self._aliases = {
            content: f"\ue000{key}{token}\ue001" for content, token in self._markup_ids.items()
        }
        self._control_pattern = _any_of(control_ids)
        self._marker_pattern = _any_of(marker_ids.keys() - control_ids.keys())
        self._markup_pattern = _any_of(self._markup_ids)
        self._almost_controls = tuple(each[:-1] for each in control_ids if each[2:])
        self._shield = f"\ue002{key}\ue003"

        renamed = [
            token | {"content": self._aliases.get(token["content"], token["content"])}
            for token in added
        ]
        spec = spec | {"added_tokens": renamed, "padding": None, "truncation": None}
        library: Any = tokenizers.Tokenizer.from_str(orjson.dumps(spec).decode())
        self._built = library.compile() if hasattr(library, "compile") else library
        # The library numbers added tokens itself, so its ids are mapped back to the model's.
        true_ids = {self._library.token_to_id(token["content"]): token["id"] for token in renamed}
        self._plain_count = len(spec["model"]["vocab"])
        self._true_ids = np.arange(max(self._plain_count, *true_ids, 0) + 1, dtype=np.int32)
        self._true_ids[list(true_ids)] = list(true_ids.values())
        self._token_limit: int = min(
            max(self._plain_count - 1, *self._added, 0) + 1, self._vocabulary_size
        )
        self._memory_bytes = self._token_limit * _BYTES_PER_TOKEN

    @property
    def _library(self) -> Any:
        if (library := self._built) is None:
            raise ClosedError("the model is closed")
        return library

    def _release(self) -> None:
        """Frees all but the added tokens, which is all that a closed session still reads."""
        self._built = None

    async def encode(self, text: str) -> list[int]:
        """The ids of `text`, worked out off the event loop."""
        validate.text("text", text)

        def listed() -> list[int]:
            ids = self._encode(text)
            return [token for part in _slices(len(ids)) for token in ids[part].tolist()]

        return await anyio.to_thread.run_sync(listed, abandon_on_cancel=True)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, with control tokens spelled out."""
        checked = validate.token_ids("ids", ids, self._vocabulary_size)
        text = b"".join(map(self._spelling, checked)).decode(errors="replace")
        return text.removeprefix(" ") if self._strips_first_space else text

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a reply's text, which may be part of a character. A control token
        adds nothing."""
        return self._visible_bytes(validate.integer("token", token, 0, self._vocabulary_size - 1))

    def _aliased(self, pattern: re.Pattern[str], text: str) -> str:
        return pattern.sub(lambda hit: self._aliases[hit[0]], text)

    def _encode(self, text: str) -> TokenArray:
        has_markers = len(self._markup_ids) > len(self._control_set)
        return self._encode_as_is(
            self._aliased(self._marker_pattern, text) if has_markers else text
        )

    def _encode_as_is(self, text: str) -> TokenArray:
        # In 0.23 only the batch calls release the GIL.
        encode = getattr(self._library, "encode_batch_fast", self._library.encode_batch)
        try:
            with naming_failures(self._file):
                (encoding,) = encode([text], add_special_tokens=False)
                ids = self._true_ids[_ids_of(encoding)]
        except ModelFileError as error:
            if len(text) < _PART_CHARACTERS:
                raise
            # A sound file can fail too: 1.x gives up on a run of a million spaces or letters.
            raise ValueError(f"the text cannot be tokenized: {error.__cause__}") from None
        if ids.size and ids.max() >= self._vocabulary_size:
            raise ValueError(f"the text has token {ids.max()}, for which the model has no weights")
        return array("i", ids.tobytes())

    def _encode_more(self, text: str) -> TokenArray:
        """Encodes text that continues other text, without SentencePiece's leading space."""
        if not self._strips_first_space:
            return self._encode(text)
        return self._encode(_UNMERGEABLE + text)[len(self._encode(_UNMERGEABLE)) :]

    def _refuse_if_far_too_long(self, text: str, context_length: int) -> None:
        """Counts a part at a time, since tokenizing takes up to 200 times a text's memory."""
        if len(text) <= max(_PART_CHARACTERS, _MANY_CHARACTERS_A_TOKEN * context_length):
            return
        count = 0
        for start in range(0, len(text), _PART_CHARACTERS):
            count += len(self._encode_markup(text[start : start + _PART_CHARACTERS]))
            count -= _TOKENS_FROM_A_CUT
            if count > context_length:
                raise ContextOverflowError(
                    f"the prompt has more than {count} tokens, and the context holds "
                    f"{context_length}; shorten it",
                    tokens=count,
                    limit=context_length,
                )

    def _shielded(self, text: str, *, markers: bool = True) -> str:
        """Breaks up control strings, so that `_encode_markup` takes them for plain text."""
        pattern = self._markup_pattern if markers else self._control_pattern
        # What follows could complete one: one token may begin as another ends.
        end = self._shield * text.endswith(self._almost_controls)
        return pattern.sub(lambda hit: self._shield.join(hit[0]), text) + end

    def _encode_markup(self, text: str) -> TokenArray:
        aliased = self._aliased(self._markup_pattern, text)
        return self._encode_as_is(aliased.replace(self._shield, ""))

    def _id_of(self, spelling: str) -> int | None:
        if spelling in self._markup_ids:
            return self._markup_ids[spelling]
        found = self._library.token_to_id(spelling)
        return None if found is None else int(self._true_ids[found])

    def _spelling(self, token: int) -> bytes:
        if token in self._added:
            return str(self._added[token]).encode()
        piece: str = (token < self._plain_count and self._library.id_to_token(token)) or ""
        if self._byte_level:
            return piece.translate(_TO_BYTES).encode("latin-1", errors="replace")
        if match := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace(SPACE_MARK, " ").encode()

    def _sample(self) -> list[bytes]:
        """Enough spellings to tell vocabularies apart, since another would shift nearly all."""
        spread = range(self._token_limit - 1, -1, -(self._token_limit // 512 + 1))
        return [*map(self._spelling, [*spread, *sorted(self._control_set)])]

    def _spells_like(self, other: "Tokenizer") -> bool:
        return self._token_limit == other._token_limit and self._sample() == other._sample()

    def _visible_bytes(self, token: int) -> bytes:
        return b"" if token in self._control_set else self._spelling(token)

"""How much a file may ask of the process. docs/limits.md lists the same figures.

Each is several times what the largest real model needs, and is checked before the memory or the
time that it guards is spent.
"""

from dataclasses import dataclass
from pathlib import Path

from moe_sdk._base.errors import ModelFileError, MoeError, SnapshotError


@dataclass(frozen=True, slots=True)
class Limit:
    most: int
    unit: str
    error: type[MoeError] = ModelFileError

    def exceeded(self, file: Path) -> MoeError:
        return self.error(f"{file}: is over the limit of {self.most:,} {self.unit}")

    def check(self, file: Path, amount: int) -> None:
        if amount > self.most:
            raise self.exceeded(file)


class Totals:
    """What the files of one model have used so far, so that more shards do not allow more."""

    def __init__(self) -> None:
        self._used: dict[Limit, int] = {}

    def left(self, limit: Limit) -> int:
        return limit.most - self._used.get(limit, 0)

    def add(self, limit: Limit, file: Path, amount: int) -> None:
        self._used[limit] = self._used.get(limit, 0) + amount
        limit.check(file, self._used[limit])


@dataclass(frozen=True, slots=True)
class JsonLimits:
    size: Limit
    values: Limit
    """Limited apart from the size, since a value of three bytes can take seventy once parsed."""


SHARDS = Limit(4096, "files of weights in a model")
TENSORS = Limit(1 << 20, "tensors in a model")
DIMENSIONS = Limit(8, "dimensions in a tensor")
NAME_LENGTH = Limit(1024, "characters in the name of a tensor or a GGUF key")
HEADERS = JsonLimits(
    Limit(128 << 20, "bytes in a model's headers, or in its index"),
    Limit(8 << 20, "values in a header or an index"),
)

GGUF_KEYS = Limit(1 << 16, "keys in a model's GGUF metadata")
GGUF_ITEMS = Limit(6 << 20, "items in a model's GGUF arrays")
GGUF_NESTING = Limit(4, "levels of GGUF arrays")
GGUF_STRING = Limit(64 << 20, "bytes in a GGUF string")

JSON_NESTING = Limit(256, "levels of nesting in JSON")
SETTINGS = JsonLimits(
    Limit(16 << 20, "bytes in a config or template file"),
    Limit(1 << 20, "values in a config file"),
)

TOKENIZER = JsonLimits(
    Limit(128 << 20, "bytes in a tokenizer file"),
    Limit(8 << 20, "values in a tokenizer file"),
)
VOCABULARY = Limit(1 << 21, "tokens in a vocabulary")
ADDED_TOKENS = Limit(1 << 20, "characters in all added tokens")
TOKENIZER_STEPS = Limit(64, "steps in a normalizer and pre-tokenizer")
TOKENIZER_GROWTH = Limit(64, "times that a tokenizer may lengthen a text")
UNIGRAM_TOKEN = Limit(1024, "characters in a Unigram token")
PIECE_CUTS = Limit(64 << 20, "characters in all cuts of SentencePiece tokens")

SAVED_SESSION = JsonLimits(
    Limit(256 << 20, "bytes of tokens and text in a saved session", SnapshotError),
    Limit(16 << 20, "values in a saved session", SnapshotError),
)

TEMPLATE_LENGTH = Limit(256 << 10, "characters in a chat template")
TEMPLATE_NODES = Limit(1 << 14, "nodes in a chat template's syntax tree")
TEMPLATE_CALLS = Limit(64, "nested calls in a chat template")
TEMPLATE_INTEGER = Limit(64, "bits in a chat template's integers")
# The next three limits hold for an empty chat, and grow with the input.
TEMPLATE_STEPS = Limit(1 << 21, "steps of a chat template")
TEMPLATE_VALUE = Limit(1 << 20, "characters in a chat template's output, or one of its values")
TEMPLATE_HELD = Limit(1 << 23, "characters that a chat template holds at once")

"""What the scheduler may ask of the native core, and the events that answer it.

This module does not import cffi, so a test can stand in for the core. moe.h documents the calls.
No call blocks. The core starts calls in order, and the events of one call end with `Done`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from moe_sdk._base.validate import TokenArray
from moe_sdk._planner.placement import Footprint
from moe_sdk._types.sampling import Sampling

# These mirror moe.h, and a test compares them.
MOST_TOP_LOGPROBS = 32
MOST_DRAFT_TOKENS = 32
QUICK_STEP_TOKENS = 256

StepKind: TypeAlias = Literal["once", "repeat", "long"]


@dataclass(frozen=True, kw_only=True, slots=True)
class DrawRules:
    """Everything that decides which token is drawn from a row of logits."""

    sampling: Sampling
    """Every field is set."""
    reply_position: int
    token_limit: int
    top_logprobs: int | None
    stop_tokens: frozenset[int]
    constraints: object = None
    """What the masks enforce. The core ignores it; it makes rules with other masks unequal."""
    processor: object = None
    """With one, the host draws."""


@dataclass(frozen=True, kw_only=True, slots=True)
class HeadRequest:
    tokens: TokenArray
    count: int
    rules: DrawRules
    least_chance: float = 0
    logits: NDArray[np.float32] | None = None
    """Gets a row for each draft, so that a head can be compared with another implementation."""


HeadEntries: TypeAlias = Sequence[tuple[object, HeadRequest]]
"""Each with a sequence that holds all of its tokens but the last."""


@dataclass(slots=True)
class Draw:
    """A sampled token. The scheduler fills in the last three fields."""

    token: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()
    drafted: bool = False
    proposed: tuple[int, ...] = ()
    """The whole draft, on the first draw of the pass that verified it."""
    seconds: float = 0
    """The time of a decoding pass, on its first draw."""


@dataclass(frozen=True, slots=True)
class Checkpoints:
    """The lengths from which a sequence can go on, besides those at regular intervals."""

    all_from: int = 0
    others: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class StateBytes:
    pages: int = 0
    """A model's spare pages can cover these."""
    other: int = 0

    @property
    def total(self) -> int:
        return self.pages + self.other


@dataclass(kw_only=True, slots=True)
class Growth:
    """How far a sequence may grow; see `moe_growth`."""

    length: int
    shared_length: int
    paged_length: int
    end: int
    whole_length: int
    draft_count: int
    marks: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Outputs:
    """An array that gets a row for each of the last tokens; see `moe_output`."""

    rows: NDArray[np.float32]
    kind: Literal["logits", "hidden", "logprob"] = "logits"
    targets: "TokenArray | None" = None

    def part(self, first: int, end: int) -> "Outputs":
        return Outputs(self.rows[first:end], self.kind, self.targets and self.targets[first:end])


@dataclass(kw_only=True, slots=True)
class Entry:
    """One sequence's part of a step; see `moe_entry`."""

    sequence: object
    first_position: int
    tokens: TokenArray
    drafts: tuple[int, ...]
    length_limit: int
    whole_length: int
    prompt_length: int
    marks: tuple[int, ...]
    rules: DrawRules | None
    masks: Sequence[bytearray]
    outputs: Outputs | None


@dataclass(slots=True)
class Progressed:
    count: int


@dataclass(slots=True)
class Drafted:
    """A draft token that stands, or one that a draft head has drawn."""

    entry: int
    draw: Draw


@dataclass(slots=True)
class Evaluated:
    """The entry's sequence now holds `length` tokens, and `draw` may follow them."""

    entry: int
    length: int
    checkpoints: Checkpoints
    paged_length: int
    draw: Draw | None = None
    seconds: float = 0


@dataclass(slots=True)
class Left:
    """The entry has left its step without running."""

    entry: int
    length: int
    checkpoints: Checkpoints
    paged_length: int


@dataclass(slots=True)
class Failed:
    entry: int | None
    """None if the whole call has failed."""
    error: Exception


@dataclass(slots=True)
class Done:
    pass


Event: TypeAlias = Progressed | Drafted | Evaluated | Left | Failed | Done
EventHandler: TypeAlias = Callable[[Event], None]


class StepControls(Protocol):
    def set_limit(self, entry: int, length_limit: int) -> None: ...

    def set_weight(self, weight: float) -> None: ...

    def finish(self) -> None:
        """Ends the step after its current pass."""


class ModelRunner(Protocol):
    """A loaded model. Its sequences are opaque handles."""

    footprint: Footprint

    @property
    def is_open(self) -> bool: ...

    def create_sequence(self) -> object: ...

    def share(
        self, sequence: object, source: object, length: int, on_event: EventHandler
    ) -> None: ...

    def truncate(self, sequence: object, length: int) -> None: ...

    def release(self, sequence: object) -> None: ...

    def submit(
        self, kind: StepKind, entries: Sequence[Entry], on_event: EventHandler
    ) -> StepControls: ...

    def measure_growth(self, growth: Growth) -> StateBytes: ...

    def spare_page_bytes(self) -> int: ...

    def used_state_bytes(self) -> int: ...

    def compact(self) -> None: ...


class EngineQueue(Protocol):
    """The engine that all the models of a Runtime share."""

    def free_bytes(self) -> int:
        """What is left of the budget. Memory that Expert caches have borrowed counts as free."""

    def after_earlier_calls(self, callback: Callable[[], None]) -> None:
        """Calls back once earlier releases are freed, and earlier steps have their memory."""

    def after_events(self, callback: Callable[[], None]) -> None:
        """For an event handler: calls back once, after all waiting events have been handled."""

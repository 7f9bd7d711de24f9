"""A request to bring a session's state to some tokens, and perhaps to go on drawing from there."""

import itertools
import time
import weakref
from collections import deque
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from moe_sdk._base.signal import Signal
from moe_sdk._base.validate import TokenArray
from moe_sdk._scheduler.sequence import Sequence
from moe_sdk._types.sampling import Sampling

# A job that waits for its reader counts as active for this long.
READER_GRACE_SECONDS = 1.0

turns = itertools.count()


@dataclass(frozen=True, kw_only=True, slots=True)
class DrawRules:
    sampling: Sampling
    """With every field set."""
    reply_position: int
    token_limit: int
    top_logprobs: int | None
    stop_tokens: frozenset[int]
    limits: object = None
    """What a job's guide enforces. It is only compared."""


class Guide(Protocol):
    """Says which tokens a job may draw. It follows the job's tokens, those that ran ahead too."""

    @property
    def is_done(self) -> bool: ...

    def advance(self, tokens: Items[int]) -> None: ...

    def masks(self, drafts: Items[int], deadline: float) -> list[bytearray]:
        """One more than the drafts that are worth a try."""


@dataclass(frozen=True, slots=True)
class Draw:
    token: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()
    drafted: bool = False
    proposed: tuple[int, ...] = ()
    """The draft, on the first draw of the pass that verified it."""
    seconds: float = 0
    """That the pass took, on its first draw, unless it evaluated a prompt."""


@dataclass(eq=False, kw_only=True)
class Tenant:
    """What a session is to the engine, from one job to the next."""

    priority: int = 0
    shares: bool = True
    """Whether it uses the state of others, and they its."""
    sequence: Sequence | None = None
    latest_job: "weakref.ref[Job] | None" = None
    evaluated_tokens: int = 0
    reused_tokens: int = 0

    def active_job(self) -> "Job | None":
        job = self.latest_job and self.latest_job()
        return job if job and job.is_active else None


@dataclass(slots=True)
class PromptMeter:
    """Lets a token of one prompt count as reused only once, however many jobs it takes."""

    length: int
    done: int = 0


@dataclass(eq=False, kw_only=True)
class Job:
    tenant: Tenant
    tokens: TokenArray
    """Grows by each token drawn."""
    prompt: PromptMeter
    reply_position: int = 0
    preamble_length: int = 0
    """How many of the tokens other sessions are likely to start with."""
    rules: DrawRules | None = None
    guide: Guide | None = None
    masks: list[bytearray] = field(default_factory=list)
    """The guide's, for the next pass."""
    logits: NDArray[np.float32] | None = None
    """Filled with the rows of the last tokens."""
    optional: bool = False
    """It fails where another would wait for memory, or take it from an open session."""

    length_limit: int = 0
    """The job runs only while it has at most this many tokens, so 0 pauses it."""
    drafts: tuple[int, ...] = ()
    """To follow the tokens. They are dropped if more than the last token has to be evaluated."""
    draws: deque[Draw] = field(default_factory=deque)
    progress: tuple[int, int] | None = None
    """Tokens of the prompt that are done, and all of them."""
    watched: bool = False
    """Someone follows that progress."""
    ended: bool = False
    error: Exception | None = None
    changed: Signal = field(default_factory=Signal)

    sequence: Sequence | None = None
    """The one that was chosen for it, and holds the first of its tokens."""
    begun: bool = False
    """It has run since its session last lost its state."""
    trusts_others: bool = True
    """False after a checkpoint was not where it should be, until the job has run."""
    frugal: bool = False
    """It keeps no checkpoints for other sessions' sake."""
    _reruns_last: bool = False
    _arrival: int = 0
    _wanted_at: float = 0

    @property
    def runnable(self) -> bool:
        return not self.ended and len(self.tokens) <= self.length_limit

    @property
    def is_active(self) -> bool:
        if self.ended or not self.length_limit:
            return False
        return self.runnable or time.monotonic() < self._wanted_at + READER_GRACE_SECONDS

    @property
    def rank(self) -> tuple[int, int]:
        """When memory is short, the least goes first."""
        return -self.tenant.priority, self._arrival

    @property
    def is_placed(self) -> bool:
        return self.sequence is not None and self.sequence is self.tenant.sequence

    @property
    def position(self) -> int:
        return len(self.sequence.tokens) if self.sequence and self.is_placed else 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.position

    @property
    def is_decoding(self) -> bool:
        return self.is_placed and self.pending == 1

    @property
    def next_drafts(self) -> tuple[int, ...]:
        return self.drafts if self.pending == 1 else ()

    @property
    def _prompt_end(self) -> int:
        """A reply's tokens count as a prompt's if they have to be evaluated a second time."""
        return max(self.prompt.length, len(self.tokens) - 1)

    def work_out_masks(self, guide: Guide, deadline: float) -> None:
        """Cuts the drafts to those that have masks."""
        drafts = self.next_drafts
        if drafts or len(self.masks) != 1:
            self.masks = guide.masks(drafts, deadline)
        if len(self.masks) <= len(drafts):
            self.drafts = drafts[: len(self.masks) - 1]

    def set_limit(self, length_limit: int) -> None:
        if length_limit:
            if not self.is_active:
                self._arrival = next(turns)
            self.tenant.latest_job = weakref.ref(self)
            self._wanted_at = time.monotonic()
        self.length_limit = length_limit

    def place(self, sequence: Sequence, shared: int) -> None:
        """`shared` is how many of the tokens the sequence had before it was cut back."""
        self.sequence = sequence
        # A last token that runs again only for its logits is not counted.
        self._reruns_last = self.pending == 1 and len(self.tokens) in (shared, self.prompt.done)
        covered = self.position + self._reruns_last
        if self.prompt.done < self.prompt.length or covered < self._prompt_end:
            self.show(covered)

    def show(self, done: int) -> None:
        progress = min(done, self._prompt_end), self._prompt_end
        if progress != self.progress:
            self.progress = progress
            if self.watched:
                self.changed.notify()

    def advance(self, first: int, length: int, draws: list[Draw]) -> None:
        """Records that the tokens from `first` to `length` were evaluated."""
        meter = self.prompt
        first += self._reruns_last and first == len(self.tokens) - 1
        self._reruns_last = False
        self.tenant.reused_tokens += max(min(first, meter.length) - meter.done, 0)
        meter.done = max(meter.done, min(length, meter.length))
        if (evaluated := min(length, self._prompt_end) - first) > 0:
            self.tenant.evaluated_tokens += evaluated
            self.show(length)
        self.begun = self.trusts_others = True
        self._wanted_at = time.monotonic()
        if draws and self.rules is not None:
            self.tokens.extend(draw.token for draw in draws)
            self.draws.extend(draws)
            self.drafts, self.masks = (), []
            if self.guide is not None:
                self.guide.advance([draw.token for draw in draws])
                self.guide = None if self.guide.is_done else self.guide
            self.ended |= draws[-1].token in self.rules.stop_tokens
        else:
            self.ended |= length == len(self.tokens)
        self.changed.notify()

    def fail(self, error: Exception) -> None:
        self.ended = True
        self.error = error
        self.changed.notify()

"""A request to evaluate a session's tokens, and perhaps to go on drawing from there.

The owner controls a request through one number, its length limit. Raising the limit lets the
request run ahead of its reader, and 0 pauses it.
"""

import itertools
from collections import deque
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from moe_sdk._base.concurrency import Signal
from moe_sdk._base.validate import TokenArray
from moe_sdk._native.protocol import Draw, DrawRules, Outputs, StateBytes
from moe_sdk._scheduler.sequence import FEW_TOKENS, Sequence

# A reply that nobody has read for this long is idle, and its memory can go to others.
IDLE_AFTER_SECONDS = 1.0

Rank: TypeAlias = tuple[bool, int, int]

_arrivals = itertools.count()


class MaskSource(Protocol):
    """Says which tokens a request may draw. It follows the tokens that ran ahead too."""

    @property
    def is_released(self) -> bool:
        """Its owner must replace it before the request runs again."""

    @property
    def is_done(self) -> bool: ...

    def redraws(self, token: int) -> bool:
        """Whether a drawn token is to be dropped, and another drawn in its place."""

    def advance(self, tokens: Items[int]) -> None: ...

    def masks(self, drafts: Items[int], seconds: float) -> list[bytearray]:
        """One for the next token, and one after each draft that may stand while there is time."""


@dataclass(eq=False, kw_only=True)
class Slot:
    """What the scheduler keeps of a session from one request to the next."""

    priority: int = 0
    shares_prefixes: bool = True
    sequence: Sequence | None = None
    evaluated_tokens: int = 0
    reused_tokens: int = 0


@dataclass(slots=True)
class PromptMeter:
    """Counts a token of one prompt as reused only once, however many requests the prompt takes."""

    length: int
    done: int = 0
    reused: int = 0


@dataclass(eq=False, kw_only=True)
class Request:
    # The owner sets these.
    slot: Slot
    tokens: TokenArray
    """Grows by each token drawn."""
    prompt: PromptMeter
    reply_position: int = 0
    preamble_length: int = 0
    """How many of the tokens other sessions are likely to start with."""
    rules: DrawRules | None = None
    """None if nothing is to be drawn."""
    guide: MaskSource | None = None
    outputs: Outputs | None = None
    optional: bool = False
    """It fails rather than wait for memory or take it from an open session."""
    drafting: bool = False
    """Its reader comes back with a draft after each pass, so it cannot run ahead."""
    drafts: tuple[int, ...] = ()
    """They follow the tokens, and are dropped unless the request is decoding."""
    reports_progress: bool = False
    is_steered: bool = False
    """Its owner draws from its logits and has it `go_on`, so it keeps its memory when it ends."""

    # The owner reads these, and `changed` wakes it.
    draws: deque[Draw] = field(default_factory=deque)
    progress: tuple[int, int] | None = None
    """The prompt's tokens that are done, and all of them."""
    started: bool = False
    """It has run since its session last lost its state."""
    ended: bool = False
    error: Exception | None = None
    pass_seconds: float = 0
    changed: Signal = field(default_factory=Signal)

    # The rest is the scheduler's own.
    length_limit: int = 0
    """It runs only while it has at most this many tokens."""
    sequence: Sequence | None = None
    """The sequence that was chosen for it, which holds a prefix of its tokens."""
    masks: list[bytearray] = field(default_factory=list)
    may_reuse: bool = True
    """False after a checkpoint was not where it should be, until the request has run."""
    has_looked_up: bool = False
    """The disk was asked for its tokens since it last lost its sequence."""
    keeps_marks: bool = True
    """False once memory is too short for checkpoints that only spare later work."""
    reserved: StateBytes = field(default_factory=StateBytes)
    reserved_limit: int = 0
    """The length limit that its reservation covers."""
    overcommitted: bool = False
    """It runs alone on less memory than its worst case."""
    margin_bytes: int = 0
    """Added to its reservation after the core has refused it."""
    drafts_late: bool = False
    """Its last draft came too late for others to wait for the next."""
    idle_at: float = 0
    _arrival: int = 0
    _reruns_last: bool = False
    _evaluated_length: int = 0

    @property
    def is_runnable(self) -> bool:
        return not self.ended and len(self.tokens) <= self.length_limit

    def is_active(self, now: float) -> bool:
        will_go_on = (self.is_steered or not self.ended) and self.length_limit > 0
        return self.is_runnable or (will_go_on and now < self.idle_at)

    @property
    def rank(self) -> Rank:
        """The least gets memory first. An optional request is first, since it never waits long."""
        return not self.optional, -self.slot.priority, self._arrival

    @property
    def is_placed(self) -> bool:
        return self.sequence is not None and self.sequence is self.slot.sequence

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
    def fresh_tokens(self) -> int:
        """How many of the last tokens must run, since no cache holds their outputs."""
        return 1 if self.outputs is None else len(self.outputs.rows)

    @property
    def reusable_tokens(self) -> TokenArray:
        """The tokens up to the first that must run, with that one."""
        end = max(len(self.tokens) - self.fresh_tokens, self._evaluated_length) + 1
        return self.tokens[:end] if end < len(self.tokens) else self.tokens

    @property
    def may_look_up(self) -> bool:
        is_worth_it = self.pending - self.fresh_tokens >= FEW_TOKENS and not self.has_looked_up
        return is_worth_it and self.slot.shares_prefixes and self.may_reuse and not self.optional

    @property
    def next_drafts(self) -> tuple[int, ...]:
        return self.drafts if self.pending == 1 else ()

    @property
    def marks(self) -> tuple[int, ...]:
        """Lengths to keep as checkpoints. The last is where another reply to the prompt starts."""
        if self.sequence is None or not self.keeps_marks:
            return ()
        return self.sequence.preamble_length, self.sequence.branch_length, self.reply_position - 1

    @property
    def _prompt_end(self) -> int:
        """A reply's tokens count as a prompt's if they have to be evaluated a second time."""
        return max(self.prompt.length, len(self.tokens) - self.fresh_tokens)

    def set_limit(self, length_limit: int, now: float) -> None:
        if length_limit and not self.is_active(now):
            self._arrival = next(_arrivals)
        self.length_limit, self.idle_at = length_limit, now + IDLE_AFTER_SECONDS

    def go_on(self, tokens: TokenArray, outputs: Outputs) -> None:
        if tokens[: len(self.tokens)] != self.tokens or len(tokens) - len(outputs.rows) < len(
            self.tokens
        ):
            self.sequence = None  # it holds drafts that were wrong
        self.tokens, self.outputs, self.ended, self._evaluated_length = tokens, outputs, False, 0

    def compute_masks(self, guide: MaskSource, seconds: float) -> None:
        """Cuts the drafts to those that have masks."""
        drafts = self.next_drafts
        if drafts or len(self.masks) != 1:
            self.masks = guide.masks(drafts, seconds)
        if len(self.masks) <= len(drafts):
            self.drafts = drafts[: len(self.masks) - 1]

    def place(self, sequence: Sequence, common: int) -> None:
        """`common` is how many of the tokens the sequence had before it was cut back."""
        self.sequence = sequence
        # A last token that runs again only for its logits is not counted as evaluated.
        self._reruns_last = self.pending == 1 and len(self.tokens) in (common, self.prompt.done)
        covered = self.position + self._reruns_last
        if self.prompt.done < self.prompt.length or covered < self._prompt_end:
            self.show_progress(covered)

    def show_progress(self, done: int) -> None:
        progress = min(done, self._prompt_end), self._prompt_end
        if progress != self.progress:
            self.progress = progress
            if self.reports_progress:
                self.changed.notify()

    def advance(self, first: int, length: int, draws: list[Draw], now: float) -> None:
        """Records that the tokens from `first` to `length` were evaluated."""
        meter = self.prompt
        first += self._reruns_last and first == len(self.tokens) - 1
        self._reruns_last, self._evaluated_length = False, length
        reused = max(min(first, meter.length) - meter.done, 0)
        self.slot.reused_tokens += reused
        meter.reused += reused
        meter.done = max(meter.done, min(length, meter.length))
        if (evaluated := min(length, self._prompt_end) - first) > 0:
            self.slot.evaluated_tokens += evaluated
            self.show_progress(length)
        self.started = self.may_reuse = True
        self.margin_bytes, self.idle_at = 0, now + IDLE_AFTER_SECONDS
        if draws and self.guide is not None and self.guide.redraws(draws[0].token):
            self.drafts, self.masks, self.sequence = (), [], None  # so its last token runs again
        elif draws:
            self.add_draws(draws)
        else:
            self.ended |= length == len(self.tokens)
        self.changed.notify()

    def add_draws(self, draws: list[Draw]) -> None:
        self.tokens.extend(draw.token for draw in draws)
        self.draws.extend(draws)
        self.drafts, self.masks = (), []
        if self.guide is not None:
            self.guide.advance([draw.token for draw in draws])
            self.guide = None if self.guide.is_done else self.guide
        self.ended |= self.rules is not None and draws[-1].token in self.rules.stop_tokens

    def fail(self, error: Exception) -> None:
        self.ended = True
        self.error = error
        self.changed.notify()

"""A request to bring a sequence to some tokens, and perhaps to go on drawing from there."""

from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_sdk._arguments import TokenArray
from moe_sdk._engine.native import ffi
from moe_sdk._engine.signal import Signal
from moe_sdk._sampling import Sampling


@dataclass(frozen=True, kw_only=True, slots=True)
class DrawRules:
    sampling: Sampling
    """With every field set."""
    reply_position: int
    token_limit: int
    top_logprobs: int | None
    stop_tokens: frozenset[int]


@dataclass(frozen=True, slots=True)
class Draw:
    token: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()


@dataclass(eq=False, kw_only=True)
class Sequence:
    """Native state, which is only ever a cache of `tokens`."""

    handle: Any = None
    tokens: TokenArray = field(default_factory=lambda: array("i"))
    priority: int = 0
    evaluated_tokens: int = 0
    reused_tokens: int = 0

    def release(self) -> None:
        if self.handle is not None:
            ffi.release(self.handle)
        self.handle = None
        del self.tokens[:]

    def shared_length(self, tokens: TokenArray) -> int:
        length = min(len(tokens), len(self.tokens))
        ours, theirs = (np.frombuffer(each, np.int32, length) for each in (self.tokens, tokens))
        differences = np.flatnonzero(ours != theirs)
        return int(differences[0]) if differences.size else length


@dataclass(slots=True)
class PromptMeter:
    """Counts each token of one prompt once, as reused or evaluated, however many jobs it takes."""

    length: int
    counted: int | None = None
    reused: int = 0


@dataclass(eq=False, kw_only=True)
class Job:
    sequence: Sequence
    tokens: TokenArray
    """Grows by each token drawn."""
    prompt: PromptMeter
    rules: DrawRules | None = None
    logits: NDArray[np.float32] | None = None
    """Filled with the rows of the last tokens."""

    length_limit: int = 0
    """The job runs only while it has at most this many tokens, so 0 pauses it."""
    position: int | None = None
    """How many of the tokens are evaluated; None until the job's first step."""
    draws: deque[Draw] = field(default_factory=deque)
    ended: bool = False
    error: Exception | None = None
    changed: Signal = field(default_factory=Signal)

    @property
    def runnable(self) -> bool:
        return not self.ended and len(self.tokens) <= self.length_limit

    def resume_position(self) -> int:
        """Where the job goes on. Call it only when no step holds the sequence."""
        if self.position is None:
            cached = self.sequence.shared_length(self.tokens)
            if self.prompt.counted is None:
                self.prompt.counted = self.prompt.reused = min(cached, self.prompt.length)
                self.sequence.reused_tokens += self.prompt.counted
            # Logits are not cached, so the last token always runs.
            self.position = min(cached, len(self.tokens) - 1)
        return self.position

    def _fall_back(self, length: int) -> None:
        """The state had no checkpoint where the job was to start, so more has to be evaluated."""
        del self.sequence.tokens[length:]
        self.position = length
        lost = max(self.prompt.reused - length, 0)
        if self.prompt.counted == self.prompt.reused:
            self.prompt.counted = self.prompt.reused = self.prompt.reused - lost
            self.sequence.reused_tokens -= lost

    def advance(self, length: int, draw: Draw | None) -> None:
        """Records that the sequence now holds `length` of the tokens."""
        if length < self.resume_position():
            self._fall_back(length)
            return
        self.sequence.tokens[self.position :] = self.tokens[self.position : length]
        self.position = length
        counted = self.prompt.counted or 0
        self.prompt.counted = max(counted, min(length, self.prompt.length))
        self.sequence.evaluated_tokens += self.prompt.counted - counted
        if draw is not None and self.rules is not None:
            self.tokens.append(draw.token)
            self.draws.append(draw)
            self.ended |= draw.token in self.rules.stop_tokens
        else:
            self.ended |= length == len(self.tokens)
        self.changed.notify()

    def fail(self, error: Exception) -> None:
        self.ended = True
        self.error = error
        self.changed.notify()

"""Chooses what goes into the next steps. Plain arithmetic, with no model in sight.

A model has two steps in flight at most. The quick one has the replies and the short prompts. The
long one has the other prompts, in chunks as large as the plan allows, because from disk each
chunk reads most of the model. It pauses between its layers for the quick one.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from moe_sdk._native.binding import lib

Lane: TypeAlias = Literal["quick", "long"]

# A step takes about as long as its tokens are many, and every reply in it waits that long.
PROMPT_TOKENS_BESIDE_REPLIES = 64
# Describing more to the core, or finding state for more, would hold the event loop for too long.
MOST_ENTRIES = 64
MOST_PROMPTS_AT_ONCE = 32
MOST_REPLIES_AT_ONCE = MOST_ENTRIES + 16  # some have a draft too long for what is left of a step
# How many times as much of the engine's time a step gets than one of a lower priority.
PRIORITY_WEIGHT = 8


@dataclass(slots=True)
class Room:
    """What is left of the next steps. Jobs ask for their share in the order of their claims."""

    long_tokens: int
    """0 while the long step is in flight."""
    prompt_tokens: int = PROMPT_TOKENS_BESIDE_REPLIES
    quick_tokens: int = lib.MOE_QUICK_STEP_TOKENS
    quick_entries: int = MOST_ENTRIES
    long_entries: int = MOST_ENTRIES

    def lane_for(self, tokens: int, drafts: int = 0) -> Lane | None:
        fits = self.quick_entries and tokens + drafts <= self.quick_tokens
        if fits and (tokens == 1 or tokens <= self.prompt_tokens):
            return "quick"
        return "long" if tokens > 1 and self.long_tokens and self.long_entries else None

    def take(self, lane: Lane, tokens: int, drafts: int = 0) -> int:
        """How many of the tokens the step takes."""
        if lane == "quick":
            self.quick_entries -= 1
            self.quick_tokens -= tokens + drafts
            self.prompt_tokens -= tokens if tokens > 1 else 0
            return tokens
        share = min(tokens, self.long_tokens)
        self.long_entries -= 1
        self.long_tokens -= share
        return share


def long_weight(long_priority: int, quick_priority: int) -> float:
    """The long step's share of time, against 1 for the quick one."""
    if long_priority == quick_priority:
        return 1
    return PRIORITY_WEIGHT if long_priority > quick_priority else 1 / PRIORITY_WEIGHT

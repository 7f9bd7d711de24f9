"""Chooses what goes into the next step. Plain arithmetic, with no model in sight."""

from collections.abc import Sequence
from dataclasses import dataclass

# A step takes about as long as its tokens are many, and every reply in it waits that long.
PROMPT_TOKENS_BESIDE_REPLIES = 64


@dataclass(frozen=True, slots=True)
class Demand:
    tokens: int
    priority: int = 0


def share_step(demands: Sequence[Demand], step_tokens: int) -> list[int]:
    """How many tokens each demand gets. Among equal priorities, the earlier goes first.

    Replies, which need one token, come before prompts. A prompt is held to a short slice while
    a reply of its own priority or higher shares the step.
    """
    shares = [0] * len(demands)
    room, prompt_room = step_tokens, step_tokens
    for index in sorted(
        range(len(demands)), key=lambda i: (-demands[i].priority, demands[i].tokens > 1)
    ):
        if demands[index].tokens == 1:
            shares[index] = min(1, room)
            prompt_room = min(prompt_room, PROMPT_TOKENS_BESIDE_REPLIES)
        else:
            shares[index] = min(demands[index].tokens, room, prompt_room)
            prompt_room -= shares[index]
        room -= shares[index]
    return shares

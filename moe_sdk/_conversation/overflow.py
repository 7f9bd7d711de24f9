"""Chooses the messages that `overflow="drop_oldest"` leaves out of a prompt.

A cut is the index of the first message that is kept after the leading system messages. Moving it
voids the prompt's state, so it stays until it must move, and then moves far.
"""

import bisect
import math
from collections.abc import Callable
from itertools import takewhile

from moe_sdk._text.messages import Message, is_system

# Of the room that older turns could take. Each new token is then evaluated 1 / (1 - this) times.
_KEPT_SHARE = 0.4
# No vocabulary averages so many, so a chat with more need not be rendered to be too long.
_MOST_CHARACTERS_A_TOKEN = 64


def system_messages(messages: list[Message]) -> list[Message]:
    return list(takewhile(is_system, messages))


def prompt_room(context_length: int, max_tokens: int | None) -> int:
    """The longest prompt that leaves room for its reply."""
    if max_tokens is None:
        return context_length - max(context_length // 4, 1)
    is_only_a_bound = max_tokens > context_length * 3 // 4
    return context_length // 2 if is_only_a_bound else context_length - max_tokens


def kept_messages(messages: list[Message], cut: int) -> list[Message]:
    """A cut among an agent's rounds of calls keeps the user's message that began them."""
    system = system_messages(messages)
    if cut <= len(system):
        return messages
    starts = (index for index in range(cut, -1, -1) if messages[index]["role"] == "user")
    start = next(starts, cut)
    return [*system, *messages[start : start + (start < cut)], *messages[cut:]]


def _later_cuts(messages: list[Message], cut: int) -> list[int]:
    """Those at a user's message or after a round of calls, that part no call from its result."""
    first = max(cut, len(system_messages(messages)))
    known = {call.get("id") for each in messages[first:] for call in each.get("tool_calls") or ()}
    cuts, unasked = [], set[str | None]()
    for index in range(len(messages) - 1, first, -1):
        message = messages[index]
        if message["role"] == "tool":
            unasked.add(call_id if (call_id := message.get("tool_call_id")) in known else None)
        elif (calls := message.get("tool_calls")) or message["role"] == "assistant":
            unasked -= {None, *(call.get("id") for call in calls or ())}
        is_round = message["role"] == "assistant" and messages[index - 1]["role"] == "tool"
        if not unasked and (message["role"] == "user" or is_round):
            cuts.append(index)
    return cuts[::-1]


def choose_cut(
    messages: list[Message], cut: int, room: int, count: Callable[[list[Message]], float]
) -> int:
    """`count` gives the tokens of a prompt. The latest turn is kept, even if it does not fit."""

    def size(at: int) -> float:
        kept = kept_messages(messages, at)
        characters = sum(len(each.get("content") or "") + 1 for each in kept)
        return math.inf if characters > _MOST_CHARACTERS_A_TOKEN * room else count(kept)

    def first_within(tokens: float) -> int:
        return bisect.bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda at: size(at) <= tokens)

    if (whole := size(cut)) <= room or not (cuts := _later_cuts(messages, cut)):
        return cut
    least = size(cuts[-1])
    far = first_within(least + _KEPT_SHARE * (room - least) if least < room else 0)
    if cut or whole - least <= room:
        return cuts[far]
    # The chat came whole, as a client's does with each request. The roundest of the cuts that will
    # do is the one that its last request got too, for many turns on end.
    return cuts[max(range(first_within(room), far + 1), key=lambda at: (at + 1) & -(at + 1))]

"""Lets a prompt wait for another that is about to evaluate the same tokens.

A leader is a prompt that is queued or running. A follower leads nobody, so there are no cycles.
"""

from moe_sdk._scheduler.request import Request
from moe_sdk._scheduler.sequence import FEW_TOKENS, Match, PrefixIndex
from moe_sdk._types.tokens import common_prefix_length


class Followers:
    def __init__(self) -> None:
        self._leaders = PrefixIndex[Request]()
        self._leader_of: dict[Request, Request] = {}
        # For each leader, its followers and how many tokens each has in common with it.
        self._followers_of: dict[Request, dict[Request, int]] = {}

    def __contains__(self, request: Request) -> bool:
        return request in self._leader_of

    def find_leader(self, request: Request) -> tuple[Request, int] | None:
        """A leader that spares the request enough, and how many tokens they have in common."""
        if not (request.slot.shares_prefixes and request.may_reuse):
            return None
        tokens = request.reusable_tokens
        own = Match.of(request.slot.sequence, tokens).usable
        for side in self._leaders.neighbours(tokens):
            leader = next((each for each in side if self._may_lead(each, request)), None)
            if leader is None:
                continue
            common = min(common_prefix_length(tokens, leader.tokens), len(tokens) - 1)
            first = max(leader.position, own)
            # From disk, waiting for another step costs a reading of the model.
            if common - first >= max(1, min(FEW_TOKENS, (len(tokens) - first) // 2)):
                return leader, common
        return None

    def follow(self, request: Request, leader: Request, common: int) -> None:
        request.sequence = None  # it will find a better one
        self._leader_of[request] = leader
        self._followers_of.setdefault(leader, {})[request] = common
        self._wait(request, leader, common)

    def _may_lead(self, leader: Request, request: Request) -> bool:
        is_going = leader is not request and leader.is_runnable and leader.is_placed
        return is_going and leader.slot.priority >= request.slot.priority

    def _wait(self, follower: Request, leader: Request, common: int) -> None:
        follower.show_progress(leader.position)
        if leader.sequence and not leader.position < leader.sequence.branch_length <= common:
            leader.sequence.branch_length = common

    def lead(self, leader: Request) -> list[Request]:
        """For a prompt that was queued or has advanced. Returns the followers that can go on."""
        if leader.pending <= 1 or not leader.slot.shares_prefixes:
            return self.forget(leader)
        self._leaders.update(leader)
        freed = []
        for follower, common in list(self._followers_of.get(leader, {}).items()):
            if leader.position < common:
                self._wait(follower, leader, common)
            else:
                self.forget(follower)
                freed.append(follower)
        return freed

    def forget(self, request: Request) -> list[Request]:
        """The request no longer leads or follows. Returns those that followed it."""
        if (leader := self._leader_of.pop(request, None)) is not None:
            del self._followers_of[leader][request]
        self._leaders.remove(request)
        freed = list(self._followers_of.pop(request, ()))
        for follower in freed:
            del self._leader_of[follower]
        return freed

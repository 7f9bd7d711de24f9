"""Divides a budget among weights, Experts, scratch and sequence state. Plain arithmetic."""

from collections.abc import Mapping
from dataclasses import dataclass

from moe_sdk._base.errors import MemoryBudgetError
from moe_sdk._types.load_options import ExpertMode

STEP_TOKEN_CHOICES = (512, 1024, 2048, 4096)
# Each step of a prompt reads nearly every Expert, so longer steps are worth this share of the
# memory that is left.
_SHARE_FOR_LONGER_STEPS = 1 / 32
# A core takes about as long to multiply a weight by one token as memory takes to deliver it. With
# this many tokens for each Expert and thread, reading them from RAM is a small part of a step.
_TOKENS_PER_EXPERT_AND_THREAD = 4
# "auto" holds every Expert only if that leaves room for this much context.
_AMPLE_TOKENS = 8192


def format_size(size_bytes: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size_bytes >= 1 << power:
            return f"{size_bytes / (1 << power):.2f} {unit}"
    return f"{size_bytes} B"


@dataclass(frozen=True, kw_only=True, slots=True)
class Footprint:
    """What the core will allocate for a program, by its own measure. moe.h explains the fields."""

    dense_bytes: int
    expert_bytes: int
    dense_file_bytes: int
    expert_file_bytes: int
    least_cache_bytes: int
    full_cache_bytes: int
    cache_scratch_bytes: int
    page_bytes: int
    sequence_bytes: int
    step_page_bytes: int
    bare_page_bytes: int
    snapshot_bytes: int
    window_tokens: int
    page_tokens: int
    checkpoint_tokens: int
    expert_count: int
    scratch_bytes: Mapping[int, int]
    """The scratch memory for each of STEP_TOKEN_CHOICES."""

    def state_bytes(self, tokens: int, step_tokens: int = STEP_TOKEN_CHOICES[0]) -> int:
        """The most state that one sequence of this length holds."""
        pages = -(-tokens // self.page_tokens)
        step_pages = step_tokens // self.page_tokens
        return self.sequence_bytes + pages * self.page_bytes + step_pages * self.step_page_bytes


@dataclass(frozen=True, kw_only=True, slots=True)
class PlacementOptions:
    experts: ExpertMode
    cache_bytes: int | None
    context_length: int | None
    longest_context: int
    host_bytes: int
    threads: int
    sparsity: float
    """A layer's Experts, over those that a token uses."""
    streams_experts: bool = False
    """Whether each step of a prompt uploads its Experts to a device."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Placement:
    on_demand: bool
    step_tokens: int
    scratch_bytes: int
    own_cache_bytes: int
    """The part of the cache that sequence state cannot take. 0 without a cache."""
    cache_bytes: int
    """The size of the cache while no sequence holds state."""
    context_length: int
    least_budget_bytes: int
    spare_bytes: int
    """What devices could take of the budget, and still leave a useful context."""


def _own_cache_bytes(footprint: Footprint, wanted_bytes: int | None) -> int:
    least = footprint.least_cache_bytes
    if wanted_bytes is not None and wanted_bytes < least:
        raise MemoryBudgetError(
            f"expert_cache is {format_size(wanted_bytes)}, and the largest Expert needs at least "
            f"{least} bytes ({format_size(least)})"
        )
    return min(wanted_bytes or least, footprint.full_cache_bytes)


def place(footprint: Footprint, options: PlacementOptions, budget_bytes: int) -> Placement:
    """If the budget is too small, this gives the placement for the least budget that works."""
    shortest = min(footprint.scratch_bytes)
    shared_bytes = footprint.dense_bytes + options.host_bytes + footprint.scratch_bytes[shortest]
    own_cache_bytes = _own_cache_bytes(footprint, options.cache_bytes)
    eager_bytes = shared_bytes + footprint.expert_bytes
    cached_bytes = shared_bytes + footprint.cache_scratch_bytes + own_cache_bytes
    least_state_bytes = footprint.state_bytes(options.context_length or 1)
    ample = options.context_length or min(options.longest_context, _AMPLE_TOKENS)

    if options.experts == "eager" or not footprint.expert_bytes:
        on_demand, least_bytes = False, eager_bytes
    elif options.experts == "on_demand" or 0 < (options.cache_bytes or 0) < footprint.expert_bytes:
        on_demand, least_bytes = True, cached_bytes
    else:
        cramped = eager_bytes + footprint.state_bytes(ample) > budget_bytes
        on_demand = cramped and cached_bytes < eager_bytes
        least_bytes = min(eager_bytes, cached_bytes)
    least_bytes += least_state_bytes
    spare_bytes = max(budget_bytes, least_bytes) - (cached_bytes if on_demand else eager_bytes)

    def cache_bytes(spare_bytes: int) -> int:
        borrowed = spare_bytes if options.cache_bytes is None else 0
        return min(own_cache_bytes + borrowed, footprint.full_cache_bytes)

    def extra_bytes(step_tokens: int) -> int:
        return footprint.scratch_bytes[step_tokens] - footprint.scratch_bytes[shortest]

    def extra_state_bytes(step_tokens: int) -> int:
        return footprint.state_bytes(0, step_tokens) - footprint.state_bytes(0)

    useful_tokens: float = options.context_length or options.longest_context
    reads_disk = on_demand and cache_bytes(spare_bytes) < footprint.full_cache_bytes
    if not (reads_disk or options.streams_experts):
        enough = _TOKENS_PER_EXPERT_AND_THREAD * options.threads * options.sparsity
        useful_tokens = min(useful_tokens, 1.5 * enough)  # which picks the nearest choice
    allowed_bytes = max(0, spare_bytes - least_state_bytes) * _SHARE_FOR_LONGER_STEPS
    step_tokens = max(
        tokens
        for tokens in footprint.scratch_bytes
        if extra_bytes(tokens) + extra_state_bytes(tokens) <= allowed_bytes
        and tokens <= max(shortest, useful_tokens)
    )
    spare_bytes -= extra_bytes(step_tokens)
    room_bytes = spare_bytes - footprint.state_bytes(0, step_tokens)
    tokens_that_fit = room_bytes // footprint.page_bytes * footprint.page_tokens
    return Placement(
        on_demand=on_demand,
        step_tokens=step_tokens,
        scratch_bytes=footprint.scratch_bytes[step_tokens]
        + (footprint.cache_scratch_bytes if on_demand else 0),
        own_cache_bytes=own_cache_bytes if on_demand else 0,
        cache_bytes=cache_bytes(spare_bytes) if on_demand else 0,
        context_length=options.context_length or min(options.longest_context, tokens_that_fit),
        least_budget_bytes=least_bytes,
        spare_bytes=max(
            spare_bytes - footprint.state_bytes(ample, step_tokens),
            (spare_bytes - footprint.state_bytes(options.context_length or 1, step_tokens)) // 2,
        ),
    )

"""Decides, before any weight is read, whether a model fits and how much context it gets."""

from collections import Counter
from dataclasses import dataclass

from moe_sdk._compiler.binding import Program
from moe_sdk._errors import MemoryBudgetError
from moe_sdk.ir import Mixture


def format_size(size_bytes: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size_bytes >= 1 << power:
            return f"{size_bytes / (1 << power):.2f} {unit}"
    return f"{size_bytes} B"


@dataclass(frozen=True, kw_only=True, slots=True)
class Footprint:
    """What the core will allocate for a program, by its own measure."""

    dense_bytes: int
    expert_bytes: int
    scratch_bytes: int
    file_bytes: int
    page_bytes: int
    page_tokens: int


@dataclass(frozen=True, kw_only=True, slots=True)
class Plan:
    """What a model is, where it runs and what it takes. `str(plan)` is a readable table."""

    family: str
    layers: int
    experts_per_layer: int
    experts_per_token: int
    vocabulary_size: int
    formats: tuple[str, ...]
    """How the weights are stored, from the most bytes to the fewest."""
    backend: str
    isa: str
    threads: int
    kv_dtype: str
    context_length: int
    """The most tokens that a session can hold, prompt and reply together."""
    dense_bytes: int
    expert_bytes: int
    scratch_bytes: int
    tokenizer_bytes: int
    """An estimate, since the tokenizer's library does not report its memory."""
    state_bytes_per_token: int
    budget_bytes: int
    """What was left of the Runtime's `memory` for this model."""

    def __str__(self) -> str:
        experts = f", {self.experts_per_token} of {self.experts_per_layer} Experts a token"
        rows = {
            "model": f"{self.family}, {self.layers} layers{experts * bool(self.experts_per_layer)}",
            "formats": ", ".join(self.formats),
            "runs on": f"{self.backend}, {self.isa} kernels, {self.threads} threads",
            "context": f"{self.context_length} tokens",
            "dense weights": format_size(self.dense_bytes),
            "Experts": format_size(self.expert_bytes),
            "scratch": format_size(self.scratch_bytes),
            "tokenizer": format_size(self.tokenizer_bytes),
            "state": f"{format_size(self.state_bytes_per_token)} a token ({self.kv_dtype})",
            "budget": format_size(self.budget_bytes),
        }
        return "\n".join(f"{name:<15}{value}" for name, value in rows.items())


@dataclass(frozen=True, kw_only=True, slots=True)
class Resources:
    isa: str
    threads: int
    budget_bytes: int


def make_plan(
    program: Program,
    footprint: Footprint,
    resources: Resources,
    *,
    tokenizer_bytes: int,
    kv_dtype: str,
    context_length: int | None,
) -> Plan:
    """Without a `context_length`, takes the model's own or as much of it as fits."""
    model = program.model
    if context_length is not None and context_length > model.context_length:
        raise ValueError(
            f"context_length is {context_length}, but the model was made for at most "
            f"{model.context_length} tokens"
        )
    fixed_bytes = (
        footprint.dense_bytes + footprint.expert_bytes + footprint.scratch_bytes + tokenizer_bytes
    )
    least_tokens = context_length or min(footprint.page_tokens, model.context_length)
    least_bytes = fixed_bytes + -(-least_tokens // footprint.page_tokens) * footprint.page_bytes
    if least_bytes > resources.budget_bytes:
        raise MemoryBudgetError(
            f"{program.config_file}: the model needs at least {least_bytes} bytes "
            f"({format_size(least_bytes)}) for a context of {least_tokens} tokens, and the budget "
            f"has {format_size(resources.budget_bytes)}; raise memory=, or choose a smaller "
            "quantization or context_length"
        )
    pages = (resources.budget_bytes - fixed_bytes) // footprint.page_bytes

    format_bytes: Counter[str] = Counter()
    for tensor in program.tensors.values():
        format_bytes[tensor.format.name] += tensor.size_bytes
    blocks = [layer.feed_forward for layer in model.layers]
    mixtures = [block for block in blocks if isinstance(block, Mixture)]
    return Plan(
        family=model.family,
        layers=len(model.layers),
        experts_per_layer=max((len(mixture.experts) for mixture in mixtures), default=0),
        experts_per_token=max((mixture.top_k for mixture in mixtures), default=0),
        vocabulary_size=model.vocabulary_size,
        formats=tuple(name for name, _ in format_bytes.most_common()),
        backend="cpu",
        isa=resources.isa,
        threads=resources.threads,
        kv_dtype=kv_dtype,
        context_length=context_length or min(model.context_length, pages * footprint.page_tokens),
        dense_bytes=footprint.dense_bytes,
        expert_bytes=footprint.expert_bytes,
        scratch_bytes=footprint.scratch_bytes,
        tokenizer_bytes=tokenizer_bytes,
        state_bytes_per_token=footprint.page_bytes // footprint.page_tokens,
        budget_bytes=resources.budget_bytes,
    )

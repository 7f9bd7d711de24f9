"""What a model is and what it will take, known before any weight is read."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal

from moe_sdk._base.hardware import Hardware
from moe_sdk._compiler.binding import Program
from moe_sdk._planner.devices import DeviceKind, Offload, Part, Share, Sizes
from moe_sdk._planner.placement import Footprint, Placement, format_size
from moe_sdk._types.load_options import CachePolicy, IoMode, LoadOptions
from moe_sdk.ir import DraftHead, EagleHead, MtpHead

_PART_NAMES = {
    Part.PROJECTIONS: "projections",
    Part.ATTENTION: "attention",
    Part.RECURRENCE: "recurrences",
    Part.FEED_FORWARD: "feed-forwards",
    Part.EXPERTS: "Experts",
    Part.HEAD: "head",
}
_STREAMED = "streamed Experts"


@dataclass(frozen=True, kw_only=True, slots=True)
class DevicePlan:
    """One entry of `Plan.devices`."""

    index: int
    """The device's index, as `devices=` takes it."""
    name: str
    kind: DeviceKind
    layers: tuple[int, ...]
    decode_parts: tuple[str, ...]
    """What the device runs in a step of up to 8 tokens: any of "projections", "attention",
    "recurrences" (delta nets and Mamba-2), "feed-forwards" (dense ones, and shared Experts),
    "Experts" and "head"."""
    prefill_parts: tuple[str, ...]
    """What the device runs in larger steps. "streamed Experts" may be among them."""
    dense_bytes: int
    scratch_bytes: int
    kv_bytes: int
    """For KV pages and recurrent state."""
    kv_tokens: int
    """If a step's sessions hold more than this between them, the rest is uploaded each time."""
    expert_cache_bytes: int
    host_bytes: int
    """What the device takes of the Runtime's `memory`."""

    def _work(self) -> str:
        parts = defaultdict(list)
        for name in (*_PART_NAMES.values(), _STREAMED):
            if name in self.decode_parts:
                parts["" if name in self.prefill_parts else " in decode"].append(name)
            elif name in self.prefill_parts:
                parts[" in prefill"].append(name)
        work = "; ".join(", ".join(names) + when for when, names in parts.items())
        return f"layers {self.layers[0]} to {self.layers[-1]}: {work}" if self.layers else work

    def __str__(self) -> str:
        sizes = {
            "dense": self.dense_bytes,
            "Expert cache": self.expert_cache_bytes,
            f"KV for {self.kv_tokens} tokens": self.kv_bytes,
            "scratch": self.scratch_bytes,
        }
        memory = ", ".join(f"{format_size(size)} {name}" for name, size in sizes.items() if size)
        host = f"{format_size(self.host_bytes)} of the budget"
        return f"{self.name}, {self.kind}\n{self._work()}\n{memory}; {host}"


def _device_plan(share: Share, page_tokens: int) -> DevicePlan:
    def parts(size: Sizes) -> tuple[str, ...]:
        return tuple(name for part, name in _PART_NAMES.items() if size & share.parts.get(part, 0))

    return DevicePlan(
        index=share.device.index,
        name=share.device.name,
        kind=share.device.kind,
        layers=tuple(share.layers),
        decode_parts=parts(Sizes.FEW),
        prefill_parts=parts(Sizes.MANY) + (_STREAMED,) * bool(share.streamed_tokens),
        dense_bytes=share.weight_bytes,
        scratch_bytes=share.scratch_bytes,
        kv_bytes=share.state_bytes,
        kv_tokens=(share.pages or share.window_pages) * page_tokens,
        expert_cache_bytes=share.cache_bytes,
        host_bytes=share.host_bytes,
    )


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
    sidecar: str | None
    """The file that the Experts come from, if it is not the checkpoint."""
    draft_head: Literal["mtp", "block", "eagle"] | None
    """The kind of draft head that is loaded. Its weights count among the model's."""
    draft_heads_seen: tuple[str, ...] = ()
    """The heads' files in the model's folder or repository. `draft_head` takes these names."""
    hardware: Hardware = field(compare=False)
    backend: Literal["cpu", "vulkan"]
    """It is "vulkan" if any part runs on a device."""
    devices: tuple[DevicePlan, ...]
    device_notes: tuple[str, ...]
    """What does not run on a device, and why."""
    isa: str
    threads: int
    kv_dtype: str
    context_length: int
    """The most tokens that a session can hold, prompt and reply together."""
    step_tokens: int
    """Prompts are evaluated in chunks of this many tokens at most."""
    experts: Literal["eager", "on_demand"]
    cache_policy: CachePolicy
    io: IoMode
    """Once the model is loaded, the mode in effect."""
    dense_bytes: int
    expert_bytes: int
    """The size of all Experts, whether or not they are in memory."""
    expert_cache_bytes: int
    """0 when eager. Unless its size was given, sequence state takes from it as sessions grow."""
    scratch_bytes: int
    tokenizer_bytes: int
    """An estimate, which includes the grammar tables if `structured_output` is set."""
    state_bytes_per_token: int
    state_bytes_per_session: int
    """The most that a session needs besides, for windows and recurrent state."""
    checkpoint_tokens: int
    """The most tokens that are evaluated again to go back; 0 without windows or recurrent state."""
    budget_bytes: int
    """What was left of the Runtime's `memory` for this model."""
    least_budget_bytes: int
    """The smallest budget with which the same keywords work."""
    fits: bool
    """If false, the other fields describe the plan for `least_budget_bytes`."""

    def _residency(self) -> str:
        if self.experts == "eager":
            return f"{format_size(self.expert_bytes)}, all in memory"
        share = min(1, self.expert_cache_bytes / self.expert_bytes)
        return (
            f"{format_size(self.expert_bytes)}, "
            f"on demand: {format_size(self.expert_cache_bytes)} of cache ({share:.0%}), "
            f"{self.cache_policy} policy, io {self.io}"
        )

    def __str__(self) -> str:
        experts = f", {self.experts_per_token} of {self.experts_per_layer} Experts a token"
        verdict = "fits" if self.fits else "TOO SMALL"
        least = f"{format_size(self.least_budget_bytes)} ({self.least_budget_bytes} bytes)"
        state = f"{format_size(self.state_bytes_per_token)} a token ({self.kv_dtype})"
        if self.state_bytes_per_session:
            state += f", and up to {format_size(self.state_bytes_per_session)} a session"
        rows = [
            (
                "model",
                f"{self.family}, {self.layers} layers{experts * bool(self.experts_per_layer)}",
            ),
            ("formats", ", ".join(self.formats)),
            ("sidecar", self.sidecar),
            ("draft head", self.draft_head),
            ("heads beside", "\n".join(self.draft_heads_seen)),
            ("hardware", str(self.hardware)),
            ("runs on", f"{self.backend}, {self.isa} kernels, {self.threads} threads"),
            *((f"device {device.index}", str(device)) for device in self.devices),
            ("device notes", "\n".join(self.device_notes)),
            ("context", f"{self.context_length} tokens, in steps of up to {self.step_tokens}"),
            ("dense weights", format_size(self.dense_bytes)),
            ("Experts", self._residency() if self.expert_bytes else None),
            ("scratch", format_size(self.scratch_bytes)),
            ("tokenizer", format_size(self.tokenizer_bytes)),
            ("state", state),
            ("budget", f"{format_size(self.budget_bytes)}: {verdict}; the least is {least}"),
        ]
        return "\n".join(
            f"{name:<15}{value}".replace("\n", "\n" + " " * 15) for name, value in rows if value
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class Resources:
    hardware: Hardware
    isa: str
    threads: int
    budget_bytes: int
    offload: Offload


def _head_kind(head: DraftHead | None) -> Literal["mtp", "block", "eagle"] | None:
    if isinstance(head, MtpHead):
        return "mtp"
    return None if head is None else "eagle" if isinstance(head, EagleHead) else "block"


def make_plan(
    program: Program,
    footprint: Footprint,
    placement: Placement,
    resources: Resources,
    options: LoadOptions,
    *,
    tokenizer_bytes: int,
) -> Plan:
    format_bytes: Counter[str] = Counter()
    for tensor in program.tensors.values():
        format_bytes[tensor.format.name] += tensor.size_bytes
    del format_bytes["I32"], format_bytes["I64"]  # tables, not weights
    model, mixtures = program.model, program.mixtures().values()
    return Plan(
        family=model.family,
        layers=len(model.layers),
        experts_per_layer=max((len(mixture.experts) for mixture in mixtures), default=0),
        experts_per_token=max((mixture.top_k for mixture in mixtures), default=0),
        vocabulary_size=model.vocabulary_size,
        formats=tuple(name for name, _ in format_bytes.most_common()),
        sidecar=None if program.sidecar is None else str(program.sidecar),
        draft_head=_head_kind(model.draft_head),
        hardware=resources.hardware,
        backend="vulkan" if resources.offload.shares else "cpu",
        devices=tuple(
            _device_plan(share, footprint.page_tokens) for share in resources.offload.shares
        ),
        device_notes=tuple(resources.offload.notes),
        isa=resources.isa,
        threads=resources.threads,
        kv_dtype=options.kv_dtype,
        context_length=placement.context_length,
        step_tokens=placement.step_tokens,
        experts="on_demand" if placement.on_demand else "eager",
        cache_policy=options.cache_policy,
        io=options.io,
        dense_bytes=footprint.dense_bytes,
        expert_bytes=footprint.expert_bytes,
        expert_cache_bytes=placement.cache_bytes,
        scratch_bytes=placement.scratch_bytes,
        tokenizer_bytes=tokenizer_bytes,
        state_bytes_per_token=footprint.page_bytes // footprint.page_tokens,
        state_bytes_per_session=footprint.state_bytes(0, placement.step_tokens),
        checkpoint_tokens=footprint.checkpoint_tokens,
        budget_bytes=resources.budget_bytes,
        least_budget_bytes=placement.least_budget_bytes,
        fits=placement.least_budget_bytes <= resources.budget_bytes,
    )

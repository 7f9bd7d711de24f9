"""One native step: turns jobs into its entries, and its events into their progress."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Protocol, TypeAlias

from moe_sdk._base.errors import ClosedError
from moe_sdk._native.binding import create, error_from, ffi, lib
from moe_sdk._native.model import NativeModel
from moe_sdk._scheduler.request import Draw, DrawRules, Job
from moe_sdk._scheduler.sequence import Sequence
from moe_sdk._types.sampling import Sampling

Kind: TypeAlias = Literal["once", "repeat", "long"]

_KINDS = {"once": lib.MOE_STEP_ONCE, "repeat": lib.MOE_STEP_REPEAT, "long": lib.MOE_STEP_LONG}
_SAMPLING_FIELDS = [field.name for field in dataclasses.fields(Sampling)]
MOST_TOP_LOGPROBS: int = lib.MOE_MAX_TOP_LOGPROBS
MOST_DRAFT_TOKENS: int = lib.MOE_MAX_DRAFT_TOKENS


def sampling_fields(rules: DrawRules) -> dict[str, Any]:
    sampling = rules.sampling
    fields = {name: getattr(sampling, name) for name in _SAMPLING_FIELDS}
    biases = list(fields.pop("logit_bias").items())
    return fields | {
        "seed": fields["seed"] % 2**64,
        "reply_position": rules.reply_position,
        "token_limit": rules.token_limit,
        "top_logprobs": -1 if rules.top_logprobs is None else rules.top_logprobs,
        "biases": ffi.new("moe_bias[]", biases),
        "bias_count": len(biases),
        "stop_tokens": ffi.new("int32_t[]", list(rules.stop_tokens)),
        "stop_count": len(rules.stop_tokens),
    }


def _entry(job: Job, sequence: Sequence, count: int, keep: list[Any]) -> dict[str, Any]:
    """`keep` gets what the entry's pointers lead to, which must live until it is submitted."""
    first = job.position
    end = first + count
    tokens = job.tokens[first:end]
    tokens.extend(job.next_drafts)
    entry = {
        "sequence": sequence.handle,
        "first_position": first,
        "tokens": ffi.from_buffer("int32_t[]", tokens),
        "token_count": len(tokens),
        "draft_count": len(job.next_drafts),
        "length_limit": job.length_limit,
        "whole_length": len(job.tokens),
        "prompt_length": job.reply_position,
    }
    if not job.frugal:
        # The last is where another reply to the same prompt starts.
        entry["marks"] = (sequence.preamble_length, sequence.branch_length, job.reply_position - 1)
    if job.rules is not None and end == len(job.tokens):
        keep.append(sampling_fields(job.rules))
        entry["sampling"] = ffi.new("moe_sampling *", keep[-1])
        if job.masks:
            entry["masks"] = ffi.from_buffer("uint32_t[]", b"".join(job.masks))
    if job.logits is not None:
        start = len(job.tokens) - len(job.logits)
        if len(rows := job.logits[max(first - start, 0) : max(end - start, 0)]):
            entry |= {"logits": ffi.from_buffer("float[]", rows), "logit_rows": len(rows)}
    return entry


def _draw(event: Any, rules: DrawRules | None) -> Draw | None:
    if rules is None or event.chosen.token < 0:
        return None
    if rules.top_logprobs is None:
        return Draw(event.chosen.token)
    top = tuple((choice.token, choice.logprob) for choice in event.top[0 : event.top_count])
    return Draw(event.chosen.token, event.chosen.logprob, top)


class Listener(Protocol):
    def on_advance(self, job: Job) -> None: ...

    def on_leave(self, job: Job, error: Exception | None) -> None:
        """The job is out of the step, and has not run."""

    def on_done(self, step: "Step") -> None: ...


class Step:
    def __init__(
        self, model: NativeModel, kind: Kind, work: Mapping[Job, int], listener: Listener
    ) -> None:
        """`work` says how many tokens of each job. They must have been placed."""
        self._members = [(job, job.sequence) for job in work if job.sequence]
        self._entries = {job: index for index, (job, _) in enumerate(self._members)}
        self._drafts = {job: job.drafts for job in work}
        self._proposed = {job: job.next_drafts for job in work}
        self._accepted: list[Draw] = []
        self._listener = listener
        self.priority = max(job.tenant.priority for job in work)
        keep: list[Any] = []
        entries = [_entry(job, sequence, work[job], keep) for job, sequence in self._members]

        def submit(ticket: int) -> None:
            arguments = (ffi.new("moe_entry[]", entries), len(entries), _KINDS[kind], ticket)
            self._handle = create("step", lib.moe_step_submit, model.handle, *arguments)

        model.start(submit, self._on_event)
        for _, sequence in self._members:
            sequence.busy = True

    def __contains__(self, job: Job) -> bool:
        return job in self._entries

    def __iter__(self) -> Iterator[Job]:
        return iter(self._entries)

    @property
    def holds_released_state(self) -> bool:
        return any(self._members[index][1].handle is None for index in self._entries.values())

    def update_limit(self, job: Job) -> None:
        is_current = job.drafts is self._drafts[job]
        lib.moe_step_limit(self._handle, self._entries[job], job.length_limit if is_current else 0)
        if not is_current:
            self.finish()  # new drafts need a new entry

    def weigh(self, weight: float) -> None:
        lib.moe_step_weigh(self._handle, weight)

    def finish(self) -> None:
        lib.moe_step_finish(self._handle)

    def _draws(self, job: Job, event: Any, first: int) -> list[Draw]:
        if (last := _draw(event, job.rules)) is None:
            return []
        draws, proposed = [*self._accepted, last], self._proposed[job]
        self._accepted, self._proposed[job], self._drafts[job] = [], (), ()
        for index, (draw, token) in enumerate(zip(draws, proposed, strict=False)):
            draws[index] = dataclasses.replace(draw, drafted=draw.token == token)
        if event.count == first + len(draws):
            draws[0] = dataclasses.replace(draws[0], proposed=proposed, seconds=event.seconds)
        return draws

    def _on_event(self, event: Any) -> None:
        if event is None or event.kind == lib.MOE_EVENT_DONE:
            for job, index in self._entries.items():
                self._members[index][1].busy = False
                if event is None:
                    job.fail(ClosedError("the Runtime was closed"))
            self._listener.on_done(self)
            return
        job, sequence = self._members[event.entry]
        first = len(sequence.tokens)
        if event.kind == lib.MOE_EVENT_DRAFTED:
            self._accepted.append(_draw(event, job.rules) or Draw(event.chosen.token))
            return
        if event.kind == lib.MOE_EVENT_EVALUATED:
            job.advance(first, event.count, self._draws(job, event, first))
            sequence.record(event, job.tokens)
            self._listener.on_advance(job)
            return
        del self._entries[job]
        sequence.busy, job.sequence = False, None
        if event.kind == lib.MOE_EVENT_FAILED:
            self._listener.on_leave(job, error_from(event.status, event.message))
            return
        if event.count <= first:  # else it left before it was even cut back
            sequence.record(event, job.tokens)
            job.trusts_others &= event.count == first
        self._listener.on_leave(job, None)

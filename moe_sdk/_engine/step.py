"""One native step: turns jobs into its entries, and its events into their progress."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from moe_sdk._engine.core import Core
from moe_sdk._engine.job import Draw, DrawRules, Job
from moe_sdk._engine.native import create, error_from, ffi, lib
from moe_sdk._errors import ClosedError

MOST_TOP_LOGPROBS: int = lib.MOE_MAX_TOP_LOGPROBS


def _sampling(rules: DrawRules, keep: list[Any]) -> Any:
    sampling = rules.sampling
    fields = {field.name: getattr(sampling, field.name) for field in dataclasses.fields(sampling)}
    biases = list(fields.pop("logit_bias").items())
    fields |= {
        "seed": fields["seed"] % 2**64,
        "reply_position": rules.reply_position,
        "token_limit": rules.token_limit,
        "top_logprobs": -1 if rules.top_logprobs is None else rules.top_logprobs,
        "biases": ffi.new("moe_bias[]", biases),
        "bias_count": len(biases),
        "stop_tokens": ffi.new("int32_t[]", list(rules.stop_tokens)),
        "stop_count": len(rules.stop_tokens),
    }
    keep.append(fields)
    return ffi.new("moe_sampling *", fields)


def _entry(job: Job, count: int, keep: list[Any]) -> dict[str, Any]:
    """`keep` gets what the entry's pointers lead to, which must live until it is submitted."""
    first = job.resume_position()
    end = first + count
    # The core may cut the sequence back and then drop the pass.
    del job.sequence.tokens[first:]
    entry = {
        "sequence": job.sequence.handle,
        "first_position": first,
        "tokens": ffi.from_buffer("int32_t[]", job.tokens[first:end]),
        "token_count": count,
        "length_limit": job.length_limit,
        "prompt_length": job.prompt.length if job.rules is None else job.rules.reply_position,
    }
    if job.rules is not None and end == len(job.tokens):
        entry["sampling"] = _sampling(job.rules, keep)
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


class Step:
    def __init__(
        self,
        core: Core,
        model_handle: Any,
        work: Mapping[Job, int],
        *,
        repeat: bool,
        on_done: Callable[[], None],
    ) -> None:
        self._jobs = list(work)
        self._entries = {job: index for index, job in enumerate(work)}
        self._on_done = on_done
        keep: list[Any] = []
        entries = [_entry(job, count, keep) for job, count in work.items()]

        def submit(ticket: int) -> None:
            packed = ffi.new("moe_entry[]", entries)
            self._handle = create(
                "step", lib.moe_step_submit, model_handle, packed, len(entries), repeat, ticket
            )

        core.start(submit, self._on_event)

    def __contains__(self, job: Job) -> bool:
        return job in self._entries

    def __iter__(self) -> Iterator[Job]:
        return iter(self._jobs)

    def update_limit(self, job: Job) -> None:
        lib.moe_step_limit(self._handle, self._entries[job], job.length_limit)

    def finish(self) -> None:
        lib.moe_step_finish(self._handle)

    def _on_event(self, event: Any) -> None:
        if event is None:
            for job in self._jobs:
                job.fail(ClosedError("the Runtime was closed"))
            self._on_done()
        elif event.kind == lib.MOE_EVENT_DONE:
            self._on_done()
        elif event.kind == lib.MOE_EVENT_FAILED:
            self._jobs[event.entry].fail(error_from(event.status, event.message))
        else:
            job = self._jobs[event.entry]
            job.advance(event.count, _draw(event, job.rules))

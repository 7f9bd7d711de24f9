"""A reply's options, from the keywords of `Session.stream` to the engine's sampling rules."""

import enum
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final, TypeAlias

from moe_sdk._base import validate
from moe_sdk._base.progress import ProgressCallback
from moe_sdk._guidance.formats import (
    ResponseFormat,
    ToolChoice,
    check_choice,
    checked_choice,
    checked_format,
    parser_of,
)
from moe_sdk._guidance.grammars import check_can_constrain
from moe_sdk._guidance.guide import Constraints
from moe_sdk._guidance.strict_calls import strict_grammar
from moe_sdk._loader.resources import LoadedModel
from moe_sdk._native.protocol import MOST_TOP_LOGPROBS, DrawRules
from moe_sdk._text.assets import TextAssets
from moe_sdk._text.markup.protocol import Opening, Wanted
from moe_sdk._text.tools import Tool
from moe_sdk._types.drafter import Drafter, Verification
from moe_sdk._types.sampling import LogitsProcessor, Sampling, checked_sampling


class Keep(enum.Enum):
    """The default of a keyword that, left out, keeps the value that the reply already has."""

    KEEP = enum.auto()

    def __repr__(self) -> str:
        return "<keep>"


KEEP: Final = Keep.KEEP
StopTest: TypeAlias = Callable[[str], object]
StopLike: TypeAlias = str | StopTest | Iterable[str | int | StopTest]


@dataclass(frozen=True, kw_only=True, slots=True)
class ReplyOptions:
    """The checked keywords of `Session.stream`, which a reply keeps through resumes."""

    max_tokens: int | None = None
    sampling: Sampling = field(default_factory=Sampling)
    stop_strings: tuple[str, ...] = ()
    stop_tokens: frozenset[int] = frozenset()
    stop_tests: tuple[StopTest, ...] = ()
    logits_processor: LogitsProcessor | None = None
    ignore_eos: bool = False
    resumable: bool = True
    logprobs: int | None = None
    response_format: ResponseFormat | None = None
    parse_answer: Callable[[str], Any] | None = None
    tool_choice: ToolChoice | None = None
    max_reasoning_tokens: int | None = None
    drafter: Drafter | None = None
    draft_length: int | None = None
    """None for "auto"."""
    on_verify: Callable[[Verification], object] | None = None
    on_progress: ProgressCallback | None = None


def _stops(model: LoadedModel, stop: object) -> dict[str, Any]:
    if stop is None:
        stop = ()
    items = (
        list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str | bytes) else [stop]
    )
    strings = tuple(validate.text("stop", item) for item in items if isinstance(item, str))
    if "" in strings:
        raise ValueError("a stop string must not be empty")
    tests = tuple(filter(callable, items))
    if any(map(inspect.iscoroutinefunction, tests)):
        raise TypeError("a stop function must be a plain one, and not async")
    if strings or tests:
        model.assets.require_tokenizer()
    last_token = model.plan.vocabulary_size - 1
    tokens = frozenset(
        validate.integer("a stop that is not a string", item, 0, last_token)
        for item in items
        if not (isinstance(item, str) or callable(item))
    )
    return {"stop_strings": strings, "stop_tokens": tokens, "stop_tests": tests}


def _check_drafter(model: LoadedModel, drafter: object) -> None:
    if isinstance(drafter, type) or not callable(getattr(drafter, "propose", None)):
        raise TypeError("drafter must be an instance of a class with an async propose() method")
    if check_target := getattr(drafter, "_check_target", None):
        check_target(model)


def option_changes(model: LoadedModel, **keywords: object) -> dict[str, Any]:
    """Fields of ReplyOptions, for the keywords that were given."""
    changes: dict[str, Any] = {name: value for name, value in keywords.items() if value is not KEEP}
    if changes.get("max_tokens") is not None:
        changes["max_tokens"] = validate.integer("max_tokens", changes["max_tokens"], 1, 2**63)
    if "sampling" in changes:
        changes["sampling"] = checked_sampling(changes["sampling"], model.plan.vocabulary_size)
    if "stop" in changes:
        changes |= _stops(model, changes.pop("stop"))
    for name in changes.keys() & {"ignore_eos", "resumable"}:
        given = getattr(ReplyOptions(), name) if changes[name] is None else changes[name]
        changes[name] = validate.flag(name, given)
    if isinstance(logprobs := changes.get("logprobs"), bool):
        changes["logprobs"] = 0 if logprobs else None
    elif logprobs is not None:
        changes["logprobs"] = validate.integer("logprobs", logprobs, 0, MOST_TOP_LOGPROBS)
    if "response_format" in changes:
        changes["parse_answer"] = parser_of(changes["response_format"])
        changes["response_format"] = checked_format(changes["response_format"])
        if changes["response_format"] is not None:
            check_can_constrain(model.assets)
    if "tool_choice" in changes:
        changes["tool_choice"] = checked_choice(changes["tool_choice"])
    if (most := changes.get("max_reasoning_tokens")) is not None:
        changes["max_reasoning_tokens"] = validate.integer("max_reasoning_tokens", most, 0)
    if (drafter := changes.get("drafter")) is not None:
        _check_drafter(model, drafter)
    if isinstance(length := changes.get("draft_length"), str):
        validate.choice("a draft_length that is not a number", length, ["auto"])
        changes["draft_length"] = None
    elif length is not None:
        changes["draft_length"] = validate.integer("draft_length", length, 0)
    for name in ("logits_processor", "on_verify", "on_progress"):
        validate.callback(name, changes.get(name))
    return changes


def check_changes(
    options: ReplyOptions, changes: dict[str, Any], tools: Sequence[Tool], *, has_begun: bool
) -> None:
    """Raises if the changes conflict with each other, or with the reply's options and tools."""
    changed = replace(options, **changes)
    for name in ("response_format", "tool_choice"):
        if has_begun and getattr(changed, name) != getattr(options, name):
            raise ValueError(
                f"{name} cannot change within a reply; leave it out to resume, or rewind() to "
                "the reply's start"
            )
    check_choice(changed.tool_choice, tools)
    forces_call = changed.tool_choice is not None and changed.tool_choice.mode == "required"
    if changed.ignore_eos and (forces_call or changed.response_format is not None):
        raise ValueError("ignore_eos cannot go with a response_format or a forced call, which end")


def _constraints_of(
    assets: TextAssets,
    options: ReplyOptions,
    wanted: Wanted,
    opening: Opening | None,
    sampling: Sampling,
) -> Constraints | None:
    """None if any token may come at any time."""
    markup = assets.markup
    by_grammar = wanted.forbids_calls and markup is not None and markup.forbids_by_grammar
    reasons = markup and markup.closing and opening in (Opening.FREE, Opening.OPEN)
    most = options.max_reasoning_tokens if reasons else None
    grammar = wanted if wanted.is_constrained or by_grammar else None
    if wanted.has_strict_calls:
        grammar = strict_grammar(wanted)
    if grammar is None and most is None:
        return None
    biases = sampling.logit_bias or {}
    return Constraints(
        wanted=wanted,
        grammar=grammar,
        max_reasoning_tokens=most,
        banned=frozenset(token for token in biases if biases[token] == -math.inf),
    )


def rules_of(
    assets: TextAssets,
    options: ReplyOptions,
    wanted: Wanted,
    opening: Opening | None,
    *,
    sampling: Sampling,
    reply_position: int,
) -> DrawRules:
    """`sampling` has every field set."""
    markup = assets.markup
    banned = list(assets.suppressed_tokens)
    if wanted.forbids_calls and markup is not None and markup.call_token is not None:
        banned.append(markup.call_token)
    if banned:
        biases = {**(sampling.logit_bias or {}), **dict.fromkeys(banned, -math.inf)}
        sampling = replace(sampling, logit_bias=biases)
    end_tokens = frozenset() if options.ignore_eos else assets.stop_tokens
    return DrawRules(
        sampling=sampling,
        reply_position=reply_position,
        token_limit=assets.token_limit,
        top_logprobs=options.logprobs,
        stop_tokens=options.stop_tokens | end_tokens,
        constraints=_constraints_of(assets, options, wanted, opening, sampling),
        processor=options.logits_processor,
    )

"""Turns a reply's options into the rules that the engine draws its tokens by."""

import math
from dataclasses import replace

from moe_sdk._conversation.reply_options import ReplyOptions
from moe_sdk._guidance.guide import Limits
from moe_sdk._scheduler.request import DrawRules
from moe_sdk._text.assets import TextAssets
from moe_sdk._text.markup.protocol import Opening, Wanted
from moe_sdk._types.sampling import Sampling


def limits_of(
    assets: TextAssets, options: ReplyOptions, wanted: Wanted, opening: Opening | None
) -> Limits | None:
    """None if any token may come at any time."""
    markup = assets.markup
    by_grammar = wanted.forbids_calls and markup is not None and markup.forbids_by_grammar
    reasons = markup and markup.closing and opening in (Opening.FREE, Opening.OPEN)
    most = options.max_reasoning_tokens if reasons else None
    needs_grammar = wanted.is_constrained or by_grammar
    if not needs_grammar and most is None:
        return None
    return Limits(wanted=wanted, needs_grammar=needs_grammar, max_reasoning_tokens=most)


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
    if wanted.forbids_calls and markup is not None and markup.call_token is not None:
        biases = {**(sampling.logit_bias or {}), markup.call_token: -math.inf}
        sampling = replace(sampling, logit_bias=biases)
    end_tokens = frozenset() if options.ignore_eos else assets.stop_tokens
    return DrawRules(
        sampling=sampling,
        reply_position=reply_position,
        token_limit=assets.token_limit,
        top_logprobs=options.logprobs,
        stop_tokens=options.stop_tokens | end_tokens,
        limits=limits_of(assets, options, wanted, opening),
    )

"""Feed-forwards and Experts, in each of the ways that checkpoints lay them out."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from moe_adapters.toolkit import limits
from moe_adapters.toolkit._source import Source, parts, rows_of
from moe_sdk import ir

_SILU = ir.Activation()
_SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
_GGUF_SCORINGS = {1: "softmax", 2: "sigmoid", 4: "sqrtsoftplus"}


def feed_forward(
    source: Source, width: int, gguf_suffix: str = "", activation: ir.Activation = _SILU
) -> ir.FeedForward:
    """With its gate and up apart or fused. With a squared ReLU, it has no gate."""
    fused_names = ("gate_up_proj|input_linear", f"ffn_gate_up{gguf_suffix}")
    gate = source.linear("gate_proj|w1", f"ffn_gate{gguf_suffix}")
    up = source.linear("up_proj|w3", f"ffn_up{gguf_suffix}")
    if source.find(*fused_names):
        gate, up = (rows_of(source.linear(*fused_names), at, 2 * width) for at in (0, width))
    return ir.FeedForward(
        gate=None if activation.function == "relu2" else gate,
        up=up,
        down=source.linear("down_proj|w2|output_linear", f"ffn_down{gguf_suffix}"),
        width=width,
        activation=activation,
    )


# The next three avoid dataclasses.replace, which is slow for a large model's 70,000 matrices.
def _item(index: int, old: ir.Weight) -> ir.Weight:
    return ir.Weight(
        old.name,
        index=index,
        rows=old.rows,
        transposed=old.transposed,
        scales=old.scales,
        factor=old.factor,
        divisor=old.divisor,
    )


def _renamed(before: str, after: str, old: ir.Weight) -> ir.Weight:
    return ir.Weight(
        old.name.replace(before, after),
        rows=old.rows,
        scales=old.scales and old.scales.replace(before, after),
        factor=old.factor and old.factor.replace(before, after),
        divisor=old.divisor and old.divisor.replace(before, after),
    )


def _rebuilt(model: ir.FeedForward, change: Callable[[ir.Weight], ir.Weight]) -> ir.FeedForward:
    def linear(old: ir.Linear) -> ir.Linear:
        return ir.Linear(change(old.weight), bias=old.bias and change(old.bias))

    return ir.FeedForward(
        gate=model.gate and linear(model.gate),
        up=model.up and linear(model.up),
        down=linear(model.down),
        width=model.width,
        activation=model.activation,
    )


def _unstacked(stack: ir.FeedForward, count: int) -> list[ir.FeedForward]:
    return [_rebuilt(stack, functools.partial(_item, index)) for index in range(count)]


def _experts(
    source: Source, count: int, width: int, activation: ir.Activation
) -> Sequence[ir.FeedForward]:
    if source.is_gguf and source.find("", "ffn_down.0"):  # as in Mixtral's first files
        return [feed_forward(source, width, f".{number}", activation) for number in range(count)]
    for stack in (source.within("experts."), source):
        if source.is_gguf or stack.find("down_proj|output_linear", ""):
            return _unstacked(feed_forward(stack, width, "_exps", activation), count)
    if source.find("moe.experts.0.down_proj", ""):  # as modelopt unpacks Gemma's
        source = source.within("moe.")
    first = feed_forward(source.within("experts.0."), width, activation=activation)
    return [
        _rebuilt(first, functools.partial(_renamed, "experts.0.", f"experts.{number}."))
        for number in range(count)
    ]


def mixture(
    source: Source,
    width: int,
    activation: ir.Activation = _SILU,
    *,
    stack: ir.FeedForward | None = None,
) -> ir.Mixture:
    """An MoE block with the IR's default routing. `source` has the block's prefix.

    It knows the usual layouts of Experts. For another, `stack` names tensors whose first dimension
    counts them.
    """
    key = "n_routed_experts|num_experts|num_local_experts"
    count = parts(source, key, "expert_count", most=limits.EXPERTS)
    return ir.Mixture(
        router=source.linear("gate|router|router.layer|router.proj", "ffn_gate_inp"),
        experts=_unstacked(stack, count) if stack else _experts(source, count, width, activation),
        top_k=source.count("top_k_experts|num_experts_per_tok", "expert_used_count", most=count),
    )


def with_routing(block: ir.Mixture, source: Source, *, renormalise: bool) -> ir.Mixture:
    """Adds what the settings say about routing.

    `renormalise` is the family's default, as are the block's scoring, scale and groups. For a block
    without groups, settings that ask for some are refused.
    """
    config = source.config
    if source.is_gguf:
        config.require("expert_gating_func", *_GGUF_SCORINGS)
        name = _GGUF_SCORINGS.get(config.count("expert_gating_func", 0, least=0), "")
    else:
        config.require("scoring_func", *_SCORINGS)
        name = config.text("scoring_func", "")
    usual = block.groups or ir.ExpertGroups(count=1, top_k=1, scored_by=2)
    count = source.count("n_group", "expert_group_count", usual.count, least=0)
    kept = usual.top_k if count == usual.count else count
    kept = source.count("topk_group", "expert_group_used_count", kept, least=0)
    if kept < count and block.groups is None:
        raise config.unsupported("in this family, routing within groups of Experts (topk_group)")
    return replace(
        block,
        scoring=cast(Any, _SCORINGS.get(name, block.scoring)),
        renormalise=config.flag(source.key("norm_topk_prob", "expert_weights_norm"), renormalise),
        scale=source.number("routed_scaling_factor", "expert_weights_scale", 0) or block.scale,
        groups=replace(usual, count=count, top_k=kept) if kept < count else None,
    )


def gated_shared_mixture(layer: Source) -> ir.Mixture:
    """Qwen's: the default routing, and a shared Expert behind a gate."""
    source = layer.within("mlp.")
    width = source.count("shared_expert_intermediate_size", "expert_shared_feed_forward_length")
    return replace(
        mixture(source, source.count("moe_intermediate_size", "expert_feed_forward_length")),
        shared=feed_forward(source.within("shared_expert."), width, "_shexp"),
        shared_gate=source.linear("shared_expert_gate", "ffn_gate_inp_shexp"),
    )


def biased_mixture(source: Source, width: int, activation: ir.Activation = _SILU) -> ir.Mixture:
    """DeepSeek-V3's, before `with_routing`: sigmoid scores, a bias for choosing, and any groups."""
    names = ("gate.e_score_correction_bias|e_score_correction_bias", "exp_probs_b.bias")
    return replace(
        mixture(source, width, activation),
        scoring="sigmoid",
        choice_bias=source.weight(*names),
        groups=ir.ExpertGroups(count=1, top_k=1, scored_by=2),
    )

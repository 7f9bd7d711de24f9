"""Feed-forwards and Experts, in each of the ways that checkpoints lay them out."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from moe_adapters import _limits
from moe_adapters._source import Source, rows_of
from moe_sdk import ir

SILU = ir.Activation()


def feed_forward(
    source: Source, width: int, gguf_suffix: str = "", activation: ir.Activation = SILU
) -> ir.FeedForward:
    return ir.FeedForward(
        gate=source.linear("gate_proj|w1", f"ffn_gate{gguf_suffix}"),
        up=source.linear("up_proj|w3", f"ffn_up{gguf_suffix}"),
        down=source.linear("down_proj|w2", f"ffn_down{gguf_suffix}"),
        width=width,
        activation=activation,
    )


# The next three avoid dataclasses.replace, which is slow for a large model's 70,000 matrices.
def _item(index: int, weight: ir.Weight) -> ir.Weight:
    name, rows, scales = weight.name, weight.rows, weight.scales
    return ir.Weight(name, index=index, rows=rows, transposed=weight.transposed, scales=scales)


def _numbered(number: int, weight: ir.Weight) -> ir.Weight:
    first, other = "experts.0.", f"experts.{number}."
    scales = weight.scales and weight.scales.replace(first, other)
    return ir.Weight(weight.name.replace(first, other), scales=scales)


def _rebuilt(model: ir.FeedForward, change: Callable[[ir.Weight], ir.Weight]) -> ir.FeedForward:
    def linear(old: ir.Linear) -> ir.Linear:
        return ir.Linear(change(old.weight), bias=old.bias and change(old.bias))

    return ir.FeedForward(
        gate=linear(model.gate),
        up=model.up and linear(model.up),
        down=linear(model.down),
        width=model.width,
        activation=model.activation,
    )


def unstacked(stack: ir.FeedForward, count: int) -> list[ir.FeedForward]:
    """The Experts of tensors whose first dimension counts them."""
    return [_rebuilt(stack, functools.partial(_item, index)) for index in range(count)]


def experts_of(
    source: Source, count: int, width: int, activation: ir.Activation = SILU
) -> Sequence[ir.FeedForward]:
    """The Experts in any layout. `source` has the prefix of the MoE block."""
    fused_names = ("experts.gate_up_proj|input_linear", "ffn_gate_up_exps")
    if source.find(*fused_names):
        fused = source.linear(*fused_names)
        stack = ir.FeedForward(
            gate=rows_of(fused, 0, 2 * width),
            up=rows_of(fused, width, 2 * width),
            down=source.linear("experts.down_proj|output_linear", "ffn_down_exps"),
            width=width,
            activation=activation,
        )
        return unstacked(stack, count)
    if source.is_gguf:
        return unstacked(feed_forward(source, width, "_exps", activation), count)
    first = feed_forward(source.within("experts.0."), width, activation=activation)
    return [_rebuilt(first, functools.partial(_numbered, number)) for number in range(count)]


def expert_counts(source: Source) -> tuple[int, int]:
    """How many Experts a layer has, and how many a token uses."""
    key = "n_routed_experts|num_experts|num_local_experts"
    count = source.parts(key, "expert_count", most=_limits.EXPERTS)
    return count, source.count("num_experts_per_tok", "expert_used_count", most=count)


def mixture(source: Source, width: int, activation: ir.Activation = SILU) -> ir.Mixture:
    """An MoE block with the IR's default routing. `source` has the block's prefix."""
    count, top_k = expert_counts(source)
    return ir.Mixture(
        router=source.linear("gate|router|router.layer", "ffn_gate_inp"),
        experts=experts_of(source, count, width, activation),
        top_k=top_k,
    )


def with_routing(block: ir.Mixture, source: Source, *, renormalise: bool) -> ir.Mixture:
    """Adds what the settings say about routing. `renormalise` is the family's default."""
    config = source.config
    names = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
    if source.is_gguf:
        numbered = {1: "softmax", 2: "sigmoid", 4: "sqrtsoftplus"}
        config.require("expert_gating_func", *numbered)
        name = numbered.get(config.count("expert_gating_func", 0, least=0))
    else:
        config.require("scoring_func", *names)
        name = config.text("scoring_func", "")
    groups = source.count("n_group", "expert_group_count", 1, least=0)
    if source.count("topk_group", "expert_group_used_count", groups, least=0) < groups:
        raise config.unsupported("routing that is limited to groups of Experts (topk_group)")
    return replace(
        block,
        scoring=cast(Any, names.get(name or "", block.scoring)),
        renormalise=config.flag(source.key("norm_topk_prob", "expert_weights_norm"), renormalise),
        scale=source.number("routed_scaling_factor", "expert_weights_scale", 0) or block.scale,
    )

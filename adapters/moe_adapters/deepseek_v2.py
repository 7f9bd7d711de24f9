"""DeepSeek V2 and V3, Kimi K2 and GLM-4.7-Flash, which all have one architecture in a GGUF:
latent attention, shared Experts, and dense layers first."""

from dataclasses import replace

from moe_adapters import markups
from moe_adapters.toolkit import (
    Decoder,
    Source,
    biased_mixture,
    feed_forward,
    latent_attention,
    mixture,
    plain_layer,
    with_routing,
)
from moe_sdk import ir

# Older GGUFs do not say how their Experts are grouped. These are the released models' groups and
# how many of them are used, by the size of the query's bottleneck and the number of Experts.
_RELEASED_GROUPS = {(1536, 160): (8, 3), (1536, 256): (8, 4)}


def _mixture(source: Source, *, biased: bool) -> ir.Mixture:
    config, width = (
        source.config,
        source.count("moe_intermediate_size", "expert_feed_forward_length"),
    )
    routed = (biased_mixture if biased else mixture)(source, width)
    rank = source.count("q_lora_rank", "attention.q_lora_rank", 0, least=0)
    count, top_k = _RELEASED_GROUPS.get((rank, len(routed.experts)), (1, 1))
    groups = ir.ExpertGroups(count=count, top_k=top_k, scored_by=2 if biased else 1)
    # The converter leaves the key out if it is false.
    renormalise = biased and not source.is_gguf
    routed = with_routing(replace(routed, groups=groups), source, renormalise=renormalise)
    if not (biased or source.is_gguf) and config.text("topk_method", "greedy") == "greedy":
        routed = replace(routed, groups=None)
    shared_width = width * source.count("n_shared_experts", "expert_shared_count", 0, least=0)
    shared = feed_forward(source.within("shared_experts."), shared_width, "_shexp")
    return replace(routed, shared=shared if shared_width else None)


def _describe(decoder: Decoder, family: str, *, biased: bool, dense_layers: int) -> ir.ModelIR:
    """`dense_layers` is the family's default."""
    config, top = decoder.config, decoder.top
    config.require("moe_layer_freq", 1)  # transformers ignores it and DeepSeek's code does not
    kinds = decoder.layer_types("dense", "sparse", key="mlp_layer_types")
    dense_layers = top.count(
        "first_k_dense_replace", "leading_dense_block_count", dense_layers, least=0
    )

    def layer(number: int, source: Source) -> ir.Layer:
        attention, inner = latent_attention(decoder, source), source.within("mlp.")
        if kinds[number] == "sparse" if number < len(kinds) else number >= dense_layers:
            return plain_layer(source, attention, _mixture(inner, biased=biased))
        width = top.count("intermediate_size", "feed_forward_length")
        return plain_layer(source, attention, feed_forward(inner, width))

    layers = [layer(*each) for each in enumerate(decoder.layers())]
    # Some GGUFs hold the key and value maps both fused and separate.
    skipped = ["*.attn_kv_b.weight"] * ("blk.0.attn_k_b.weight" in config.shapes)
    model = decoder.model(family, layers, chat=markups.DEEPSEEK2, skipped=skipped)
    return replace(model, draft_head=decoder.layer_as_mtp(layer))


class DeepseekV2:
    architectures = ("deepseek_v2", "deepseek2")

    def describe(self, config: ir.Config) -> ir.ModelIR:
        # GLM-4.7-Flash's first GGUFs do not name their scoring, and only this tensor tells.
        if any(name.endswith(".exp_probs_b.bias") for name in config.shapes):
            return _describe(Decoder(config), "DeepSeek-V3", biased=True, dense_layers=0)
        config.require("topk_method", "greedy", "group_limited_greedy")
        # transformers ignores these settings and DeepSeek's code does not.
        config.require("norm_topk_prob", False)
        config.require("scoring_func", "softmax")
        config.require("rope_interleave", True)
        return _describe(Decoder(config), "DeepSeek-V2", biased=False, dense_layers=0)


class DeepseekV3:
    architectures = ("deepseek_v3", "glm4_moe_lite")

    def describe(self, config: ir.Config) -> ir.ModelIR:
        config.require("topk_method", "noaux_tc")
        config.require("scoring_func", "sigmoid")
        if config.text("model_type", "") == "glm4_moe_lite":
            decoder = Decoder(config, epsilon=1e-5)
            return _describe(decoder, "GLM-4.7-Flash", biased=True, dense_layers=1)
        return _describe(Decoder(config), "DeepSeek-V3", biased=True, dense_layers=3)

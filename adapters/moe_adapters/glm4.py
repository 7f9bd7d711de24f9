"""GLM-4.5 to 4.7: a rope on half of each head, and DeepSeek-V3's Experts."""

from dataclasses import replace

from moe_adapters import markups
from moe_adapters.toolkit import (
    Decoder,
    Source,
    biased_mixture,
    feed_forward,
    plain_layer,
    with_routing,
)
from moe_sdk import ir


def _mixture(source: Source) -> ir.Mixture:
    width = source.count("moe_intermediate_size", "expert_feed_forward_length")
    shared_width = width * source.count("n_shared_experts", "expert_shared_count", 1, least=0)
    shared = feed_forward(source.within("shared_experts."), shared_width, "_shexp")
    routed = with_routing(biased_mixture(source, width), source, renormalise=True)
    return replace(routed, shared=shared if shared_width else None)


class Glm4Moe:
    architectures = ("glm4_moe", "glm4moe")

    def describe(self, config: ir.Config) -> ir.ModelIR:
        config.require("scoring_func", "sigmoid")
        decoder = Decoder(config, epsilon=1e-5)
        top, rope = decoder.top, decoder.rope(share=0.5)
        dense_layers = top.count("first_k_dense_replace", "leading_dense_block_count", 1, least=0)
        normed = config.flag("use_qk_norm", any(".attn_q_norm." in name for name in config.shapes))

        def layer(number: int, source: Source) -> ir.Layer:
            attention, inner = decoder.attention(source, rope, normed=normed), source.within("mlp.")
            if number >= dense_layers:
                return plain_layer(source, attention, _mixture(inner))
            width = top.count("intermediate_size", "feed_forward_length")
            return plain_layer(source, attention, feed_forward(inner, width))

        layers = [layer(*each) for each in enumerate(decoder.layers())]
        model = decoder.model("GLM-4 MoE", layers, chat=markups.GLM)
        return replace(model, draft_head=decoder.layer_as_mtp(layer))

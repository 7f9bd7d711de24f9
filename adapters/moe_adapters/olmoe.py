"""OLMoE: its norms of queries and keys span all heads, and its routing is not renormalised."""

from dataclasses import replace

from moe_adapters.toolkit import Decoder, Source, mixture, plain_layer, with_routing
from moe_sdk import ir


class Olmoe:
    architectures = ("olmoe",)

    def describe(self, config: ir.Config) -> ir.ModelIR:
        config.require("clip_qkv")
        config.require("attention.clamp_kqv", 0)
        decoder = Decoder(config, epsilon=1e-5)
        rope = decoder.rope()
        width = decoder.top.count("intermediate_size", "feed_forward_length")

        def layer(source: Source) -> ir.Layer:
            attention = replace(decoder.attention(source, rope, normed=True), norms_span_heads=True)
            experts = mixture(source.within("mlp."), width)
            return plain_layer(source, attention, with_routing(experts, source, renormalise=False))

        return decoder.model("OLMoE", [layer(source) for source in decoder.layers()])

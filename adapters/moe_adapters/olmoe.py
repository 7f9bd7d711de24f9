"""OLMoE: its norms of queries and keys span all heads, and its routing is not renormalised."""

from dataclasses import replace

from moe_adapters._decoder import Decoder, plain_layer
from moe_adapters._experts import mixture, with_routing
from moe_adapters._rope import read_rope
from moe_adapters._source import Source
from moe_sdk import ir


class Olmoe:
    architectures = ("olmoe",)

    def describe(self, config: ir.Config) -> ir.ModelIR:
        config.require("clip_qkv")
        config.require("attention.clamp_kqv", 0)
        decoder = Decoder(config, epsilon=1e-5)
        rope = read_rope(config).rope(decoder.whole_rope_width(), "half")
        width = decoder.top.count("intermediate_size", "feed_forward_length")

        def layer(source: Source) -> ir.Layer:
            attention = replace(decoder.normed_attention(source, rope), norms_span_heads=True)
            experts = mixture(source.within("mlp."), width)
            return plain_layer(source, attention, with_routing(experts, source, renormalise=False))

        return decoder.model("OLMoE", [layer(source) for source in decoder.layers()])

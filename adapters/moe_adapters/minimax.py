"""MiniMax-M2: norms of queries and keys that span all heads, a partial rope, and sigmoid scores."""

from dataclasses import replace

from moe_adapters import markups
from moe_adapters.toolkit import Decoder, Source, biased_mixture, plain_layer
from moe_sdk import ir

# transformers ignores these settings and MiniMax's code does not.
_FIXED = {
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "use_routing_bias": True,
    "scoring_func": "sigmoid",
    "expert_gating_func": 2,
    "shared_intermediate_size": 0,
    "sliding_window": None,
}


class MinimaxM2:
    architectures = ("minimax_m2", "minimax-m2")

    def describe(self, config: ir.Config) -> ir.ModelIR:
        for key, value in _FIXED.items():
            config.require(key, value)
        decoder = Decoder(config)
        size = decoder.head_size
        rope = decoder.rope(5e6, share=config.count("rotary_dim", size, most=size) / size)
        width = decoder.top.count("intermediate_size", "expert_feed_forward_length")

        def layer(source: Source) -> ir.Layer:
            attention = replace(decoder.attention(source, rope, normed=True), norms_span_heads=True)
            return plain_layer(
                source, attention, biased_mixture(source.within("block_sparse_moe."), width)
            )

        layers = [layer(source) for source in decoder.layers()]
        return decoder.model("MiniMax-M2", layers, chat=markups.MINIMAX_M2)

"""Qwen3's mixtures, such as Qwen3-30B-A3B."""

from dataclasses import replace

from moe_adapters._decoder import Decoder, plain_layer
from moe_adapters._experts import feed_forward, mixture, with_routing
from moe_adapters._rope import read_rope
from moe_adapters._source import Source, listed
from moe_adapters.markups import CHATML
from moe_sdk import ir


class Qwen3Moe:
    architectures = ("qwen3_moe", "qwen3moe")

    def describe(self, config: ir.Config) -> ir.ModelIR:
        decoder = Decoder(config)
        top, rope = decoder.top, read_rope(config).rope(decoder.whole_rope_width(), "half")
        slides = config.flag("use_sliding_window", False) and "sliding_window" in config
        window = config.count("sliding_window") if slides else None
        dense_layers = listed(config, "mlp_only_layers", int)
        sparse_step = config.count("decoder_sparse_step", 1)

        def layer(number: int, source: Source) -> ir.Layer:
            attention = replace(decoder.normed_attention(source, rope), window=window)
            inner = source.within("mlp.")
            if number in dense_layers or (number + 1) % sparse_step:
                return plain_layer(
                    source, attention, feed_forward(inner, config.count("intermediate_size"))
                )
            experts = mixture(
                inner, top.count("moe_intermediate_size", "expert_feed_forward_length")
            )
            # A GGUF does not say whether to renormalise, and all the released models do.
            experts = with_routing(experts, source, renormalise=decoder.is_gguf)
            return plain_layer(source, attention, experts)

        layers = [layer(*each) for each in enumerate(decoder.layers())]
        return decoder.model("Qwen3 MoE", layers, chat=CHATML)

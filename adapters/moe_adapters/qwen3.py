"""Qwen3: its mixtures, such as Qwen3-30B-A3B, and its dense models."""

from dataclasses import replace

from moe_adapters import markups
from moe_adapters.toolkit import (
    Decoder,
    Source,
    feed_forward,
    listed,
    mixture,
    plain_layer,
    with_routing,
)
from moe_sdk import ir


def _window(config: ir.Config) -> int | None:
    slides = config.flag("use_sliding_window", False) and "sliding_window" in config
    return config.count("sliding_window") if slides else None


def _dense(layer: Source) -> ir.FeedForward:
    width = layer.count("intermediate_size", "feed_forward_length")
    return feed_forward(layer.within("mlp."), width)


class Qwen3Moe:
    architectures = ("qwen3_moe", "qwen3moe")

    def describe(self, config: ir.Config) -> ir.ModelIR:
        decoder = Decoder(config)
        rope, dense_layers = decoder.rope(), listed(config, "mlp_only_layers", int)
        sparse_step = config.count("decoder_sparse_step", 1)

        def layer(number: int, source: Source) -> ir.Layer:
            attention = replace(
                decoder.attention(source, rope, normed=True), window=_window(config)
            )
            if number in dense_layers or (number + 1) % sparse_step:
                return plain_layer(source, attention, _dense(source))
            width = source.count("moe_intermediate_size", "expert_feed_forward_length")
            experts = mixture(source.within("mlp."), width)
            # A GGUF does not say whether to renormalise, and all the released models do.
            experts = with_routing(experts, source, renormalise=decoder.is_gguf)
            return plain_layer(source, attention, experts)

        layers = [layer(*each) for each in enumerate(decoder.layers())]
        return decoder.model("Qwen3 MoE", layers, chat=markups.CHATML)


class Qwen3:
    architectures = ("qwen3",)

    def describe(self, config: ir.Config) -> ir.ModelIR:
        decoder = Decoder(config)
        rope, kinds = decoder.rope(), decoder.layer_types("full_attention", "sliding_attention")
        full_layers = config.count("max_window_layers", 28, least=0)

        def layer(number: int, source: Source) -> ir.Layer:
            slides = kinds[number] == "sliding_attention" if kinds else number >= full_layers
            attention = decoder.attention(source, rope, normed=True)
            attention = replace(attention, window=_window(config) if slides else None)
            return plain_layer(source, attention, _dense(source))

        layers = [layer(*each) for each in enumerate(decoder.layers())]
        return decoder.model("Qwen3", layers, chat=markups.CHATML)

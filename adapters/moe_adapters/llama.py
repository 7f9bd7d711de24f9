"""Dense Llama, which also covers SmolLM2 and others that keep its layout, and Mixtral."""

from dataclasses import replace

from moe_adapters import markups
from moe_adapters.toolkit import Decoder, feed_forward, mixture, plain_layer
from moe_sdk import ir


class Llama:
    architectures = ("llama",)

    def describe(self, config: ir.Config) -> ir.ModelIR:
        if config.count("expert_count", 0, least=0):  # GGUF files of Mixtral call themselves llama
            return Mixtral().describe(config)
        config.require("attention.sliding_window", 0)
        decoder = Decoder(config)
        rope = decoder.rope(gguf_pairing="adjacent")
        width = decoder.top.count("intermediate_size", "feed_forward_length")
        layers = [
            plain_layer(
                layer, decoder.attention(layer, rope), feed_forward(layer.within("mlp."), width)
            )
            for layer in decoder.layers()
        ]
        return decoder.model("Llama", layers, chat=markups.LLAMA)


class Mixtral:
    architectures = ("mixtral",)

    def describe(self, config: ir.Config) -> ir.ModelIR:
        decoder = Decoder(config, epsilon=1e-5)
        top, rope = decoder.top, decoder.rope(1e6, gguf_pairing="adjacent")
        width = top.count("intermediate_size", "feed_forward_length")
        window = top.count("sliding_window", "attention.sliding_window", 0, least=0) or None
        layers = [
            plain_layer(
                layer,
                replace(decoder.attention(layer, rope), window=window),
                mixture(layer.within("block_sparse_moe."), width),
            )
            for layer in decoder.layers()
        ]
        return decoder.model("Mixtral", layers, chat=markups.LLAMA)

"""Granite MoE: a Llama-like decoder with routed Experts and four constant multipliers."""

from dataclasses import replace

from moe_adapters._decoder import Decoder, plain_layer
from moe_adapters._experts import mixture
from moe_adapters._source import Source
from moe_adapters.llama import llama_rope
from moe_adapters.markups import JSON_CALLS
from moe_sdk import ir

_CALLS = (ir.JsonCalls(start="<|tool_call|>", other_starts=("<tool_call>",)), JSON_CALLS)


class GraniteMoe:
    architectures = ("granitemoe",)

    def describe(self, config: ir.Config) -> ir.ModelIR:
        config.require("expert_shared_feed_forward_length", 0)
        decoder = Decoder(config)
        top, rope = decoder.top, llama_rope(decoder)
        width = top.count("intermediate_size", "feed_forward_length")

        def layer(source: Source) -> ir.Layer:
            scale = top.number("attention_multiplier", "attention.scale", 1)
            attention = decoder.attention(source, rope)
            if scale or not decoder.is_gguf:  # where 0 stands for the usual scale
                attention = replace(attention, scale=scale)
            return replace(
                plain_layer(source, attention, mixture(source.within("block_sparse_moe."), width)),
                residual_scale=top.number("residual_multiplier", "residual_scale", 1),
            )

        # The converter recognises a tokenizer by its output on a sample, and takes Granite's for
        # one that splits digits first. They differ on runs of spaces before a number.
        mislabelled = config.text("tokenizer.ggml.pre", "") == "refact"
        return replace(
            decoder.model("Granite MoE", [layer(source) for source in decoder.layers()]),
            chat=ir.ChatFormat(gguf_pre_tokenizer="gpt-2" if mislabelled else None, calls=_CALLS),
            embedding_scale=top.number("embedding_multiplier", "embedding_scale", 1),
            logit_scale=1 / top.number("logits_scaling", "logit_scale", 1),
        )

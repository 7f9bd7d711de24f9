"""Granite: a Llama-like decoder with four constant multipliers.

Its feed-forwards are dense, routed, or both. Granite 4 H has Mamba-2 in most layers, and no rope.
"""

from dataclasses import replace

from moe_adapters import markups
from moe_adapters.toolkit import Decoder, Source, feed_forward, mamba2, mixture, plain_layer
from moe_sdk import ir


def _feed_forward(layer: Source) -> ir.FeedForward | ir.Mixture:
    width = layer.count("intermediate_size", "feed_forward_length")
    shared_key = ("shared_intermediate_size", "expert_shared_feed_forward_length")
    shared_width = layer.count(*shared_key, 0, least=0)
    if not layer.count("num_local_experts", "expert_count", 0, least=0):
        dense = layer.within("shared_mlp." if shared_width else "mlp.")
        return feed_forward(dense, shared_width or width)
    shared = feed_forward(layer.within("shared_mlp."), shared_width, "_shexp")
    routed = mixture(layer.within("block_sparse_moe."), width)
    return replace(routed, shared=shared if shared_width else None)


def _has_rope(config: ir.Config) -> bool:
    """Of a hybrid. Its GGUF says so under a key that is meant for something else."""
    config.require("position_embedding_type", "rope", "nope")
    if config.format == "gguf":
        return config.flag("rope.scaling.finetuned", True)
    return config.text("position_embedding_type", "nope") == "rope"


class GraniteMoe:
    architectures = ("granitemoe", "granitemoehybrid", "granitehybrid", "granite")

    def describe(self, config: ir.Config) -> ir.ModelIR:
        config.require("attention.sliding_window", 0)
        decoder = Decoder(config)
        top, rope = decoder.top, decoder.rope(gguf_pairing="adjacent")
        recurrent = [False] * decoder.layer_count
        architecture = config.text(top.key("model_type", "general.architecture"), "")
        if is_hybrid := architecture.endswith("hybrid"):
            recurrent = decoder.recurrent_layers("attention", "full_attention")
            rope = rope if _has_rope(config) else replace(rope, frequencies=[], divisors=None)
        scale = top.number("attention_multiplier", "attention.scale", 1)

        def mixer(is_recurrent: bool, source: Source) -> ir.Mixer:
            if is_recurrent:
                return mamba2(source.within("mamba."))
            attention = decoder.attention(source, rope)
            # In a GGUF, 0 stands for the usual scale.
            return replace(attention, scale=scale) if scale or not decoder.is_gguf else attention

        layers = [
            replace(
                plain_layer(source, mixer(is_recurrent, source), _feed_forward(source)),
                residual_scale=top.number("residual_multiplier", "residual_scale", 1),
            )
            for is_recurrent, source in zip(recurrent, decoder.layers(), strict=True)
        ]
        # The converter recognises a tokenizer by its output on a sample, and takes Granite's for
        # one that splits digits first. They differ on runs of spaces before a number.
        chat = markups.GRANITE
        if config.text("tokenizer.ggml.pre", "") == "refact":
            chat = replace(chat, gguf_pre_tokenizer="gpt-2")
        kind = (
            "4 H" if is_hybrid else "MoE" if isinstance(layers[0].feed_forward, ir.Mixture) else ""
        )
        return replace(
            decoder.model(f"Granite {kind}".strip(), layers, chat=chat),
            embedding_scale=top.number("embedding_multiplier", "embedding_scale", 1),
            logit_scale=1 / top.number("logits_scaling", "logit_scale", 1),
        )

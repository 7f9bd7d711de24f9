"""Qwen3-Next, and Qwen3.5 onward for text: gated delta nets between gated attention layers."""

from collections.abc import Callable
from dataclasses import replace

from moe_adapters import markups
from moe_adapters.toolkit import (
    Decoder,
    Source,
    delta_net,
    feed_forward,
    gated_shared_mixture,
    listed,
    plain_layer,
)
from moe_sdk import ir

# The vision tower, and the head that drafts tokens.
_SKIPPED = ("model.visual.*", "mtp.*")


def _dense(layer: Source) -> ir.FeedForward:
    width = layer.count("intermediate_size", "feed_forward_length")
    return feed_forward(layer.within("mlp."), width)


def _describe(
    config: ir.Config,
    family: str,
    feed_forward_of: Callable[[int, Source], ir.FeedForward | ir.Mixture],
) -> ir.ModelIR:
    decoder = Decoder(config, norm_offset=1)
    decoder.config.require("output_gate_type", "silu", "swish")
    decoder.config.require("attn_output_gate", True)
    # For text, all three axes of the multimodal rope have the same position.
    rope, recurrent = decoder.rope(share=0.25), decoder.recurrent_layers("full_attention")

    def layer(number: int, source: Source) -> ir.Layer:
        if number < len(recurrent) and recurrent[number]:
            return plain_layer(source, delta_net(source), feed_forward_of(number, source))
        attention = decoder.attention(source, rope, normed=True, gated=True)
        return plain_layer(source, attention, feed_forward_of(number, source))

    head, mtp = None, decoder.mtp()
    if joined := mtp.find("fc", "nextn.eh_proj"):
        head = ir.MtpHead(
            embedding_norm=mtp.norm("pre_fc_norm_embedding", "nextn.enorm"),
            hidden_norm=mtp.norm("pre_fc_norm_hidden", "nextn.hnorm"),
            embedding=joined,
            layer=layer(decoder.layer_count, mtp.within("layers.0.")),
            head_input=mtp.norm("norm", "nextn.shared_head_norm"),
            after_norm=True,
        )
    layers = [layer(*each) for each in enumerate(decoder.layers())]
    model = decoder.model(family, layers, chat=markups.CHATML, skipped=_SKIPPED)
    return replace(model, draft_head=head)


class Qwen35Moe:
    architectures = ("qwen3_5_moe", "qwen3_5_moe_text", "qwen35moe")

    def describe(self, config: ir.Config) -> ir.ModelIR:
        for settings in (config, config.section("text_config")):
            settings.require("norm_topk_prob", True)
        return _describe(config, "Qwen3.5 MoE", lambda _, layer: gated_shared_mixture(layer))


class Qwen35:
    architectures = ("qwen3_5", "qwen3_5_text", "qwen35")

    def describe(self, config: ir.Config) -> ir.ModelIR:
        return _describe(config, "Qwen3.5", lambda _, layer: _dense(layer))


class Qwen3Next:
    architectures = ("qwen3_next", "qwen3next")

    def describe(self, config: ir.Config) -> ir.ModelIR:
        dense_layers = listed(config, "mlp_only_layers", int)
        sparse_step = config.count("decoder_sparse_step", 1)
        renormalise = config.flag("norm_topk_prob", True)

        def feed_forward_of(number: int, layer: Source) -> ir.FeedForward | ir.Mixture:
            if number in dense_layers or (number + 1) % sparse_step:
                return _dense(layer)
            return replace(gated_shared_mixture(layer), renormalise=renormalise)

        return _describe(config, "Qwen3-Next", feed_forward_of)

"""Qwen3.5 and Qwen3.6 mixtures, for text: gated delta nets between gated attention layers."""

from dataclasses import replace
from typing import Literal

from moe_adapters._decoder import Decoder, plain_layer
from moe_adapters._experts import feed_forward, mixture
from moe_adapters._rope import read_rope
from moe_adapters._source import Source, listed
from moe_adapters.markups import CHATML
from moe_sdk import ir

# The vision tower, and the head that drafts tokens.
SKIPPED = ("model.visual.*", "mtp.*")


def recurrent_layers(decoder: Decoder, *attention_types: str) -> list[bool]:
    config = decoder.config
    kinds = decoder.layer_types("linear_attention", *attention_types)
    stated = listed(config, "attention.recurrent_layers", bool)[: decoder.layer_count]
    if len(heads := listed(config, "attention.head_count_kv", int)) > 1 and 0 in heads:
        stated = stated or [count == 0 for count in heads[: decoder.layer_count]]
    interval = config.count("full_attention_interval", 4)
    if 0 < len(stated) < decoder.layer_count:
        raise config.damaged(f"the kinds of all {decoder.layer_count} layers must be listed")
    regular = [(number + 1) % interval != 0 for number in range(decoder.layer_count)]
    return [kind == "linear_attention" for kind in kinds] or stated or regular


def text_rope(decoder: Decoder) -> ir.Rope:
    """For text, all three axes of the multimodal rope have the same position."""
    decoder.config.require("attn_output_gate", True)
    return read_rope(decoder.config).rope(decoder.rope_width(0.25), "half")


def delta_net(layer: Source, gate: Literal["silu", "sigmoid"]) -> ir.DeltaNet:
    source = layer.within("linear_attn.")
    value_heads = source.count("linear_num_value_heads", "ssm.time_step_rank")
    value_size = source.count("linear_value_head_dim", "ssm.inner_size")
    return ir.DeltaNet(
        query_key_value=source.linear("in_proj_qkv", "attn_qkv"),
        convolution=ir.Convolution(
            weight=source.weight("conv1d", "ssm_conv1d"),
            taps=source.count("linear_conv_kernel_dim", "ssm.conv_kernel"),
        ),
        step=source.linear("in_proj_a", "ssm_alpha"),
        step_bias=source.weight("dt_bias", "ssm_dt.bias|ssm_dt"),
        decay=source.weight("A_log", "ssm_a"),
        strength=source.linear("in_proj_b", "ssm_beta"),
        norm=replace(source.norm("norm", "ssm_norm"), offset=0),
        gate=source.linear("in_proj_z", "attn_gate"),
        output=source.linear("out_proj", "ssm_out"),
        key_heads=source.count("linear_num_key_heads", "ssm.group_count"),
        value_heads=value_heads,
        key_size=source.count("linear_key_head_dim", "ssm.state_size"),
        value_size=value_size // value_heads if source.is_gguf else value_size,
        gate_activation=gate,
        # The converter takes the exponential, and reorders the value heads.
        decay_is_logarithm=not source.is_gguf,
        heads_cycle=source.is_gguf and source.config.flag("ssm.v_head_reordered", True),
    )


def shared_mixture(layer: Source) -> ir.Mixture:
    source = layer.within("mlp.")
    width = source.count("shared_expert_intermediate_size", "expert_shared_feed_forward_length")
    return replace(
        mixture(source, source.count("moe_intermediate_size", "expert_feed_forward_length")),
        shared=feed_forward(source.within("shared_expert."), width, "_shexp"),
        shared_gate=source.linear("shared_expert_gate", "ffn_gate_inp_shexp"),
    )


class Qwen35Moe:
    architectures = ("qwen3_5_moe", "qwen3_5_moe_text", "qwen35moe")

    def describe(self, config: ir.Config) -> ir.ModelIR:
        decoder = Decoder(config, norm_offset=1)
        decoder.config.require("norm_topk_prob", True)
        decoder.config.require("output_gate_type", "silu", "swish")
        rope, recurrent = text_rope(decoder), recurrent_layers(decoder, "full_attention")

        def layer(is_recurrent: bool, source: Source) -> ir.Layer:
            if is_recurrent:
                return plain_layer(source, delta_net(source, "silu"), shared_mixture(source))
            attention = decoder.normed_attention(source, rope, gated=True)
            return plain_layer(source, attention, shared_mixture(source))

        head, mtp = None, decoder.mtp()
        if joined := mtp.find("fc", "nextn.eh_proj"):
            head = ir.MtpHead(
                embedding_norm=mtp.norm("pre_fc_norm_embedding", "nextn.enorm"),
                hidden_norm=mtp.norm("pre_fc_norm_hidden", "nextn.hnorm"),
                embedding=joined,
                layer=layer(False, mtp.within("layers.0.")),
                head_input=mtp.norm("norm", "nextn.shared_head_norm"),
                after_norm=True,
            )
        layers = list(map(layer, recurrent, decoder.layers()))
        model = decoder.model("Qwen3.5 MoE", layers, chat=CHATML, skipped=SKIPPED)
        return replace(model, draft_head=head)

"""EAGLE-3: one Llama or Qwen3 layer that drafts another model's tokens, one at a time."""

from dataclasses import replace

from moe_adapters.toolkit import (
    HEAD_SKIPPED,
    draft_output,
    feed_forward,
    head_decoder,
    head_target,
    limits,
    listed,
)
from moe_sdk import ir


def _taps(config: ir.Config) -> list[int]:
    """These name the layers whose inputs are read, except in the section that SGLang reads."""
    key = "eagle_aux_hidden_state_layer_ids"
    inputs = listed(config, key, int) or listed(config, "target_layers", int)
    return [number - 1 for number in inputs] or listed(config.section("eagle_config"), key, int)


class Eagle3:
    architectures = (
        *("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "LlamaForCausalLM"),
        *("Eagle3Speculator", "Eagle3DraftModel", "eagle3"),
    )

    def describe_head(self, config: ir.Config) -> ir.DraftHead:
        if "fc.weight" not in config.shapes:  # some heads give a plain Llama as their class
            raise config.damaged("is no EAGLE-3 head, since it lacks the tensor fc.weight")
        decoder = head_decoder(config)
        top = replace(decoder.body, prefixes=("", ""))
        if decoder.layer_count != 1:
            raise config.unsupported(f"an EAGLE-3 head of {decoder.layer_count} layers")
        decoder.config.require("model_type", "llama", "qwen3")
        config.section("eagle_config").require("use_aux_hidden_state", True)
        source = top.within("midlayer." if top.find("midlayer.hidden_norm", "") else "layers.0.")
        source = source.within("", "blk.0.")
        attention = decoder.attention(
            source,
            decoder.rope(gguf_pairing="adjacent"),
            normed=source.find("self_attn.q_norm", "attn_q_norm") is not None,
        )
        if decoder.layer_types("full_attention", "sliding_attention") == ["sliding_attention"]:
            attention = replace(attention, window=decoder.config.count("sliding_window"))
        width = top.count("intermediate_size", "feed_forward_length")
        norms = ["input_norm", *(f"fc_norm.{each}" for each in range(limits.DRAFT_LAYERS))]
        held = [(name, "enc.output_norm" * (name == "input_norm")) for name in norms]
        return ir.EagleHead(
            taps=_taps(config),
            tap_norms=[top.norm(*names) for names in held if top.find(*names)],
            context=top.linear("fc", "fc"),
            embedding_norm=source.norm("input_layernorm", "attn_norm"),
            layer=ir.Layer(
                mixer_input=source.norm("hidden_norm", "attn_norm_2"),
                mixer=attention,
                feed_forward_input=source.norm("post_attention_layernorm", "ffn_norm"),
                feed_forward=feed_forward(source.within("mlp."), width),
            ),
            head_input=top.norm("norm", "output_norm"),
            normed_residual=config.flag("norm_before_residual", False),
            after_norm=config.flag("norm_output", False),
            embedding=top.find("embed_tokens", "token_embd"),
            output=draft_output(decoder),
            target=head_target(config, decoder),
            skipped=HEAD_SKIPPED,
        )

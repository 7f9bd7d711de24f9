"""Gemma 4, for text: a norm on both sides of each block, and a dense branch beside the Experts."""

from dataclasses import replace

from moe_adapters import markups
from moe_adapters.toolkit import (
    Decoder,
    RopeSettings,
    Source,
    feed_forward,
    limits,
    listed,
    mixture,
    read_rope,
    rope_section,
)
from moe_sdk import ir

_GELU = ir.Activation(function="gelu_tanh")
_TOWERS = (
    "model.vision_tower.*",
    "model.audio_tower.*",
    "model.embed_vision.*",
    "model.embed_audio.*",
)
# The small E models need these.
_UNSUPPORTED = (
    *("hidden_size_per_layer_input", "embedding_length_per_layer_input"),
    *("num_kv_shared_layers", "attention.shared_kv_layers"),
)


def _sliding_layers(decoder: Decoder) -> list[bool]:
    slides = listed(decoder.config, "attention.sliding_window_pattern", bool) or [
        kind == "sliding_attention"
        for kind in decoder.layer_types("sliding_attention", "full_attention")
    ]
    slides = slides or [number % 6 != 5 for number in range(decoder.layer_count)]
    return [*slides[: decoder.layer_count - 1], False]  # as transformers insists


def _head_shape(decoder: Decoder, number: int, *, slides: bool) -> tuple[int, int]:
    """The size of a layer's heads, and its KV heads."""
    config, most = decoder.config, limits.HEAD_SIZE
    if decoder.is_gguf:
        kv_heads = listed(config, "attention.head_count_kv", int) or [decoder.heads]
        size = config.count("attention.key_length" + "_swa" * slides, most=most)
        return size, kv_heads[min(number, len(kv_heads) - 1)]
    size, heads = config.count("head_dim", 256, most=most), config.count("num_key_value_heads", 4)
    if "per_layer_config" in config:  # as transformers saves them
        layers = config.section("per_layer_config")
        own = layers.section(next((key for key in layers if int(key) == number), ""))
        if other := set(own) - {"head_dim", "num_key_value_heads"}:
            raise config.unsupported(f"{min(other)!r} in per_layer_config")
        size, heads = (
            own.count("head_dim", size, most=most),
            own.count("num_key_value_heads", heads),
        )
    elif not slides:
        size = config.count("global_head_dim", 512, most=most)
        if config.flag("attention_k_eq_v", False):
            heads = config.count("num_global_key_value_heads", heads)
    return size, heads


def _rope(decoder: Decoder, size: int, *, slides: bool) -> ir.Rope:
    config = decoder.config
    section = rope_section(config).section("sliding_attention" if slides else "full_attention")
    if decoder.is_gguf:  # its divisors stop the pairs that do not turn
        config.require("rope.dimension_count" + "_swa" * slides, size)
        settings = read_rope(config, section=section)
        if slides:
            theta = config.number("rope.freq_base_swa", 1e4)
            settings = replace(settings, theta=theta, kind="default", divisors=None)
        return settings.rope(size, "half")
    is_proportional = (
        section.text("rope_type", "default" if slides else "proportional") == "proportional"
    )
    if not is_proportional:
        section.require("partial_rotary_factor", 1)
        return read_rope(config, section=section).rope(size, "half")
    settings = RopeSettings(
        theta=section.number("rope_theta", 1e6), kind="linear", factor=section.number("factor", 1)
    )
    rope = settings.rope(size, "half")
    turned = int(section.number("partial_rotary_factor", 1 if list(section) else 0.25) * size // 2)
    return replace(
        rope, frequencies=[each * (at < turned) for at, each in enumerate(rope.frequencies)]
    )


def _attention(decoder: Decoder, number: int, layer: Source, *, slides: bool) -> ir.Attention:
    size, kv_heads = _head_shape(decoder, number, slides=slides)
    rope = _rope(decoder, size, slides=slides)
    attention = decoder.attention(layer, rope, normed=True, head_size=size, kv_heads=kv_heads)
    lacks_values = decoder.is_gguf and not layer.find("", "attn_v|attn_qkv")
    shares_keys = decoder.config.flag("attention_k_eq_v", lacks_values) and not slides
    return replace(
        attention,
        value=attention.key if shares_keys else attention.value,
        value_epsilon=layer.epsilon,
        scale=1,
        window=layer.count("sliding_window", "attention.sliding_window", 512) if slides else None,
    )


def _without_factor(linear: ir.Linear) -> ir.Linear:
    return replace(linear, weight=replace(linear.weight, factor=None))


def _mixture(decoder: Decoder, layer: Source) -> ir.Mixture:
    width = layer.count("moe_intermediate_size", "expert_feed_forward_length")
    routed, gains = mixture(layer, width, _GELU), layer.weight("router.scale", "ffn_gate_inp.scale")
    norm = ir.Norm(weight=gains, epsilon=layer.epsilon, scale=decoder.hidden_size**-0.5)
    scales = layer.find("router.per_expert_scale", "ffn_down_exps.scale")
    if not decoder.is_gguf:
        return replace(routed, router_input=norm, expert_scales=scales)
    # A GGUF names those two vectors as it would the factors of matrices in NVFP4.
    experts = [replace(each, down=_without_factor(each.down)) for each in routed.experts]
    router = _without_factor(routed.router)
    return replace(routed, router=router, experts=experts, router_input=norm, expert_scales=scales)


def _feed_forward(decoder: Decoder, layer: Source) -> ir.Sublayer | ir.Parallel:
    width = layer.count("intermediate_size", "feed_forward_length")
    last_norm = layer.norm("post_feedforward_layernorm", "post_ffw_norm")
    dense = ir.Sublayer(
        input=layer.norm("pre_feedforward_layernorm", "ffn_norm"),
        block=feed_forward(layer.within("mlp."), width, activation=_GELU),
        output_norm=last_norm,
    )
    if not decoder.config.flag("enable_moe_block", bool(layer.find("", "ffn_gate_inp"))):
        return dense
    dense = replace(
        dense, output_norm=layer.norm("post_feedforward_layernorm_1", "post_ffw_norm_1")
    )
    routed = ir.Sublayer(
        input=layer.norm("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
        block=_mixture(decoder, layer),
        output_norm=layer.norm("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    )
    return ir.Parallel(sublayers=[dense, routed], output_norm=last_norm)


class Gemma4:
    architectures = ("gemma4", "gemma4_text")

    def describe(self, config: ir.Config) -> ir.ModelIR:
        decoder = Decoder(config)
        config = decoder.config
        for key in _UNSUPPORTED:
            config.require(key, 0)
        config.require("hidden_activation", "gelu_pytorch_tanh")
        config.require("use_bidirectional_attention", "vision")
        slides = _sliding_layers(decoder)

        def layer(number: int, source: Source) -> ir.Sequential:
            attention = ir.Sublayer(
                input=source.norm("input_layernorm", "attn_norm"),
                block=_attention(decoder, number, source, slides=slides[number]),
                output_norm=source.norm("post_attention_layernorm", "post_attention_norm"),
            )
            gain = source.find("layer_scalar", "layer_output_scale")
            return ir.Sequential(sublayers=[attention, _feed_forward(decoder, source)], gain=gain)

        layers = [layer(*each) for each in enumerate(decoder.layers())]
        return replace(
            decoder.model("Gemma 4", layers, chat=markups.GEMMA4, skipped=_TOWERS, tied=True),
            embedding_scale=decoder.hidden_size**0.5,
            logit_cap=config.number("final_logit_softcapping", 0) or None,
        )

"""DeepSeek-V2-Lite: latent attention, shared Experts, and dense layers first."""

from dataclasses import replace

from moe_adapters import _limits
from moe_adapters._decoder import Decoder, plain_layer
from moe_adapters._experts import feed_forward, mixture, with_routing
from moe_adapters._rope import read_rope, rope_section, yarn_magnitude
from moe_adapters._source import Source
from moe_sdk import ir

# The norms inside attention have this epsilon, whatever the settings say.
_INNER_EPSILON = 1e-6


def _rope_and_gain(top: Source) -> tuple[ir.Rope, float]:
    """YaRN's magnitude goes into the softmax's scale, squared, and not into the rope."""
    config, settings = top.config, read_rope(top.config)
    strength = rope_section(config).number("mscale_all_dim", 0)
    if top.is_gguf:
        strength = config.number("rope.scaling.yarn_log_multiplier", 0) / 0.1
        settings = replace(settings, magnitude=1) if strength else settings
    width = top.count("qk_rope_head_dim", "rope.dimension_count", most=_limits.HEAD_SIZE)
    return settings.rope(width, "adjacent"), yarn_magnitude(settings.factor, strength) ** 2


def _maps(
    source: Source, heads: int, key_size: int, value_size: int
) -> tuple[list[ir.Weight], list[ir.Weight]]:
    both = source.find("kv_b_proj", "attn_kv_b")
    if source.is_gguf and source.find("", "attn_k_b"):
        keys, values = source.weight("", "attn_k_b"), source.weight("", "attn_v_b")
        return (
            [replace(keys, index=head) for head in range(heads)],
            [replace(values, index=head) for head in range(heads)],
        )
    both = both or source.weight("kv_b_proj", "attn_kv_b")
    total = heads * (key_size + value_size)
    firsts = range(0, total, key_size + value_size)
    return (
        [replace(both, rows=(first, total), transposed=True) for first in firsts],
        [replace(both, rows=(first + key_size, total)) for first in firsts],
    )


def _attention(source: Source, heads: int, rope: ir.Rope, gain: float) -> ir.LatentAttention:
    turned = 2 * len(rope.frequencies)
    # A GGUF with separate key and value maps gives the latent's sizes under the usual keys.
    key_size = source.count("qk_nope_head_dim", "attention.key_length_mla|attention.key_length")
    key_size -= turned if source.is_gguf else 0
    value_size = source.count("v_head_dim", "attention.value_length_mla|attention.value_length")
    key_maps, value_maps = _maps(source, heads, key_size, value_size)
    bottleneck = None
    if rank := source.count("q_lora_rank", "attention.q_lora_rank", 0, least=0):
        down, norm = (
            source.linear("q_a_proj", "attn_q_a"),
            source.norm("q_a_layernorm", "attn_q_a_norm"),
        )
        bottleneck = ir.Bottleneck(down=down, norm=norm, size=rank)
    return ir.LatentAttention(
        bottleneck=bottleneck,
        query=source.linear("q_b_proj", "attn_q_b") if rank else source.linear("q_proj", "attn_q"),
        latent=source.linear("kv_a_proj_with_mqa", "attn_kv_a_mqa"),
        latent_norm=source.norm("kv_a_layernorm", "attn_kv_a_norm"),
        key_maps=key_maps,
        value_maps=value_maps,
        output=source.linear("o_proj", "attn_output"),
        latent_size=source.count("kv_lora_rank", "attention.kv_lora_rank"),
        key_size=key_size,
        value_size=value_size,
        scale=gain * (key_size + turned) ** -0.5,
        rope=rope,
    )


def _mixture(source: Source) -> ir.Mixture:
    width = source.count("moe_intermediate_size", "expert_feed_forward_length")
    shared_width = width * source.count("n_shared_experts", "expert_shared_count", 0, least=0)
    shared = feed_forward(source.within("shared_experts."), shared_width, "_shexp")
    experts = with_routing(mixture(source, width), source, renormalise=False)
    return replace(experts, shared=shared if shared_width else None)


class DeepseekV2:
    architectures = ("deepseek_v2", "deepseek2")

    def describe(self, config: ir.Config) -> ir.ModelIR:
        config.require("topk_method", "greedy", "group_limited_greedy")
        # transformers ignores these settings and DeepSeek's code does not.
        config.require("moe_layer_freq", 1)
        config.require("norm_topk_prob", False)
        config.require("scoring_func", "softmax")
        config.require("attention.temperature_scale", 0)
        larger = config.count("attention.q_lora_rank", 0, least=0) > 0
        if larger and "expert_group_count" not in config:
            raise config.unsupported("a file that does not say how its Experts are grouped")
        decoder = Decoder(config)
        top = decoder.top
        rope, gain = _rope_and_gain(top)
        dense_layers = top.count("first_k_dense_replace", "leading_dense_block_count", 0, least=0)

        def layer(number: int, source: Source) -> ir.Layer:
            inner = replace(source.within("self_attn."), epsilon=_INNER_EPSILON)
            attention = _attention(inner, decoder.heads, rope, gain)
            if number >= dense_layers:
                return plain_layer(source, attention, _mixture(source.within("mlp.")))
            width = top.count("intermediate_size", "feed_forward_length")
            return plain_layer(source, attention, feed_forward(source.within("mlp."), width))

        layers = [layer(*each) for each in enumerate(decoder.layers())]
        # Some GGUFs hold the key and value maps both fused and separate.
        split = "blk.0.attn_k_b.weight" in config.shapes
        return decoder.model("DeepSeek-V2", layers, skipped=["*.attn_kv_b.weight"] * split)

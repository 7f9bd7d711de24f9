"""The mixers other than plain attention, under the names that their families share."""

import math
from dataclasses import replace
from typing import Literal

from moe_adapters.toolkit import limits
from moe_adapters.toolkit._decoder import Decoder
from moe_adapters.toolkit._rope import read_rope, rope_section, yarn_magnitude
from moe_adapters.toolkit._source import Source, listed, rows_of
from moe_sdk import ir

# The norms inside latent attention have this epsilon, whatever the settings say.
_INNER_EPSILON = 1e-6


def _rope_and_gain(source: Source) -> tuple[ir.Rope, float]:
    """YaRN's magnitude goes into the softmax's scale, squared, and not into the rope."""
    config, settings = source.config, read_rope(source.config)
    strength = rope_section(config).number("mscale_all_dim", 0)
    if source.is_gguf:
        strength = config.number("rope.scaling.yarn_log_multiplier", 0) / 0.1
        settings = replace(settings, magnitude=1) if strength else settings
        # Kimi K2's first GGUFs were written before there was a key for this.
        if (config.count("expert_count", 0, least=0), settings.factor) == (384, 32):
            settings = replace(settings, fast_turns=config.number("rope.scaling.yarn_beta_fast", 1))
    width = source.count("qk_rope_head_dim", "rope.dimension_count", most=limits.HEAD_SIZE)
    rope = settings.rope(width, "adjacent" if config.flag("rope_interleave", True) else "half")
    return rope, yarn_magnitude(settings.factor, strength) ** 2


def _maps(
    source: Source, heads: int, key_size: int, value_size: int
) -> tuple[list[ir.Weight], list[ir.Weight]]:
    if source.is_gguf and source.find("", "attn_k_b"):
        keys, values = source.weight("", "attn_k_b"), source.weight("", "attn_v_b")
        return (
            [replace(keys, index=head) for head in range(heads)],
            [replace(values, index=head) for head in range(heads)],
        )
    both = source.weight("kv_b_proj", "attn_kv_b")
    total = heads * (key_size + value_size)
    firsts = range(0, total, key_size + value_size)
    return (
        [replace(both, rows=(first, total), transposed=True) for first in firsts],
        [replace(both, rows=(first + key_size, total)) for first in firsts],
    )


def latent_attention(decoder: Decoder, layer: Source) -> ir.LatentAttention:
    """DeepSeek's, with its rope."""
    source = replace(layer.within("self_attn."), epsilon=_INNER_EPSILON)
    source.config.require("attention.temperature_scale", 0)
    rope, gain = _rope_and_gain(source)
    turned = 2 * len(rope.frequencies)
    # A GGUF with separate key and value maps gives the latent's sizes under the usual keys.
    key_size = source.count("qk_nope_head_dim", "attention.key_length_mla|attention.key_length")
    key_size -= turned if source.is_gguf else 0
    value_size = source.count("v_head_dim", "attention.value_length_mla|attention.value_length")
    key_maps, value_maps = _maps(source, decoder.heads, key_size, value_size)
    bottleneck = None
    if rank := source.count("q_lora_rank", "attention.q_lora_rank", 0, least=0):
        bottleneck = ir.Bottleneck(
            down=source.linear("q_a_proj", "attn_q_a"),
            norm=source.norm("q_a_layernorm", "attn_q_a_norm"),
            size=rank,
        )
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


def delta_net(layer: Source, gate: Literal["silu", "sigmoid"] = "silu") -> ir.DeltaNet:
    """Qwen's, with its projections apart as in Qwen3.5, or grouped as in Qwen3-Next."""
    source = layer.within("linear_attn.")
    value_heads = source.count("linear_num_value_heads", "ssm.time_step_rank")
    value_size = source.count("linear_value_head_dim", "ssm.inner_size")
    groups_gates = source.find("in_proj_qkvz", "ssm_in")
    groups_steps = source.find("in_proj_ba", "ssm_ba")
    return ir.DeltaNet(
        query_key_value=source.linear("in_proj_qkv|in_proj_qkvz", "attn_qkv|ssm_in"),
        convolution=ir.Convolution(
            weight=source.weight("conv1d", "ssm_conv1d"),
            taps=source.count("linear_conv_kernel_dim", "ssm.conv_kernel"),
        ),
        step=source.linear("in_proj_a|in_proj_ba", "ssm_alpha|ssm_ba"),
        step_bias=source.weight("dt_bias", "ssm_dt.bias|ssm_dt"),
        decay=source.weight("A_log", "ssm_a"),
        strength=None if groups_steps else source.linear("in_proj_b", "ssm_beta"),
        norm=replace(source.norm("norm", "ssm_norm"), offset=0),
        gate=None if groups_gates else source.linear("in_proj_z", "attn_gate"),
        output=source.linear("out_proj", "ssm_out"),
        key_heads=source.count("linear_num_key_heads", "ssm.group_count"),
        value_heads=value_heads,
        key_size=source.count("linear_key_head_dim", "ssm.state_size"),
        value_size=value_size // value_heads if source.is_gguf else value_size,
        gate_activation=gate,
        # The converter takes the exponential, and reorders the value heads unless they are grouped.
        decay_is_logarithm=not source.is_gguf,
        heads_cycle=source.is_gguf and source.config.flag("ssm.v_head_reordered", not groups_steps),
    )


def mamba2(source: Source) -> ir.Mamba2:
    """With Nemotron's or Granite's settings. `source` has the block's prefix."""
    config = source.config
    config.require("mamba_hidden_act", "silu")
    heads = source.count("mamba_num_heads|mamba_n_heads", "ssm.time_step_rank")
    size = source.count("mamba_head_dim|mamba_d_head", "ssm.inner_size")
    size //= heads if source.is_gguf else 1
    groups = source.count("mamba_n_groups|n_groups", "ssm.group_count")
    state_size = source.count("ssm_state_size|mamba_d_state", "ssm.state_size")
    width = heads * size
    first_step = 2 * width + 2 * groups * state_size
    fused, convolution = source.linear("in_proj", "ssm_in"), source.linear("conv1d", "ssm_conv1d")
    limit_key = source.key("mamba_dt_limit|time_step_limit", "")
    if len(step_limits := listed(config, limit_key, float) or [0, math.inf]) != 2:
        raise config.damaged(f"{limit_key!r} must list two numbers")
    return ir.Mamba2(
        gate=rows_of(fused, 0, first_step + heads),
        input=rows_of(fused, width, first_step + heads),
        step=rows_of(fused, first_step, first_step + heads),
        convolution=ir.Convolution(
            weight=convolution.weight,
            bias=convolution.bias,
            taps=source.count("mamba_d_conv|conv_kernel", "ssm.conv_kernel"),
        ),
        step_bias=source.weight("dt_bias", "ssm_dt.bias"),
        decay=source.weight("A_log", "ssm_a"),
        skip=source.weight("D", "ssm_d"),
        norm=source.norm("norm", "ssm_norm"),
        output=source.linear("out_proj", "ssm_out"),
        heads=heads,
        head_size=size,
        groups=groups,
        state_size=state_size,
        least_step=step_limits[0],
        most_step=step_limits[1],
        decay_is_logarithm=not source.is_gguf,  # the converter takes the exponential
    )

"""The names and shapes of each family's tensors, as its official checkpoints have them.

A layout is a tree of dicts, whose keys join with dots into names and whose leaves are shapes.
Nothing here comes from moe_sdk, and `reference.load` fails unless transformers agrees.
"""

import itertools
import math
from types import SimpleNamespace
from typing import Any


def flatten(tree, prefix=""):
    flat = {}
    for key, value in tree.items():
        name = f"{prefix}{key}"
        flat |= flatten(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def _linear(rows, columns, bias=False):
    return {"weight": (rows, columns)} | ({"bias": (rows,)} if bias else {})


def _norms(size, *names):
    return {name: {"weight": (size,)} for name in names}


def _mlp(c, width, names=("gate_proj", "up_proj", "down_proj"), bias=False):
    gate, up, down = names
    wide = _linear(width, c.hidden_size, bias)
    return {gate: wide, up: wide, down: _linear(c.hidden_size, width, bias)}


def _each(count, layout):
    return dict.fromkeys(range(count), layout)


def head_size(c):
    return getattr(c, "head_dim", c.hidden_size // c.num_attention_heads)


def _attention(c, *, bias=False, gated=False):
    queries, keys = (head_size(c) * n for n in (c.num_attention_heads, c.num_key_value_heads))
    return {
        "q_proj": _linear(queries * (2 if gated else 1), c.hidden_size, bias),
        "k_proj": _linear(keys, c.hidden_size, bias),
        "v_proj": _linear(keys, c.hidden_size, bias),
        "o_proj": _linear(c.hidden_size, queries, bias),
    }


def _normed_attention(c, *, gated=False):
    return _attention(c, gated=gated) | _norms(head_size(c), "q_norm", "k_norm")


def _routed(c, experts, width):
    return {"gate": _linear(experts, c.hidden_size), "experts": _each(experts, _mlp(c, width))}


def _body(c, layer):
    norms = _norms(c.hidden_size, "input_layernorm", "post_attention_layernorm")
    layers = {number: norms | layer(number) for number in range(c.num_hidden_layers)}
    return _norms(c.hidden_size, "norm") | {"layers": layers}


def _decoder(c, layer):
    table = _linear(c.vocab_size, c.hidden_size)
    head = {} if c.tie_word_embeddings else {"lm_head": table}
    return head | {"model": {"embed_tokens": table} | _body(c, layer)}


def _llama(c):
    mlp = _mlp(c, c.intermediate_size, bias=c.mlp_bias)
    return _decoder(c, lambda _: {"self_attn": _attention(c, bias=c.attention_bias), "mlp": mlp})


def _granite_mixture(c):
    experts, width = c.num_local_experts, c.intermediate_size
    return {
        "router.layer": _linear(experts, c.hidden_size),
        "input_linear.weight": (experts, 2 * width, c.hidden_size),
        "output_linear.weight": (experts, c.hidden_size, width),
    }


def _granite(c):
    attention = _attention(c, bias=c.attention_bias)
    return _decoder(c, lambda _: {"self_attn": attention, "block_sparse_moe": _granite_mixture(c)})


def _mamba(c, heads, head_size, groups, state_size, taps):
    width = heads * head_size
    channels = width + 2 * groups * state_size
    return (
        _norms(width, "norm")
        | dict.fromkeys(("A_log", "D", "dt_bias"), (heads,))
        | {
            "in_proj": _linear(width + channels + heads, c.hidden_size),
            "conv1d": {"weight": (channels, 1, taps), "bias": (channels,)},
            "out_proj": _linear(c.hidden_size, width),
        }
    )


def _granite_hybrid(c):
    sizes = (c.mamba_n_heads, c.mamba_d_head, c.mamba_n_groups, c.mamba_d_state, c.mamba_d_conv)
    mixers = {"mamba": {"mamba": _mamba(c, *sizes)}, "attention": {"self_attn": _attention(c)}}
    rest = {"block_sparse_moe": _granite_mixture(c)} if c.num_local_experts else {}
    rest["shared_mlp"] = {
        "input_linear": _linear(2 * c.shared_intermediate_size, c.hidden_size),
        "output_linear": _linear(c.hidden_size, c.shared_intermediate_size),
    }
    return _decoder(c, lambda number: mixers[c.layer_types[number]] | rest)


def _biased_gate(c):
    bias = {"e_score_correction_bias": (c.n_routed_experts,)}
    return {"gate": _linear(c.n_routed_experts, c.hidden_size) | bias}


def _nemotron(c):
    size, latent = c.hidden_size, getattr(c, "moe_latent_size", None)

    def mlp(width, size=size):
        return {"up_proj": _linear(width, size), "down_proj": _linear(size, width)}

    mixture = _biased_gate(c) | {
        "experts": _each(c.n_routed_experts, mlp(c.moe_intermediate_size, latent or size)),
        "shared_experts": mlp(c.moe_shared_expert_intermediate_size),
    }
    if latent:
        mixture |= {
            "fc1_latent_proj": _linear(latent, size),
            "fc2_latent_proj": _linear(size, latent),
        }
    sizes = (c.mamba_num_heads, c.mamba_head_dim, c.n_groups, c.ssm_state_size, c.conv_kernel)
    blocks = {
        "M": _mamba(c, *sizes),
        "*": _attention(c),
        "E": mixture,
        "-": mlp(c.intermediate_size),
    }
    layers = [_norms(size, "norm") | {"mixer": blocks[each]} for each in c.hybrid_override_pattern]
    table = _linear(c.vocab_size, size)
    body = {"embeddings": table, "layers": dict(enumerate(layers))} | _norms(size, "norm_f")
    return {"backbone": body, "lm_head": table}


def _gemma(c):
    size, last = c.hidden_size, "post_feedforward_layernorm"
    rest = _norms(size, "pre_feedforward_layernorm", last)
    rest |= {"mlp": _mlp(c, c.intermediate_size), "layer_scalar": (1,)}
    if c.enable_moe_block:
        count, width = c.num_experts, c.moe_intermediate_size
        rest |= _norms(size, "pre_feedforward_layernorm_2", f"{last}_1", f"{last}_2") | {
            "router": {
                "proj": _linear(count, size),
                "scale": (size,),
                "per_expert_scale": (count,),
            },
            "experts": {
                "gate_up_proj": (count, 2 * width, size),
                "down_proj": (count, size, width),
            },
        }
    sizes = {"head_dim": c.global_head_dim, "num_key_value_heads": c.num_global_key_value_heads}
    full = _normed_attention(SimpleNamespace(**vars(c) | sizes))
    del full["v_proj"]
    attention = {"sliding_attention": _normed_attention(c), "full_attention": full}
    body = _body(c, lambda number: {"self_attn": attention[c.layer_types[number]]} | rest)
    return {"model.language_model": {"embed_tokens": _linear(c.vocab_size, size)} | body}


def _numbered_mixture(c):
    experts = _each(c.num_local_experts, _mlp(c, c.intermediate_size, ("w1", "w3", "w2")))
    return {"gate": _linear(c.num_local_experts, c.hidden_size), "experts": experts}


def _mixtral(c):
    layer = {"self_attn": _attention(c), "block_sparse_moe": _numbered_mixture(c)}
    return _decoder(c, lambda _: layer)


def _olmoe(c):
    attention = _attention(c) | _norms(c.hidden_size, "q_norm")
    attention |= _norms(head_size(c) * c.num_key_value_heads, "k_norm")
    mixture = _routed(c, c.num_experts, c.intermediate_size)
    return _decoder(c, lambda _: {"self_attn": attention, "mlp": mixture})


def _qwen3(c):
    mixture = _routed(c, c.num_experts, c.moe_intermediate_size)
    return _decoder(c, lambda _: {"self_attn": _normed_attention(c), "mlp": mixture})


def _dense_qwen3(c):
    mlp = _mlp(c, c.intermediate_size)
    return _decoder(c, lambda _: {"self_attn": _normed_attention(c), "mlp": mlp})


def _minimax(c):
    queries, keys = (c.head_dim * n for n in (c.num_attention_heads, c.num_key_value_heads))
    attention = _attention(c) | _norms(queries, "q_norm") | _norms(keys, "k_norm")
    mixture = _numbered_mixture(c) | {"e_score_correction_bias": (c.num_local_experts,)}
    return _decoder(c, lambda _: {"self_attn": attention, "block_sparse_moe": mixture})


def _gpt_oss(c):
    experts, width = c.num_local_experts, c.intermediate_size
    mixture = {
        "router": _linear(experts, c.hidden_size, bias=True),
        "experts.gate_up_proj": (experts, c.hidden_size, 2 * width),
        "experts.gate_up_proj_bias": (experts, 2 * width),
        "experts.down_proj": (experts, width, c.hidden_size),
        "experts.down_proj_bias": (experts, c.hidden_size),
    }
    attention = _attention(c, bias=True) | {"sinks": (c.num_attention_heads,)}
    return _decoder(c, lambda _: {"self_attn": attention, "mlp": mixture})


def _dense_first(c, attention, *, biased):
    width = c.moe_intermediate_size
    dense, mixture = _mlp(c, c.intermediate_size), _routed(c, c.n_routed_experts, width)
    mixture |= _biased_gate(c) if biased else {}
    mixture["shared_experts"] = _mlp(c, c.n_shared_experts * width)

    def layer(number):
        is_dense = number < c.first_k_dense_replace
        return {"self_attn": attention, "mlp": dense if is_dense else mixture}

    return _decoder(c, layer)


def _latent_attention(c):
    heads, rank = c.num_attention_heads, c.q_lora_rank
    queries = heads * (c.qk_nope_head_dim + c.qk_rope_head_dim)
    query = {"q_proj": _linear(queries, c.hidden_size)}
    if rank:
        query = {"q_a_proj": _linear(rank, c.hidden_size), "q_b_proj": _linear(queries, rank)}
        query |= _norms(rank, "q_a_layernorm")
    return (
        _norms(c.kv_lora_rank, "kv_a_layernorm")
        | query
        | {
            "kv_a_proj_with_mqa": _linear(c.kv_lora_rank + c.qk_rope_head_dim, c.hidden_size),
            "kv_b_proj": _linear(heads * (c.qk_nope_head_dim + c.v_head_dim), c.kv_lora_rank),
            "o_proj": _linear(c.hidden_size, heads * c.v_head_dim),
        }
    )


def _deepseek_v2(c):
    return _dense_first(c, _latent_attention(c), biased=False)


def _deepseek_v3(c):
    return _dense_first(c, _latent_attention(c), biased=True)


def _glm(c):
    attention = _attention(c, bias=c.attention_bias) | {"o_proj": _attention(c)["o_proj"]}
    attention |= _norms(c.head_dim, "q_norm", "k_norm") if c.use_qk_norm else {}
    return _dense_first(c, attention, biased=True)


def _deepseek_v4(c):
    size, queries = c.hidden_size, c.num_attention_heads * c.head_dim
    expert = _mlp(c, c.moe_intermediate_size, ("w1", "w3", "w2"))

    def mixer(name, rows, scales):
        fn = (rows, c.hc_mult * size)
        return {f"hc_{name}_fn": fn, f"hc_{name}_base": (rows,), f"hc_{name}_scale": (scales,)}

    def compressor(ratio, width):
        rows = width * (2 if ratio == 4 else 1)  # groups of four overlap
        maps = dict.fromkeys(("wkv", "wgate"), _linear(rows, size))
        return maps | {"ape": (ratio, rows)} | _norms(width, "norm")

    def layer(number):
        attention = _norms(c.q_lora_rank, "q_norm") | _norms(c.head_dim, "kv_norm")
        attention |= {
            "attn_sink": (c.num_attention_heads,),
            "wq_a": _linear(c.q_lora_rank, size),
            "wq_b": _linear(queries, c.q_lora_rank),
            "wkv": _linear(c.head_dim, size),
            "wo_a": _linear(c.o_groups * c.o_lora_rank, queries // c.o_groups),
            "wo_b": _linear(size, c.o_groups * c.o_lora_rank),
        }
        if ratio := c.compress_ratios[number]:
            attention["compressor"] = compressor(ratio, c.head_dim)
        if ratio == 4:
            attention["indexer"] = {
                "compressor": compressor(ratio, c.index_head_dim),
                "weights_proj": _linear(c.index_n_heads, size),
                "wq_b": _linear(c.index_n_heads * c.index_head_dim, c.q_lora_rank),
            }
        gate = _linear(c.n_routed_experts, size, bias=number >= c.num_hash_layers)
        if number < c.num_hash_layers:
            gate["tid2eid"] = (c.vocab_size, c.num_experts_per_tok)
        ffn = {"gate": gate, "experts": _each(c.n_routed_experts, expert), "shared_experts": expert}
        mixes = (2 + c.hc_mult) * c.hc_mult
        mixers = mixer("attn", mixes, 3) | mixer("ffn", mixes, 3)
        return {"attn": attention, "ffn": ffn} | mixers | _norms(size, "attn_norm", "ffn_norm")

    tables = dict.fromkeys(("embed", "head"), _linear(c.vocab_size, size))
    layers = {number: layer(number) for number in range(c.num_hidden_layers)}
    return tables | {"layers": layers} | mixer("head", c.hc_mult, 1) | _norms(size, "norm")


def _qwen_mlp(c):
    if not hasattr(c, "num_experts"):
        return _mlp(c, c.intermediate_size)
    size, width = c.hidden_size, c.moe_intermediate_size
    return {
        "gate": _linear(c.num_experts, size),
        "experts": {
            "gate_up_proj": (c.num_experts, 2 * width, size),
            "down_proj": (c.num_experts, size, width),
        },
        "shared_expert": _mlp(c, c.shared_expert_intermediate_size),
        "shared_expert_gate": _linear(1, size),
    }


def _qwen_layer(c, number):
    size, heads, mixture = c.hidden_size, c.linear_num_value_heads, _qwen_mlp(c)
    if c.layer_types[number] != "linear_attention":
        return {"self_attn": _normed_attention(c, gated=True), "mlp": mixture}
    values = heads * c.linear_value_head_dim
    channels = 2 * c.linear_num_key_heads * c.linear_key_head_dim + values
    recurrence = _norms(c.linear_value_head_dim, "norm") | {
        "A_log": (heads,),
        "dt_bias": (heads,),
        "conv1d.weight": (channels, 1, c.linear_conv_kernel_dim),
        "in_proj_a": _linear(heads, size),
        "in_proj_b": _linear(heads, size),
        "in_proj_qkv": _linear(channels, size),
        "in_proj_z": _linear(values, size),
        "out_proj": _linear(size, values),
    }
    return {"linear_attn": recurrence, "mlp": mixture}


def _qwen3_next(c):
    def layer(number):
        parts = _qwen_layer(c, number)
        parts["mlp"] |= _routed(c, c.num_experts, c.moe_intermediate_size)
        for fused, names in (
            {"qkvz": ("qkv", "z"), "ba": "ba"} if "linear_attn" in parts else {}
        ).items():
            rows = sum(parts["linear_attn"].pop(f"in_proj_{name}")["weight"][0] for name in names)
            parts["linear_attn"][f"in_proj_{fused}"] = _linear(rows, c.hidden_size)
        return parts

    return _decoder(c, layer)


def _with_vision(c, body):
    """One tensor stands for the vision tower, which the package skips."""
    table = _linear(c.vocab_size, c.hidden_size)
    language = {"embed_tokens": table} | body
    return {
        "model.language_model": language,
        "model.visual.pos_embed": _linear(4, 8),
        "lm_head": table,
    }


def _qwen3_5(c):
    return _with_vision(c, _body(c, lambda number: _qwen_layer(c, number)))


def ngram_table_sizes(c):
    """The rows of each head: the first primes from the base upward."""
    numbers = itertools.count(c.ngram_vocab_size_base)
    primes = (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return list(itertools.islice(primes, (c.ngram_size - 1) * c.heads_per_ngram))


def _ngrams(c):
    sizes, streams = ngram_table_sizes(c), c.hc_count * c.hidden_size
    rows = sum(sizes) + -sum(sizes) % c.make_ngram_vocab_size_divisible_by
    shard = _linear(rows // c.split_ngram_parts, c.ple_embed_dim // len(sizes))
    return _norms(streams, "norm_conv", "norm_key", "norm_query") | {
        "conv1d.weight": (streams, 1, c.ple_conv_kernel_size),
        "key_proj": _linear(streams, c.ple_embed_dim),
        "value_proj": _linear(c.hidden_size, c.ple_embed_dim),
        "ple_embedding": {
            "layer_multipliers": (c.ngram_size,),
            "ngram_heads_offsets": (len(sizes),),
            "ngram_heads_vocab_sizes": (len(sizes),),
            "ngram_embedding": {f"shard_{n}": shard for n in range(c.split_ngram_parts)},
        },
    }


def _qwen4(c):
    streams = c.hc_count * c.hidden_size
    mixer = _norms(streams, "hc_norm") | {
        "input_mix_weight_down": _linear(c.hc_lowrank, streams),
        "input_mix_weight_up": _linear(streams, c.hc_lowrank),
    }
    connection = mixer | {"block_inject_weight": _linear(c.hc_count, streams)}
    indexer = _norms(c.indexer_head_dim, "q_layernorm", "k_layernorm")
    rows = (c.indexer_n_heads + c.indexer_kv_heads) * c.indexer_head_dim
    indexer["index_qk_proj"] = _linear(rows, c.hidden_size)

    def layer(number):
        parts = _qwen_layer(c, number)
        if "self_attn" in parts:
            parts["self_attn"]["indexer"] = indexer
        if number + 1 in getattr(c, "ple_layer_ids", ()):
            parts["ple"] = _ngrams(c)
        return parts | dict.fromkeys(("attn_hyper_connection", "mlp_hyper_connection"), connection)

    layers = {number: layer(number) for number in range(c.num_hidden_layers)}
    return _with_vision(c, {"layers": layers, "hyper_connection_mixer": mixer})


def _dflash(c):
    body = _body(
        c, lambda _: {"self_attn": _normed_attention(c), "mlp": _mlp(c, c.intermediate_size)}
    )
    fc = _linear(c.hidden_size, len(c.target_layer_ids) * c.hidden_size)
    return body | {"fc": fc} | _norms(c.hidden_size, "hidden_norm")


_LAYOUTS = {
    "llama": _llama,
    "granitemoe": _granite,
    "mixtral": _mixtral,
    "olmoe": _olmoe,
    "qwen3_moe": _qwen3,
    "gpt_oss": _gpt_oss,
    "deepseek_v2": _deepseek_v2,
    "deepseek_v4": _deepseek_v4,
    "qwen3_5_moe": _qwen3_5,
    "qwen4_exp": _qwen4,
    "qwen4_moe": _qwen4,
    "qwen4": _qwen4,
    "qwen3": _dense_qwen3,
    "qwen3_5": _qwen3_5,
    "qwen3_next": _qwen3_next,
    "deepseek_v3": _deepseek_v3,
    "glm4_moe_lite": _deepseek_v3,
    "glm4_moe": _glm,
    "minimax_m2": _minimax,
    "nemotron_h": _nemotron,
    "granitemoehybrid": _granite_hybrid,
    "gemma4": _gemma,
    "dflash": _dflash,
}


def shapes(family: str, settings: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return flatten(_LAYOUTS[family](SimpleNamespace(**settings)))

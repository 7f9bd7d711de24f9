"""The names and shapes of each family's tensors, as its official checkpoints have them.

A layout is a tree of dicts, whose keys join with dots into names and whose leaves are shapes.
Nothing here comes from moe_sdk, and `reference.load` fails unless transformers agrees.
"""

import itertools
import math
from types import SimpleNamespace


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


def _granite(c):
    experts, width = c.num_local_experts, c.intermediate_size
    mixture = {
        "router.layer": _linear(experts, c.hidden_size),
        "input_linear.weight": (experts, 2 * width, c.hidden_size),
        "output_linear.weight": (experts, c.hidden_size, width),
    }
    attention = _attention(c, bias=c.attention_bias)
    return _decoder(c, lambda _: {"self_attn": attention, "block_sparse_moe": mixture})


def _mixtral(c):
    experts = _each(c.num_local_experts, _mlp(c, c.intermediate_size, ("w1", "w3", "w2")))
    mixture = {"gate": _linear(c.num_local_experts, c.hidden_size), "experts": experts}
    return _decoder(c, lambda _: {"self_attn": _attention(c), "block_sparse_moe": mixture})


def _olmoe(c):
    attention = _attention(c) | _norms(c.hidden_size, "q_norm")
    attention |= _norms(head_size(c) * c.num_key_value_heads, "k_norm")
    mixture = _routed(c, c.num_experts, c.intermediate_size)
    return _decoder(c, lambda _: {"self_attn": attention, "mlp": mixture})


def _qwen3(c):
    mixture = _routed(c, c.num_experts, c.moe_intermediate_size)
    return _decoder(c, lambda _: {"self_attn": _normed_attention(c), "mlp": mixture})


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


def _deepseek_v2(c):
    heads, width = c.num_attention_heads, c.moe_intermediate_size
    attention = _norms(c.kv_lora_rank, "kv_a_layernorm") | {
        "q_proj": _linear(heads * (c.qk_nope_head_dim + c.qk_rope_head_dim), c.hidden_size),
        "kv_a_proj_with_mqa": _linear(c.kv_lora_rank + c.qk_rope_head_dim, c.hidden_size),
        "kv_b_proj": _linear(heads * (c.qk_nope_head_dim + c.v_head_dim), c.kv_lora_rank),
        "o_proj": _linear(c.hidden_size, heads * c.v_head_dim),
    }
    dense, mixture = _mlp(c, c.intermediate_size), _routed(c, c.n_routed_experts, width)
    mixture["shared_experts"] = _mlp(c, c.n_shared_experts * width)

    def layer(number):
        is_dense = number < c.first_k_dense_replace
        return {"self_attn": attention, "mlp": dense if is_dense else mixture}

    return _decoder(c, layer)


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


def _qwen_layer(c, number):
    size, heads, width = c.hidden_size, c.linear_num_value_heads, c.moe_intermediate_size
    mixture = {
        "gate": _linear(c.num_experts, size),
        "experts.gate_up_proj": (c.num_experts, 2 * width, size),
        "experts.down_proj": (c.num_experts, size, width),
        "shared_expert": _mlp(c, c.shared_expert_intermediate_size),
        "shared_expert_gate": _linear(1, size),
    }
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
        if number + 1 in c.ple_layer_ids:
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
    "dflash": _dflash,
}


def shapes(family, settings):
    return flatten(_LAYOUTS[family](SimpleNamespace(**settings)))

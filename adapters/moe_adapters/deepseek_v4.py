"""DeepSeek-V4-Flash: four mixed streams, compressed attention, and hashed routing at first."""

import itertools
from dataclasses import replace

from moe_adapters import markups
from moe_adapters.toolkit import (
    Decoder,
    RopeSettings,
    Source,
    feed_forward,
    head_target,
    limits,
    listed,
    mixture,
    read_rope,
    rope_section,
    with_routing,
)
from moe_sdk import ir

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
# The official settings tell a layer's kind by its ratio.
_KINDS = {0: "sliding_attention", 4: _SPARSE, 128: _HEAVY}
# The heads that draft tokens: MTP, or DSpark.
_SKIPPED = ("mtp.*", "model.mtp.*")


def _attention_kinds(decoder: Decoder) -> list[str]:
    config = decoder.config
    if kinds := decoder.layer_types(*_KINDS.values()):
        return kinds
    key = decoder.top.key("compress_ratios", "attention.compress_ratios")
    ratios = listed(config, key, int)[: decoder.layer_count]
    if len(ratios) < decoder.layer_count:
        raise config.damaged(f"{key!r} must list all {decoder.layer_count} layers")
    if unknown := set(ratios) - set(_KINDS):
        raise config.unsupported(f"{key} = {min(unknown)}")
    return [_KINDS[ratio] for ratio in ratios]


def _ratio(config: ir.Config, kind: str) -> int:
    key, usual = ("compress_rate_csa", 4) if kind == _SPARSE else ("compress_rate_hca", 128)
    return config.count(key, config.section("compress_rates").count(kind, usual))


def _rope_settings(decoder: Decoder) -> tuple[RopeSettings, RopeSettings]:
    """The rope of the layers that have only a window, and the rope of the compressed layers."""
    config, section = decoder.config, rope_section(decoder.config)
    if "main" in section and "compress" in section:  # as transformers saves them
        main, compress = (section.section(name) for name in ("main", "compress"))
        return read_rope(config, section=main), read_rope(config, section=compress)
    scaled = read_rope(config)
    return RopeSettings(theta=decoder.top.number("rope_theta", "rope.freq_base", 1e4)), replace(
        scaled,
        theta=decoder.top.number("compress_rope_theta", "attention.compress_rope_freq_base", 16e4),
        magnitude=section.number("attention_factor", 1),
    )


def _rope_width(decoder: Decoder) -> int:
    config, size = decoder.config, decoder.head_size
    share = config.count("qk_rope_head_dim", size // 8, most=size) / size
    share = config.number("partial_rotary_factor", share)
    for name in ("main", "compress"):
        rope_section(config).section(name).require("partial_rotary_factor", share)
    return config.count("rope.dimension_count", int(size * share), most=size)


def _compressor(source: Source, size: int, kind: str, rope: ir.Rope) -> ir.Compressor:
    return ir.Compressor(
        value=source.linear("wkv", "kv"),
        gate=source.linear("wgate", "gate"),
        slot_bias=source.weight("ape", "ape"),
        norm=source.norm("norm", "norm"),
        size=size,
        ratio=_ratio(source.config, kind),
        overlap=kind == _SPARSE,
        rope=replace(rope, start=size - 2 * len(rope.frequencies)),
    )


def _indexer(source: Source, rope: ir.Rope) -> ir.Indexer:
    size = source.count("index_head_dim", "attention.indexer.key_length", most=limits.HEAD_SIZE)
    keys = source.within("indexer.compressor.", "indexer_compressor_")
    return ir.Indexer(
        query=source.linear("indexer.wq_b", "indexer.attn_q_b"),
        head_weights=source.linear("indexer.weights_proj", "indexer.proj"),
        heads=source.count("index_n_heads", "attention.indexer.head_count"),
        keys=_compressor(keys, size, _SPARSE, rope),
        top_k=source.count("index_topk", "attention.indexer.top_k"),
    )


def _attention(decoder: Decoder, source: Source, kind: str, rope: ir.Rope) -> ir.Mixer:
    size = decoder.head_size
    groups = source.count("o_groups", "attention.output_group_count", most=decoder.heads)
    group_size = source.count("o_lora_rank", "attention.output_lora_rank")
    grouped, total = source.weight("wo_a", "attn_output_a"), groups * group_size
    compressor = source.within("compressor.", "attn_compressor_")
    return ir.CompressedAttention(
        bottleneck=ir.Bottleneck(
            down=source.linear("wq_a", "attn_q_a"),
            norm=source.norm("q_norm", "attn_q_a_norm"),
            size=source.count("q_lora_rank", "attention.q_lora_rank"),
        ),
        query=source.linear("wq_b", "attn_q_b"),
        key_value=source.linear("wkv", "attn_kv"),
        key_value_norm=source.norm("kv_norm|norm", "attn_kv_a_norm"),
        group_outputs=[replace(grouped, rows=(at, total)) for at in range(0, total, group_size)],
        group_size=group_size,
        output=source.linear("wo_b", "attn_output_b"),
        heads=decoder.heads,
        head_size=size,
        scale=size**-0.5,
        rope=rope,
        window=source.count("sliding_window", "attention.sliding_window"),
        sinks=source.weight("attn_sink", "attn_sinks"),
        compressor=_compressor(compressor, size, kind, rope) if kind in (_SPARSE, _HEAVY) else None,
        indexer=_indexer(source, rope) if kind == _SPARSE else None,
    )


def _mixture(source: Source, number: int, *, hashed: bool) -> ir.Mixture:
    def activation(gguf_key: str) -> ir.Activation:
        limits = listed(source.config, source.key("swiglu_limit", gguf_key), float) or [10]
        return ir.Activation(limit=limits[min(number, len(limits) - 1)])

    width = source.count("moe_intermediate_size", "expert_feed_forward_length")
    experts = replace(
        mixture(source, width, activation("swiglu_clamp_exp")),
        router=ir.Linear(source.weight("gate", "ffn_gate_inp")),  # its bias is only for choosing
        scoring="sqrt_softplus",
        scale=1.5,
        choice_bias=None if hashed else source.weight("gate.bias", "exp_probs_b.bias"),
        choices=source.weight("gate.tid2eid", "ffn_gate_tid2eid") if hashed else None,
        shared=feed_forward(
            source.within("shared_experts."), width, "_shexp", activation("swiglu_clamp_shexp")
        ),
    )
    return with_routing(experts, source, renormalise=True)


def _streams(source: Source, in_folder: str, in_gguf: str, norm: ir.Norm) -> ir.SinkhornStreams:
    weight, bias, scales = (
        source.weight(in_folder.replace("*", part), f"{in_gguf}_{part}")
        for part in ("fn", "base", "scale")
    )
    return ir.SinkhornStreams(
        weight=weight,
        bias=bias,
        scales=scales,
        epsilon=source.number("hc_eps", "hyper_connection.epsilon", 1e-6),
        iterations=source.count(
            "hc_sinkhorn_iters",
            "hyper_connection.sinkhorn_iterations",
            20,
            most=limits.SINKHORN_ITERATIONS,
        ),
        norm=norm,
    )


def _head_input(source: Source) -> ir.SinkhornStreams:
    norm = source.norm("norm", "output_norm")
    return _streams(source, "hc_head_*|hc_head.hc_*", "output_hc", norm)


def _ropes(decoder: Decoder) -> tuple[ir.Rope, ir.Rope]:
    width = _rope_width(decoder)
    window, compressed = (
        each.rope(width, "adjacent", decoder.head_size - width) for each in _rope_settings(decoder)
    )
    return window, compressed


def _layer(
    decoder: Decoder,
    source: Source,
    number: int,
    rope: ir.Rope,
    kind: str = _KINDS[0],
    *,
    hashed: bool = False,
) -> ir.Layer:
    """The defaults are those of a draft head's layers."""
    mixer_input, feed_forward_input = (
        _streams(source, f"hc_{part}_*", f"hc_{part}", source.norm(*[f"{part}_norm"] * 2))
        for part in ("attn", "ffn")
    )
    return ir.Layer(
        mixer_input=mixer_input,
        mixer=_attention(decoder, source.within("attn."), kind, rope),
        feed_forward_input=feed_forward_input,
        feed_forward=_mixture(source.within("ffn."), number, hashed=hashed),
    )


def _dspark(
    decoder: Decoder, rope: ir.Rope, stages: list[Source], first: Source, last: Source
) -> ir.BlockHead:
    """`first` and `last` hold what comes before and after the stages."""
    config, top = decoder.config, decoder.top
    inputs = listed(config, "target_layers", int)
    embedding = last.weight("markov_head.markov_w1", "markov_w1")
    return ir.BlockHead(
        taps=listed(config, "dspark_target_layer_ids", int) or [number - 1 for number in inputs],
        context=first.linear("main_proj", "fc"),
        context_norm=first.norm("main_norm", "enc.output_norm"),
        layers=[_layer(decoder, source, decoder.layer_count, rope) for source in stages],
        causal=[False] * len(stages),
        head_input=_head_input(last),
        block_size=top.count("dspark_block_size", "block_size"),
        mask_token=top.count("dspark_noise_token_id", "tokenizer.ggml.mask_token_id", least=0),
        first_row_drafts=True,
        markov=ir.Markov(
            embedding=embedding,
            head=last.weight("markov_head.markov_w2", "markov_w2"),
            rank=(0, *config.shapes.get(embedding.name, ()))[-1],
            confidence=last.linear("confidence_head.proj", "conf_proj"),
        ),
    )


def _draft_head(decoder: Decoder, rope: ir.Rope) -> ir.DraftHead | None:
    """The settings say that DSpark has one layer, so the tensors are counted."""
    numbers = range(1 if decoder.is_gguf else limits.DRAFT_LAYERS + 1)
    numbered = (decoder.mtp().within(f"{number}.") for number in numbers)
    stages = list(itertools.takewhile(lambda each: each.find(*["attn_norm"] * 2), numbered))
    if not stages:
        return None
    if len(stages) > limits.DRAFT_LAYERS:
        raise decoder.config.damaged(f"is over the limit of {limits.DRAFT_LAYERS} draft layers")
    source = stages[0]
    if "dspark_block_size" in decoder.config:
        return _dspark(decoder, rope, stages, source, stages[-1])
    # The converter joins the two projections, and gives the head's streams the model's names.
    norm = source.norm("norm", "nextn.shared_head_norm")
    return ir.MtpHead(
        embedding_norm=source.norm("enorm", "nextn.enorm"),
        hidden_norm=source.norm("hnorm", "nextn.hnorm"),
        embedding=source.weight("e_proj", "nextn.eh_proj"),
        hidden=None if decoder.is_gguf else source.weight("h_proj", ""),
        layer=_layer(decoder, source, decoder.layer_count, rope),
        head_input=replace(_head_input(decoder.body if decoder.is_gguf else source), norm=norm),
    )


class DeepseekV4:
    architectures = ("deepseek_v4", "deepseek4")

    def describe(self, config: ir.Config) -> ir.ModelIR:
        config.require("topk_method", "noaux_tc")
        # transformers ignores these settings and DeepSeek's code does not.
        for key in ("num_key_value_heads", "n_shared_experts", "expert_shared_count"):
            config.require(key, 1)
        config.require("norm_topk_prob", True)
        decoder = Decoder(config)
        window_rope, compressed_rope = _ropes(decoder)
        top, kinds = decoder.top, _attention_kinds(decoder)
        routings = decoder.layer_types("hash_moe", "moe", key="mlp_layer_types")
        hash_layers = top.count("num_hash_layers", "hash_layer_count", 3, least=0)

        def layer(number: int, source: Source) -> ir.Layer:
            hashed = routings[number] == "hash_moe" if routings else number < hash_layers
            rope = compressed_rope if kinds[number] in (_SPARSE, _HEAVY) else window_rope
            return _layer(decoder, source, number, rope, kinds[number], hashed=hashed)

        layers = [layer(*each) for each in enumerate(decoder.layers())]
        return replace(
            decoder.model("DeepSeek-V4", layers, chat=markups.DEEPSEEK_V4, skipped=_SKIPPED),
            streams=top.count("hc_mult", "hyper_connection.count"),
            head_input=_head_input(decoder.body),
            draft_head=_draft_head(decoder, window_rope),
        )

    def describe_head(self, config: ir.Config) -> ir.DraftHead:
        """DSpark in a GGUF of its own, which has DFlash's architecture."""
        decoder = Decoder(config, may_look_ahead=True)
        head = _dspark(decoder, _ropes(decoder)[0], decoder.layers(), decoder.body, decoder.body)
        return replace(head, target=head_target(config, decoder))

"""Qwen3.8-Flash-Next and Qwen4, for text: Qwen3.6 with gated streams, an indexer and n-grams."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from moe_adapters import markups
from moe_adapters.toolkit import (
    Decoder,
    Source,
    delta_net,
    feed_forward,
    gated_shared_mixture,
    listed,
    rows_of,
)
from moe_sdk import ir

_ATTENTION_TYPES = ("full_attention", "indexed_attention", "qwen_sparse_attention")
# The vision tower, and the head that drafts tokens.
_SKIPPED = ("model.visual.*", "mtp.*")


def _streams(source: Source, *, for_head: bool = False) -> ir.GatedStreams:
    return ir.GatedStreams(
        norm=source.norm("hc_norm", "norm"),
        down=source.linear("input_mix_weight_down", "down"),
        up=source.linear("input_mix_weight_up", "up"),
        rank=source.count("hc_lowrank", "hyper_connection.low_rank"),
        inject=None if for_head else source.linear("block_inject_weight", "inject"),
    )


def _indexer(layer: Source, number: int, rope: ir.Rope) -> ir.Indexer:
    source, config = layer.within("self_attn.indexer.", "indexer."), layer.config
    config.require("indexer_kv_heads", 1)
    heads = source.count("indexer_n_heads", "attention.indexer.head_count")
    size = source.count("indexer_head_dim", "attention.indexer.key_length")
    if source.is_gguf:
        # With recent versions of transformers the converter writes 0. The released model has 4.
        ratio = listed(config, "attention.compress_ratios", int)[number] or 4
        query, key = source.linear("", "q_proj"), source.linear("", "k_proj")
    else:
        ratio, fused = config.count("indexer_compress_ratio"), source.linear("index_qk_proj", "")
        query, key = (rows_of(fused, first, (heads + 1) * size) for first in (0, heads * size))
    key_norm = source.norm("k_layernorm", "k_norm")
    return ir.Indexer(
        query=query,
        query_norm=source.norm("q_layernorm", "q_norm"),
        heads=heads,
        keys=ir.Compressor(value=key, size=size, ratio=ratio, norm=key_norm, rope=rope),
        top_k=source.count("indexer_budget", "attention.indexer.top_k") // ratio,
    )


def _table(source: Source) -> list[ir.Weight]:
    if source.is_gguf:
        return [ir.Weight("per_layer_token_embd.weight")]
    table = source.within("ple_embedding.ngram_embedding")
    found = (table.find(f".shard_{number}", "") for number in itertools.count())
    shards = [shard for shard in itertools.takewhile(bool, found) if shard] or [
        table.weight("", "")
    ]
    scale = table.find(".weight_scale", "")  # an FP8 table has one scale for all its shards
    return [replace(shard, scales=scale.name) for shard in shards] if scale else shards


def _ngrams(layer: Source) -> ir.NgramEmbedding:
    source, config = layer.within("ple.", "ple_"), layer.config

    def integers(tensor: str, key: str) -> ir.Weight | Sequence[int]:
        if source.is_gguf:
            return listed(config, f"ple.{key}", int)
        return source.weight(f"ple_embedding.{tensor}", "")

    table, longest = _table(source), source.count("ngram_size", "ple.ngram_size", least=2)
    boundaries = listed(config, source.key("eos_token_id", "ple.eos_token_id"), int)
    if not boundaries:
        raise config.damaged("the setting 'eos_token_id' is missing")
    return ir.NgramEmbedding(
        table=table,
        row_size=config.shapes.get(table[0].name, (1,))[-1],
        longest=longest,
        heads_per_length=source.count("heads_per_ngram", "ple.heads_per_ngram"),
        multipliers=integers("layer_multipliers", "layer_multipliers"),
        head_rows=integers("ngram_heads_vocab_sizes", "head_vocab_sizes"),
        head_offsets=integers("ngram_heads_offsets", "head_offsets"),
        boundary_token=boundaries[0],
        key=source.linear("key_proj", "key"),
        value=source.linear("value_proj", "value"),
        key_norm=source.norm("norm_key", "norm_key"),
        query_norm=source.norm("norm_query", "norm_query"),
        convolution_norm=source.norm("norm_conv", "norm_conv"),
        convolution=ir.Convolution(
            weight=source.weight("conv1d", "conv1d"),
            taps=source.count("ple_conv_kernel_size", "ple.conv_kernel"),
            dilation=longest,
        ),
    )


def _feed_forward(layer: Source) -> ir.FeedForward | ir.Mixture:
    config = layer.config
    if layer.key("num_experts", "expert_count") not in config:
        width = layer.count("intermediate_size", "feed_forward_length")
        return feed_forward(layer.within("mlp."), width)
    return replace(gated_shared_mixture(layer), renormalise=config.flag("norm_topk_prob", True))


class Qwen4Exp:
    architectures = (
        "qwen4_exp",
        "qwen4_exp_text",
        "qwen4exp",
        "qwen4_moe",
        "qwen4_moe_text",
        "qwen4",
        "qwen4_text",
    )

    def __init__(self, *, mtp_stream_norm: Literal["joint", "own"] = "joint") -> None:
        """vLLM and SGLang normalise the MTP head's streams as one, and transformers one by one."""
        self._mtp_stream_norm: Literal["joint", "own"] = mtp_stream_norm

    def describe(self, config: ir.Config) -> ir.ModelIR:
        decoder = Decoder(config, norm_offset=1)
        config, rope = decoder.config, decoder.rope(share=0.25)
        recurrent = decoder.recurrent_layers(*_ATTENTION_TYPES)
        config.require("attn_output_gate", True)
        config.require("output_gate_type", "silu", "sigmoid")
        # A GGUF does not name the output gate, and the released model's is a sigmoid.
        sigmoid = decoder.is_gguf or config.text("output_gate_type", "silu") == "sigmoid"
        gate: Literal["silu", "sigmoid"] = "sigmoid" if sigmoid else "silu"
        # config.json counts these layers from 1.
        ngram_layers = [number - 1 for number in listed(config, "ple_layer_ids", int)]
        ngram_layers += listed(config, "ple.layers", int)

        def mixer(number: int, source: Source) -> ir.Mixer:
            if number < len(recurrent) and recurrent[number]:
                return delta_net(source, gate)
            attention = decoder.attention(source, rope, normed=True, gated=True)
            return replace(attention, indexer=_indexer(source, number, rope))

        def layer(number: int, source: Source) -> ir.Layer:
            return ir.Layer(
                ngrams=_ngrams(source) if number in ngram_layers else None,
                mixer_input=_streams(source.within("attn_hyper_connection.", "hc_attn_")),
                mixer=mixer(number, source),
                feed_forward_input=_streams(source.within("mlp_hyper_connection.", "hc_ffn_")),
                feed_forward=_feed_forward(source),
            )

        head, mtp = None, decoder.mtp()
        if not decoder.is_gguf and (hidden := mtp.find("fc_hidden", "")):
            head = ir.MtpHead(
                embedding_norm=mtp.norm("pre_fc_norm_embedding", ""),
                hidden_norm=mtp.norm("pre_fc_norm_hidden", ""),
                embedding=mtp.weight("fc_embedding", ""),
                hidden=hidden,
                layer=layer(decoder.layer_count, mtp.within("layers.0.")),
                head_input=_streams(mtp.within("hyper_connection_mixer."), for_head=True),
                stream_norm=self._mtp_stream_norm,
            )
        layers = [layer(*each) for each in enumerate(decoder.layers())]
        last = decoder.body.within("hyper_connection_mixer.", "output_hc_")
        family = "Qwen3.8" if "exp" in config.text("model_type", "qwen4_exp") else "Qwen4"
        chat = replace(markups.CHATML, efforts=("low", "medium", "xhigh"))
        return replace(
            decoder.model(family, layers, chat=chat, skipped=_SKIPPED),
            streams=decoder.top.count("hc_count", "hyper_connection.count"),
            head_input=_streams(last, for_head=True),
            draft_head=head,
        )

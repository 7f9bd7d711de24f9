"""Granite MoE: a Llama-like decoder with routed Experts and four constant multipliers."""

from dataclasses import replace

from moe_adapters._decoder import Decoder
from moe_sdk import ir

_MOST_EXPERTS = 16384


def _tensors(decoder: Decoder, layer: int) -> list[ir.Weight]:
    """The router, and the stacks of gate, up and down matrices."""
    if decoder.is_gguf:
        kinds = ("gate_inp", "gate_exps", "up_exps", "down_exps")
        return [ir.Weight(f"blk.{layer}.ffn_{kind}.weight") for kind in kinds]
    prefix = f"model.layers.{layer}.block_sparse_moe"
    names = ("router.layer.weight", "input_linear.weight", "output_linear.weight")
    if f"{prefix}.router.weight" in decoder.config.shapes:  # transformers' own names, in memory
        names = ("router.weight", "experts.gate_up_proj", "experts.down_proj")
    router, fused, down = (decoder.matrix(f"{prefix}.{name}") for name in names)
    return [router, replace(fused, part=(0, 2)), replace(fused, part=(1, 2)), down]


class GraniteMoe:
    architectures = ("granitemoe",)

    def describe(self, config: ir.Config) -> ir.ModelIR:
        config.require("expert_shared_feed_forward_length", 0)
        decoder = Decoder(config)

        def key(in_folder: str, in_gguf: str) -> str:
            return in_gguf if decoder.is_gguf else in_folder

        experts = config.count(key("num_local_experts", "expert_count"), most=_MOST_EXPERTS)
        top_k = config.count(key("num_experts_per_tok", "expert_used_count"), most=experts)

        def mixture(layer: int) -> ir.Mixture:
            router, gate, up, down = _tensors(decoder, layer)
            return ir.Mixture(
                router=ir.Linear(router),
                experts=[
                    ir.FeedForward(
                        gate=ir.Linear(replace(gate, index=expert)),
                        up=ir.Linear(replace(up, index=expert)),
                        down=ir.Linear(replace(down, index=expert)),
                        width=decoder.width,
                    )
                    for expert in range(experts)
                ],
                top_k=top_k,
            )

        # The converter recognises a tokenizer by its output on a sample, and takes Granite's for
        # one that splits digits first. They differ on runs of spaces before a number.
        mislabelled = config.text("tokenizer.ggml.pre", "") == "refact"
        return decoder.model(
            "Granite MoE",
            mixture,
            chat=ir.ChatFormat(gguf_pre_tokenizer="gpt-2" if mislabelled else None),
            attention_scale=config.number(key("attention_multiplier", "attention.scale"), 1),
            embedding_scale=config.number(key("embedding_multiplier", "embedding_scale"), 1),
            residual_scale=config.number(key("residual_multiplier", "residual_scale"), 1),
            logit_scale=1 / config.number(key("logits_scaling", "logit_scale"), 1),
        )

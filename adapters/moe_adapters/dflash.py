"""DFlash: a checkpoint of dense Qwen3 layers that drafts a block of another model's tokens."""

from dataclasses import replace

from moe_adapters.toolkit import Decoder, feed_forward, listed, plain_layer
from moe_sdk import ir


class DFlash:
    architectures = ("DFlashDraftModel",)

    def describe_head(self, config: ir.Config) -> ir.DraftHead:
        # Older checkpoints have these settings at the top level of config.json.
        own = config.section("dflash_config")
        taps, mask, block = (
            own if key in own else config
            for key in ("target_layer_ids", "mask_token_id", "block_size")
        )
        causality = own if "is_causal" in own else config
        decoder = Decoder(config, prefix="", may_look_ahead=True)
        rope = decoder.rope()
        kinds = decoder.layer_types("full_attention", "sliding_attention")
        slides = [kind == "sliding_attention" for kind in kinds] or [False] * decoder.layer_count
        layers = [
            plain_layer(
                source,
                replace(
                    decoder.attention(source, rope, normed=True),
                    window=config.count("sliding_window") if has_window else None,
                ),
                feed_forward(source.within("mlp."), config.count("intermediate_size")),
            )
            for source, has_window in zip(decoder.layers(), slides, strict=True)
        ]
        if not listed(taps, "target_layer_ids", int):
            raise config.damaged("the setting 'target_layer_ids' is missing")

        def number(key: str, default: float) -> float:
            return own.number(key, config.number(key, default))

        return ir.BlockHead(
            taps=listed(taps, "target_layer_ids", int),
            context=decoder.body.linear("fc", ""),
            context_norm=decoder.body.norm("hidden_norm", ""),
            layers=layers,
            causal=[causality.flag("is_causal", has_window) for has_window in slides],
            head_input=decoder.body.norm("norm", ""),
            block_size=block.count("block_size", least=2),
            mask_token=mask.count("mask_token_id", least=0),
            embedding_scale=number("input_embedding_scale", 1),
            logit_scale=number("output_multiplier", 1),
            logit_cap=max(number("final_logit_softcapping", 0), 0) or None,
        )

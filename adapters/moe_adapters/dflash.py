"""DFlash, DFlash 2 and DSpark: dense Qwen3 layers that draft a block of another model's tokens."""

from dataclasses import replace

from moe_adapters.deepseek_v4 import DeepseekV4
from moe_adapters.toolkit import (
    HEAD_SKIPPED,
    Decoder,
    Source,
    draft_output,
    feed_forward,
    head_decoder,
    head_target,
    listed,
    plain_layer,
)
from moe_sdk import ir


class _Settings:
    """A head's own settings, which a folder has in a section or at the top of config.json."""

    def __init__(self, config: ir.Config) -> None:
        self._both = (config.section("dflash_config"), config)

    def where(self, *keys: str) -> tuple[ir.Config, str]:
        """Of the first of these spellings that is set."""
        found = ((each, key) for key in keys for each in self._both if key in each)
        return next(found, (self._both[-1], keys[0]))

    def count(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        config, key = self.where(*keys)
        return config.count(key, default, least=least)

    def number(self, *keys: str, default: float) -> float:
        config, key = self.where(*keys)
        return config.number(key, default)

    def flag(self, *keys: str, default: bool) -> bool:
        config, key = self.where(*keys)
        return config.flag(key, default)

    def taps(self) -> list[int]:
        """Only the first spelling names the layers whose outputs are read, and not the next."""
        config, key = self.where("target_layer_ids", "aux_hidden_state_layer_ids", "target_layers")
        if not (layers := listed(config, key, int)):
            raise config.damaged(f"the setting {key!r} is missing")
        return [number - (key != "target_layer_ids") for number in layers]

    def refuse_other_maths(self) -> None:
        for each in self._both:
            for key in ("attention_value_scale", "attention.value_scale"):
                each.require(key, 1)
            each.require("attention.scale")
            each.require("use_swa", False)
            each.require("markov_head_type", "vanilla")
            each.require("confidence_head_with_markov", True)


def _sliding_layers(decoder: Decoder) -> list[bool]:
    kinds = decoder.layer_types("full_attention", "sliding_attention")
    slides = [kind == "sliding_attention" for kind in kinds]
    slides = slides or listed(decoder.config, "attention.sliding_window_pattern", bool)
    return [*slides, *[False] * decoder.layer_count][: decoder.layer_count]


def _convolution(layer: Source, own: _Settings, part: str, in_gguf: str) -> ir.BlockConvolution:
    source = layer.within(f"{part}_conv.", f"{in_gguf}_conv_")
    return ir.BlockConvolution(
        base=source.weight("base_kernel", "base"),
        projection=source.linear("kernel_projection", "proj"),
        taps=own.count("conv_kernel_size"),
        group_size=own.count("conv_group_size"),
    )


def _selector(body: Source, own: _Settings) -> ir.Selector | None:
    source = body.within("candidate_selector.", "selector_")
    if not own.count("selector_rank", default=0, least=0):
        return None
    return ir.Selector(
        predecessors=source.weight("predecessor_codebook", "predecessor"),
        successors=source.weight("successor_codebook", "successor"),
        hidden=source.linear("hidden_projection", "hidden"),
        rank=own.count("selector_rank"),
        top_k=own.count("selector_top_k"),
    )


def _markov(body: Source) -> ir.Markov | None:
    if (embedding := body.find("markov_head.markov_w1", "markov_w1")) is None:
        return None
    confidence = ("confidence_head.proj", "conf_proj")
    return ir.Markov(
        embedding=embedding,
        head=body.weight("markov_head.markov_w2", "markov_w2"),
        rank=(0, *body.config.shapes[embedding.name])[-1],
        confidence=body.linear(*confidence) if body.find(*confidence) else None,
        after_norm=True,
    )


class DFlash:
    architectures = (
        *("DFlashDraftModel", "DFlashSpeculator", "DFlash2DraftModel", "dflash"),
        *("Qwen3DSparkModel", "DSparkDraftModel", "DSparkSpeculator"),
    )

    def describe_head(self, config: ir.Config) -> ir.DraftHead:
        if config.count("hyper_connection.count", 0, least=0):
            return DeepseekV4().describe_head(config)
        own, decoder = _Settings(config), head_decoder(config)
        own.refuse_other_maths()
        body, rope, slides = decoder.body, decoder.rope(), _sliding_layers(decoder)
        if not config.flag("rope_is_neox_style", True):
            rope = replace(rope, pairing="adjacent")
        window = ("sliding_window", "attention.sliding_window")
        width = body.count("intermediate_size", "feed_forward_length")
        layers = [
            plain_layer(
                source,
                replace(
                    decoder.attention(source, rope, normed=True),
                    window=body.count(*window) if has_window else None,
                ),
                feed_forward(source.within("mlp."), width),
            )
            for source, has_window in zip(decoder.layers(), slides, strict=True)
        ]
        markov = _markov(body)
        is_causal = ("is_causal", "causal", "attention.causal")
        windows_look_ahead = config.flag("sliding_window_non_causal", False)
        # The first DSpark heads of the `speculators` package do not say, and did not do it.
        first_row_drafts = markov is not None and "aux_hidden_state_layer_ids" not in config
        return ir.BlockHead(
            taps=own.taps(),
            context=body.linear("fc", "fc"),
            context_norm=body.norm("hidden_norm", "enc.output_norm"),
            layers=layers,
            causal=[
                own.flag(*is_causal, default=each and not windows_look_ahead) for each in slides
            ],
            head_input=body.norm("norm", "output_norm"),
            block_size=own.count("block_size", default=16, least=2),
            mask_token=own.count("mask_token_id", "tokenizer.ggml.mask_token_id", least=0),
            first_row_drafts=own.flag("sample_from_anchor", default=first_row_drafts),
            markov=markov,
            embedding_scale=own.number("input_embedding_scale", "embedding_scale", default=1),
            logit_scale=own.number("output_multiplier", "logit_scale", default=1),
            logit_cap=max(own.number("final_logit_softcapping", default=0), 0) or None,
            convolutions=[
                _convolution(source, own, *names)
                for source in decoder.layers()
                for names in (("attention", "attn"), ("mlp", "ffn"))
                if own.count("conv_kernel_size", default=0, least=0)
            ],
            selector=_selector(body, own),
            embedding=body.find("embed_tokens", "token_embd"),
            output=draft_output(decoder),
            target=head_target(config, decoder),
            skipped=HEAD_SKIPPED,
        )

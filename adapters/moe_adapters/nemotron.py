"""Nemotron 3: each layer is one block, mostly Mamba-2 or Experts without gates. It has no rope."""

from dataclasses import replace

from moe_adapters import markups
from moe_adapters.toolkit import Decoder, Source, biased_mixture, feed_forward, mamba2, with_routing
from moe_sdk import ir

_RELU2 = ir.Activation(function="relu2")
_NO_ROPE = ir.Rope(frequencies=[], pairing="half")
# The letters of `hybrid_override_pattern`, by the names of `layers_block_type`.
_LETTERS = {
    **dict.fromkeys(("mamba", "linear_attention"), "M"),
    **dict.fromkeys(("attention", "full_attention"), "*"),
    "moe": "E",
    "mlp": "-",
}
_LETTERS_BY_TENSOR = {"ssm_in": "M", "attn_output": "*", "ffn_gate_inp": "E"}


def _pattern(decoder: Decoder) -> list[str]:
    config = decoder.config
    if decoder.is_gguf:
        return [
            next((each for name, each in _LETTERS_BY_TENSOR.items() if layer.find("", name)), "-")
            for layer in decoder.layers()
        ]
    if kinds := decoder.layer_types(*_LETTERS, key="layers_block_type"):
        return [_LETTERS[kind] for kind in kinds]
    pattern = config.text("hybrid_override_pattern")
    if unknown := set(pattern) - set(_LETTERS.values()):
        raise config.unsupported(f"the letter {min(unknown)!r} of hybrid_override_pattern")
    if len(pattern) != decoder.layer_count:
        raise config.damaged(f"'hybrid_override_pattern' must list {decoder.layer_count} layers")
    return list(pattern)


def _mixture(source: Source) -> ir.Mixture:
    width = source.count("moe_intermediate_size", "expert_feed_forward_length")
    shared_width = source.count(
        "moe_shared_expert_intermediate_size", "expert_shared_feed_forward_length"
    )
    latent = ir.ExpertLatent(
        down=source.linear("fc1_latent_proj", "ffn_latent_down"),
        up=source.linear("fc2_latent_proj", "ffn_latent_up"),
        size=source.config.count("moe_latent_size", 0, least=0),
    )
    return replace(
        with_routing(biased_mixture(source, width, _RELU2), source, renormalise=True),
        shared=feed_forward(source.within("shared_experts."), shared_width, "_shexp", _RELU2),
        latent=latent if latent.size else None,
    )


def _block(decoder: Decoder, letter: str, layer: Source) -> ir.Mixer | ir.FeedForward | ir.Mixture:
    source = layer.within("mixer.")
    if letter == "M":
        return mamba2(source)
    if letter == "*":
        return decoder.attention(layer, _NO_ROPE, prefix="mixer.")
    if letter == "E":
        return _mixture(source)
    width = source.count("intermediate_size", "feed_forward_length")
    return feed_forward(source, width, activation=_RELU2)


class NemotronH:
    architectures = ("nemotron_h", "nemotron_h_moe")

    def describe(self, config: ir.Config) -> ir.ModelIR:
        config.require("mlp_hidden_act", "relu2")
        config.require("scoring_func", "sigmoid")
        config.require("sliding_window")
        decoder = Decoder(config)
        in_gguf = "attention.layer_norm_rms_epsilon|attention.layer_norm_epsilon"
        epsilon = decoder.top.number("layer_norm_epsilon", in_gguf, 1e-5)
        decoder.body = replace(decoder.body, epsilon=epsilon)
        sublayers = [
            ir.Sublayer(input=layer.norm("norm", "attn_norm"), block=_block(decoder, letter, layer))
            for letter, layer in zip(_pattern(decoder), decoder.layers(), strict=True)
        ]
        layers = [ir.Sequential(sublayers=[each]) for each in sublayers]
        return decoder.model("Nemotron-H", layers, chat=markups.NEMOTRON, skipped=["mtp.*"])

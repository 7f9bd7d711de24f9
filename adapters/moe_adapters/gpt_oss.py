"""GPT-OSS: sinks, a window on every other layer, biases everywhere, and a capped activation."""

from dataclasses import replace

from moe_adapters import markups
from moe_adapters.toolkit import Decoder, Source, mixture, plain_layer, read_rope
from moe_sdk import ir


def _transposed(linear: ir.Linear) -> ir.Linear:
    """The official Experts are `[outputs, inputs]`, and transformers' float ones are not."""
    if linear.weight.scales is not None:
        return linear
    return replace(linear, weight=replace(linear.weight, transposed=True))


def _mixture(source: Source) -> ir.Mixture:
    config = source.config
    width = source.count("intermediate_size", "expert_feed_forward_length|feed_forward_length")
    activation = ir.Activation(
        limit=config.number("swiglu_limit", 7),
        sharpness=config.number("swiglu_alpha", 1.702),
        up_offset=1,
    )
    # Ollama's files keep the official order of rows, in which gates and their inputs alternate.
    is_ollamas = config.text("general.architecture", "") == "gptoss"
    if source.is_gguf and not (is_ollamas and source.find("", "ffn_gate_up_exps")):
        return mixture(source, width, activation)
    both = source.linear("experts.gate_up_proj", "ffn_gate_up_exps")
    down = source.linear("experts.down_proj", "ffn_down_exps")
    stack = ir.FeedForward(
        gate=both if source.is_gguf else _transposed(both),
        up=None,
        down=down if source.is_gguf else _transposed(down),
        width=width,
        activation=activation,
    )
    return mixture(source, width, stack=stack)


class GptOss:
    architectures = ("gpt_oss", "gpt-oss", "gptoss")

    def describe(self, config: ir.Config) -> ir.ModelIR:
        decoder = Decoder(config, epsilon=1e-5)
        settings = read_rope(config, theta=150000, gguf_kind="yarn")
        if decoder.is_gguf:
            settings = replace(settings, whole_pairs=False)  # GGUF has no key for `truncate`
        rope = settings.rope(2 * len(decoder.rope().frequencies), "half")
        window = decoder.top.count("sliding_window", "attention.sliding_window", 128)
        alternating = [number % 2 == 0 for number in range(decoder.layer_count)]
        config.require("attention.sliding_window_pattern", 2, alternating)
        kinds = decoder.layer_types("sliding_attention", "full_attention")

        def layer(number: int, source: Source) -> ir.Layer:
            slides = kinds[number] == "sliding_attention" if kinds else alternating[number]
            attention = replace(
                decoder.attention(source, rope),
                window=window if slides else None,
                sinks=source.weight("self_attn.sinks", "attn_sinks"),
            )
            return plain_layer(source, attention, _mixture(source.within("mlp.")))

        layers = [layer(*each) for each in enumerate(decoder.layers())]
        return decoder.model("GPT-OSS", layers, chat=markups.HARMONY)

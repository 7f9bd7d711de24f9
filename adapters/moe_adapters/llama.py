"""Dense Llama, which also covers SmolLM2 and others that keep its layout."""

from dataclasses import replace
from typing import Literal

from moe_adapters._decoder import Decoder, plain_layer
from moe_adapters._experts import feed_forward
from moe_adapters._rope import read_rope
from moe_adapters.markups import CHATML
from moe_sdk import ir

# A GGUF has room for one end token, while these models end turns in several ways.
_CHAT = replace(
    CHATML,
    stop_tokens=("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>"),
    calls=(*CHATML.calls, ir.JsonCalls(start="<|python_tag|>", bare=True)),
)


def llama_rope(decoder: Decoder) -> ir.Rope:
    decoder.config.require("attention.sliding_window", 0)
    # The converter permutes the rows of q and k.
    pairing: Literal["half", "adjacent"] = "adjacent" if decoder.is_gguf else "half"
    return read_rope(decoder.config).rope(decoder.whole_rope_width(), pairing)


class Llama:
    architectures = ("llama",)

    def describe(self, config: ir.Config) -> ir.ModelIR:
        config.require("expert_count", 0)  # GGUF files of Mixtral call themselves llama
        decoder = Decoder(config)
        rope = llama_rope(decoder)
        width = decoder.top.count("intermediate_size", "feed_forward_length")
        layers = [
            plain_layer(
                layer, decoder.attention(layer, rope), feed_forward(layer.within("mlp."), width)
            )
            for layer in decoder.layers()
        ]
        return decoder.model("Llama", layers, chat=_CHAT)

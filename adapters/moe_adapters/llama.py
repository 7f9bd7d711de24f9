"""Dense Llama, which also covers SmolLM2 and others that keep its layout."""

from moe_adapters._decoder import Decoder
from moe_sdk import ir

# A GGUF has room for one end token, while these models end turns in several ways.
_CHAT = ir.ChatFormat(stop_tokens=("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>"))


class Llama:
    architectures = ("llama",)

    def describe(self, config: ir.Config) -> ir.ModelIR:
        config.require("expert_count", 0)  # GGUF files of Mixtral call themselves llama
        decoder = Decoder(config)

        def feed_forward(layer: int) -> ir.FeedForward:
            return ir.FeedForward(
                gate=decoder.linear("gate", layer),
                up=decoder.linear("up", layer),
                down=decoder.linear("down", layer),
                width=decoder.width,
            )

        return decoder.model(
            "Llama", feed_forward, chat=_CHAT, attention_scale=decoder.head_size**-0.5
        )

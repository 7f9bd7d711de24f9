"""What the draft heads that are checkpoints of their own have in common."""

from moe_adapters.toolkit._decoder import Decoder
from moe_sdk import ir

HEAD_SKIPPED = ("t2d", "verifier_*", "*.rotary_emb.inv_freq")
"""What such a head may hold only for its training."""


def head_decoder(config: ir.Config) -> Decoder:
    """The `speculators` package keeps the layers' settings in a section."""
    key = "transformer_layer_config"
    return Decoder(config.section(key) if key in config else config, prefix="", may_look_ahead=True)


def head_target(config: ir.Config, decoder: Decoder) -> ir.HeadTarget:
    tokens = len(config.items("tokenizer.ggml.tokens", str))
    return ir.HeadTarget(
        hidden_size=config.count("target_hidden_size", decoder.hidden_size),
        vocabulary_size=decoder.config.count("vocab_size", tokens, least=0) or None,
        layer_count=config.count("num_target_layers", 0, least=0) or None,
    )


def draft_output(decoder: Decoder) -> ir.DraftOutput | None:
    """The head's own output matrix, if it has one."""
    if (head := decoder.top.find("lm_head", "output")) is None:
        return None
    return ir.DraftOutput(
        head=head,
        size=(*decoder.config.shapes[head.name], 0)[0],
        tokens=decoder.top.find("d2t", "d2t"),
        tokens_are_offsets=not decoder.is_gguf,
    )

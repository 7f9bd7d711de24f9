"""What every built-in family shares: the checks, the sizes, attention, embedding and head."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from moe_adapters.toolkit import limits
from moe_adapters.toolkit._rope import read_rope, rope_section
from moe_adapters.toolkit._source import Source, listed, parts, rows_of, stored_layers
from moe_sdk import ir

# The scales are for engines that round activations and the cache in other ways.
_UNUSED = (
    "*.rotary_emb.inv_freq",
    "*.input_scale",
    "*.input_global_scale",
    "*.[qkv]_scale",
    "*_proj.[kv]_bias",
    "*.weight_shape",
)
# Ollama keeps the towers for images and sound in the model's own file.
_TOWERS = ("v.*", "a.*", "mm.*")
_BIAS_SETTINGS = {
    "attention_bias": r"\.self_attn\..*_proj",
    "mlp_bias": r"\.mlp\..*_proj|\.mixer\..*(up|down|latent)_proj",
    "use_bias": r"\.mixer\.(in|out)_proj",
    "mamba_proj_bias": r"\.mamba\.(in|out)_proj",
    **dict.fromkeys(("use_conv_bias", "mamba_conv_bias"), r"\.conv1d"),
}
_RECURRENT = ("linear_attention", "mamba")
_EMBEDDING = "embed_tokens|embed|embeddings"


def _check_quantization(quantization: ir.Config) -> None:
    """Zero points and other packings need no check: binding refuses their unread tensors."""
    quantization.require("quant_method", "fp8", "mxfp4", "compressed-tensors", "modelopt")
    quantization.require("weight_block_size", [128, 128])
    quantization.require("transform_config", {})
    groups = quantization.section("config_groups")
    for group in map(groups.section, groups):
        if group.text("format", quantization.text("format", "")) == "pack-quantized":
            group.section("weights").require("num_bits", 4)


def _check_biases(config: ir.Config) -> None:
    """Stored biases are used, and transformers would drop those that the settings deny."""
    for key, block in _BIAS_SETTINGS.items():
        if not config.flag(key, True):
            for name in config.shapes:
                if name.endswith(".bias") and re.search(block, name) and ".visual." not in name:
                    raise config.damaged(f"{key!r} is false, but there is a tensor {name}")


class Decoder:
    """A checkpoint's text model. It refuses the settings that no family here supports."""

    def __init__(
        self,
        config: ir.Config,
        *,
        epsilon: float = 1e-6,
        norm_offset: float = 0,
        prefix: str = "model.",
        may_look_ahead: bool = False,
    ) -> None:
        """`epsilon` is the family's default. A GGUF's norms already include `norm_offset`.
        `prefix` starts the tensors' names if there is no embedding to take a prefix from."""
        _check_quantization(config.section("quantization_config"))
        self._outer_config = config
        self.config = config = config.section("text_config") if "text_config" in config else config
        config.require("hidden_act", "silu")
        config.require("is_causal", True, not may_look_ahead)
        config.require("attention.causal", True, not may_look_ahead)
        config.require("rope.scaling.alpha", 0)
        _check_biases(config)
        self.is_gguf = config.format == "gguf"
        self.top = top = Source(config)
        bodies = ("model.language_model.", "model.", "backbone.", "")
        body = next((each for each in bodies if top.within(each).find(_EMBEDDING, "")), prefix)
        self.body = Source(
            config,
            (body, ""),
            epsilon=top.number("rms_norm_eps", "attention.layer_norm_rms_epsilon", epsilon),
            norm_offset=0 if self.is_gguf else norm_offset,
        )
        self.hidden_size = top.count("hidden_size", "embedding_length")
        self.heads = parts(top, "num_attention_heads", "attention.head_count", most=limits.HEADS)
        self._stored_layers = stored_layers(top)
        most_drafts = min(self._stored_layers - 1, limits.DRAFT_LAYERS)
        drafts = config.count("nextn_predict_layers", 0, least=0, most=most_drafts)
        self.layer_count = self._stored_layers - drafts
        # Some files state a head that they lack, and their last block is then the model's own.
        first = f"blk.{self.layer_count}."
        held = [name for name in config.shapes if name.startswith(first)] if drafts else []
        if held and not any(".nextn." in name for name in held):
            self.layer_count = self._stored_layers

    @property
    def head_size(self) -> int:
        default = self.hidden_size // self.heads
        return self.top.count("head_dim", "attention.key_length", default, most=limits.HEAD_SIZE)

    def rope(
        self,
        theta: float = 10000,
        *,
        share: float | None = None,
        gguf_pairing: Literal["half", "adjacent"] = "half",
    ) -> ir.Rope:
        """`theta` is the family's default, and so is the `share` of a head that is turned.

        Without a share, a partial rope is refused, as transformers ignores it or fails. The pairs
        are adjacent in the GGUFs of families whose rows of q and k the converter permutes.
        """
        config, size, key = self.config, self.head_size, "partial_rotary_factor"
        if share is None:
            for settings in (config, rope_section(config)):
                settings.require(key, 1)
        share = rope_section(config).number(key, config.number(key, share or 1))
        width = config.count("rope.dimension_count", int(size * share), most=size)
        return read_rope(config, theta).rope(width, gguf_pairing if self.is_gguf else "half")

    def layers(self) -> list[Source]:
        numbers = range(self.layer_count)
        return [self.body.within(f"layers.{number}.", f"blk.{number}.") for number in numbers]

    def mtp(self) -> Source:
        """Where a multi-token head is, if the checkpoint has one."""
        return replace(self.body, prefixes=("mtp.", f"blk.{self.layer_count}."))

    def layer_as_mtp(self, layer: Callable[[int, Source], ir.Layer]) -> ir.MtpHead | None:
        """DeepSeek-V3's multi-token head, which is stored as one more layer, if there is one."""
        number = self.layer_count
        source = self.body.within(f"layers.{number}.", f"blk.{number}.")
        if (joined := source.find("eh_proj", "nextn.eh_proj")) is None:
            return None
        return ir.MtpHead(
            embedding_norm=source.norm("enorm", "nextn.enorm"),
            hidden_norm=source.norm("hnorm", "nextn.hnorm"),
            embedding=joined,
            layer=layer(number, source),
            head_input=source.norm("shared_head.norm", "nextn.shared_head_norm"),
            after_norm=True,
        )

    def layer_types(self, *supported: str, key: str = "layer_types") -> list[str]:
        """The type of each layer, or an empty list if the settings do not say."""
        kinds = listed(self.config, key, str)
        if unknown := [kind for kind in kinds if kind not in supported]:
            raise self.config.unsupported(f"{key} = {unknown[0]!r:.80}")
        if 0 < len(kinds) < self.layer_count:
            raise self.config.damaged(f"{key!r} must list all {self.layer_count} layers")
        return kinds[: self.layer_count]

    def recurrent_layers(self, *attention_types: str) -> list[bool]:
        """Which layers have a recurrence, and not attention of one of those types."""
        config, count = self.config, self.layer_count
        kinds = self.layer_types(*_RECURRENT, *attention_types)
        stated = listed(config, "attention.recurrent_layers", bool)[:count]
        if len(heads := listed(config, "attention.head_count_kv", int)) > 1 and 0 in heads:
            stated = stated or [each == 0 for each in heads[:count]]
        interval = config.count("full_attention_interval", 4)
        if 0 < len(stated) < count:
            raise config.damaged(f"the kinds of all {count} layers must be listed")
        regular = [(number + 1) % interval != 0 for number in range(count)]
        return [kind in _RECURRENT for kind in kinds] or stated or regular

    def attention(
        self,
        layer: Source,
        rope: ir.Rope,
        *,
        normed: bool = False,
        gated: bool = False,
        head_size: int | None = None,
        kv_heads: int | None = None,
        prefix: str = "self_attn.",
    ) -> ir.Attention:
        """`normed` is for norms of queries and keys. The two sizes replace the model's."""
        source, size = layer.within(prefix), head_size or self.head_size
        key_names = ("num_key_value_heads", "attention.head_count_kv")
        kv_heads = kv_heads or self.top.count(*key_names, self.heads)
        query, key, value = (source.linear(f"{each}_proj", f"attn_{each}") for each in "qkv")
        if source.find("qkv_proj", "attn_qkv"):
            fused, width = source.linear("qkv_proj", "attn_qkv"), self.heads * size * (1 + gated)
            firsts = (0, width, width + kv_heads * size)
            query, key, value = (rows_of(fused, at, width + 2 * kv_heads * size) for at in firsts)
        return ir.Attention(
            query=query,
            key=key,
            value=value,
            output=source.linear("o_proj", "attn_output|attn_out"),
            heads=self.heads,
            kv_heads=kv_heads,
            head_size=size,
            scale=size**-0.5,
            rope=rope,
            query_norm=source.norm("q_norm", "attn_q_norm") if normed else None,
            key_norm=source.norm("k_norm", "attn_k_norm") if normed else None,
            gated=gated,
        )

    def _draft_layers(self) -> list[str]:
        """Patterns for the multi-token heads that are stored as further layers."""
        numbers = range(self.layer_count, self.layer_count + limits.DRAFT_LAYERS)
        layers = [self.body.within(f"layers.{number}.", f"blk.{number}.") for number in numbers]
        if self.is_gguf:
            return [f"{each.prefixes[1]}*" for each in layers[: self._stored_layers - numbers[0]]]
        return [f"{each.prefixes[0]}*" for each in layers if each.find("enorm", "")]

    def model(
        self,
        family: str,
        layers: Sequence[ir.Layer | ir.Sequential],
        *,
        chat: ir.ChatFormat | None = None,
        skipped: Sequence[str] = (),
        tied: bool = False,
    ) -> ir.ModelIR:
        """Adds the embedding and the head. `tied` is the family's default for sharing them."""
        config, top = self.config, self.top
        embedding = self.body.weight(_EMBEDDING, "token_embd")
        # A stored head is used even where the config ties it, as transformers does.
        head_names = ("lm_head|head", "output")
        tied = self._outer_config.flag("tie_word_embeddings", tied or self.is_gguf)
        # An embedding model may have no head, and then the SDK draws no token from it.
        tied |= any(each.endswith("Model") for each in config.items("architectures", str))
        tied |= embedding.name == "embed_tokens.weight"
        head = top.find(*head_names) or (embedding if tied else top.weight(*head_names))
        stored_rows = config.shapes.get(embedding.name) or (1,)
        return ir.ModelIR(
            family=family,
            vocabulary_size=config.count("vocab_size", stored_rows[0]),
            hidden_size=self.hidden_size,
            context_length=top.count("max_position_embeddings", "context_length", 2048),
            embedding=embedding,
            layers=layers,
            head_input=self.body.norm("norm|norm_f", "output_norm"),
            head=head,
            chat=chat or ir.ChatFormat(),
            skipped=[*_UNUSED, *_TOWERS * self.is_gguf, *self._draft_layers(), *skipped],
        )


def plain_layer(
    source: Source, mixer: ir.Mixer, feed_forward: ir.FeedForward | ir.Mixture
) -> ir.Layer:
    """A layer whose norms have Llama's names."""
    return ir.Layer(
        mixer_input=source.norm("input_layernorm", "attn_norm"),
        mixer=mixer,
        feed_forward_input=source.norm("post_attention_layernorm", "ffn_norm|post_attention_norm"),
        feed_forward=feed_forward,
    )

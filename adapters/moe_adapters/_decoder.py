"""What every built-in family shares: the checks, the sizes, attention, embedding and head."""

from collections.abc import Sequence
from dataclasses import replace

from moe_adapters import _limits
from moe_adapters._rope import rope_section
from moe_adapters._source import Source, listed, rows_of
from moe_sdk import ir

# The scales are for engines that round activations and the cache in other ways.
_UNUSED = ("*.rotary_emb.inv_freq", "*.input_scale", "*.self_attn.[kv]_scale")
# Ollama keeps the towers for images and sound in the model's own file.
_TOWERS = ("v.*", "a.*", "mm.*")


def _check_quantization(quantization: ir.Config) -> None:
    """Zero points and other packings need no check: binding refuses their unread tensors."""
    quantization.require("quant_method", "fp8", "mxfp4", "compressed-tensors")
    quantization.require("weight_block_size", [128, 128])
    quantization.require("transform_config", {})


def _check_biases(config: ir.Config) -> None:
    """Stored biases are used, and transformers would drop those that the settings deny."""
    for key, block in (("attention_bias", ".self_attn."), ("mlp_bias", ".mlp.")):
        if not config.flag(key, True):
            for name in config.shapes:
                if name.endswith("_proj.bias") and block in name and ".visual." not in name:
                    raise config.damaged(f"{key!r} is false, but there is a tensor {name}")


class Decoder:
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
        config.require("attention.causal", True)
        config.require("rope.scaling.alpha", 0)
        _check_biases(config)
        self.is_gguf = config.format == "gguf"
        self.top = top = Source(config)
        bodies = ("model.language_model.", "model.", "")
        body = next(
            (each for each in bodies if top.find(f"{each}embed_tokens|{each}embed", "")), prefix
        )
        self.body = Source(
            config,
            (body, ""),
            epsilon=top.number("rms_norm_eps", "attention.layer_norm_rms_epsilon", epsilon),
            norm_offset=0 if self.is_gguf else norm_offset,
        )
        self.hidden_size = top.count("hidden_size", "embedding_length")
        self.heads = top.parts("num_attention_heads", "attention.head_count", most=_limits.HEADS)
        self._stored_layers = top.count("num_hidden_layers", "block_count", most=_limits.LAYERS)
        most_drafts = min(self._stored_layers - 1, _limits.DRAFT_LAYERS)
        drafts = config.count("nextn_predict_layers", 0, least=0, most=most_drafts)
        self.layer_count = self._stored_layers - drafts
        # Some files state a head that they lack, and their last block is then the model's own.
        first = f"blk.{self.layer_count}."
        held = [name for name in config.shapes if name.startswith(first)] if drafts else []
        if held and not any(".nextn." in name for name in held):
            self.layer_count = self._stored_layers
        elif held and not any(name.startswith("blk.0.") for name in config.shapes):
            raise config.damaged("holds only a draft head; load the model that it goes with")

    @property
    def head_size(self) -> int:
        default = self.hidden_size // self.heads
        return self.top.count("head_dim", "attention.key_length", default, most=_limits.HEAD_SIZE)

    def rope_width(self, share: float = 1) -> int:
        """How many values of a head the rope turns. `share` is the family's default fraction."""
        config, size, key = self.config, self.head_size, "partial_rotary_factor"
        share = rope_section(config).number(key, config.number(key, share))
        return config.count("rope.dimension_count", int(size * share), most=size)

    def whole_rope_width(self) -> int:
        """Refuses a partial rope, for families in which transformers ignores it or fails."""
        for settings in (self.config, rope_section(self.config)):
            settings.require("partial_rotary_factor", 1)
        return self.rope_width()

    def layers(self) -> list[Source]:
        numbers = range(self.layer_count)
        return [self.body.within(f"layers.{number}.", f"blk.{number}.") for number in numbers]

    def mtp(self) -> Source:
        """Where a multi-token head is, if the checkpoint has one."""
        return replace(self.body, prefixes=("mtp.", f"blk.{self.layer_count}."))

    def layer_types(self, *supported: str, key: str = "layer_types") -> list[str]:
        """The type of each layer, or an empty list if the settings do not say."""
        kinds = listed(self.config, key, str)
        if unknown := [kind for kind in kinds if kind not in supported]:
            raise self.config.unsupported(f"{key} = {unknown[0]!r:.80}")
        if 0 < len(kinds) < self.layer_count:
            raise self.config.damaged(f"{key!r} must list all {self.layer_count} layers")
        return kinds[: self.layer_count]

    def attention(self, layer: Source, rope: ir.Rope, *, gated: bool = False) -> ir.Attention:
        source, size = layer.within("self_attn."), self.head_size
        kv_heads = self.top.count("num_key_value_heads", "attention.head_count_kv", self.heads)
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
            gated=gated,
        )

    def normed_attention(
        self, layer: Source, rope: ir.Rope, *, gated: bool = False
    ) -> ir.Attention:
        return replace(
            self.attention(layer, rope, gated=gated),
            query_norm=layer.norm("self_attn.q_norm", "attn_q_norm"),
            key_norm=layer.norm("self_attn.k_norm", "attn_k_norm"),
        )

    def model(
        self,
        family: str,
        layers: Sequence[ir.Layer],
        *,
        chat: ir.ChatFormat | None = None,
        skipped: Sequence[str] = (),
    ) -> ir.ModelIR:
        config, top = self.config, self.top
        embedding = self.body.weight("embed_tokens|embed", "token_embd")
        # A stored head is used even where the config ties it, as transformers does.
        head_names = ("lm_head|head", "output")
        tied = self._outer_config.flag("tie_word_embeddings", self.is_gguf)
        # An embedding model may have no head, and then the SDK draws no token from it.
        tied |= any(each.endswith("Model") for each in config.items("architectures", str))
        head = top.find(*head_names) or (embedding if tied else top.weight(*head_names))
        stored_rows = config.shapes.get(embedding.name) or (1,)
        drafts = (f"blk.{number}.*" for number in range(self.layer_count, self._stored_layers))
        return ir.ModelIR(
            family=family,
            vocabulary_size=config.count("vocab_size", stored_rows[0]),
            hidden_size=self.hidden_size,
            context_length=top.count("max_position_embeddings", "context_length", 2048),
            embedding=embedding,
            layers=layers,
            head_input=self.body.norm("norm", "output_norm"),
            head=head,
            chat=chat or ir.ChatFormat(),
            skipped=[*_UNUSED, *_TOWERS * self.is_gguf, *drafts, *skipped],
        )


def plain_layer(
    source: Source, mixer: ir.Mixer, feed_forward: ir.FeedForward | ir.Mixture
) -> ir.Layer:
    return ir.Layer(
        mixer_input=source.norm("input_layernorm", "attn_norm"),
        mixer=mixer,
        feed_forward_input=source.norm("post_attention_layernorm", "ffn_norm|post_attention_norm"),
        feed_forward=feed_forward,
    )

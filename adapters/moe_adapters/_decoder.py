"""The parts that Llama-like decoders share, as either kind of checkpoint spells them."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from moe_sdk import ir

# For each thing, its name in a Hugging Face folder and in a GGUF.
_SETTINGS = {
    "layers": ("num_hidden_layers", "block_count"),
    "hidden_size": ("hidden_size", "embedding_length"),
    "width": ("intermediate_size", "feed_forward_length"),
    "context_length": ("max_position_embeddings", "context_length"),
    "heads": ("num_attention_heads", "attention.head_count"),
    "kv_heads": ("num_key_value_heads", "attention.head_count_kv"),
    "head_size": ("head_dim", "attention.key_length"),
    "epsilon": ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
}
_TENSORS = {
    "embedding": ("model.embed_tokens", "token_embd"),
    "final_norm": ("model.norm", "output_norm"),
    "head": ("lm_head", "output"),
    "mixer_norm": ("model.layers.{}.input_layernorm", "blk.{}.attn_norm"),
    "query": ("model.layers.{}.self_attn.q_proj", "blk.{}.attn_q"),
    "key": ("model.layers.{}.self_attn.k_proj", "blk.{}.attn_k"),
    "value": ("model.layers.{}.self_attn.v_proj", "blk.{}.attn_v"),
    "output": ("model.layers.{}.self_attn.o_proj", "blk.{}.attn_output"),
    "feed_forward_norm": ("model.layers.{}.post_attention_layernorm", "blk.{}.ffn_norm"),
    "gate": ("model.layers.{}.mlp.gate_proj", "blk.{}.ffn_gate"),
    "up": ("model.layers.{}.mlp.up_proj", "blk.{}.ffn_up"),
    "down": ("model.layers.{}.mlp.down_proj", "blk.{}.ffn_down"),
}
_LARGEST_HEAD = 1024


def _stretched_by_wavelength(frequencies: list[float], rope: ir.Config) -> list[float]:
    """Llama 3 slows the pairs that turn rarely within its first context, and spares the rest."""
    factor = rope.number("factor")
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    first_context = rope.count("original_max_position_embeddings")

    def stretched(frequency: float) -> float:
        turns = first_context * frequency / math.tau
        spared = min(1, max(0, (turns - low) / (high - low)))
        return frequency * (spared + (1 - spared) / factor)

    return [stretched(frequency) for frequency in frequencies]


def _check_quantization(quantization: ir.Config) -> None:
    """Zero points and other packings need no check here: their tensors are refused by name."""
    quantization.require("quant_method", "fp8", "compressed-tensors")
    quantization.require("weight_block_size", [128, 128])
    quantization.require("transform_config", {})


class Decoder:
    def __init__(self, config: ir.Config) -> None:
        self.config = config
        self.is_gguf = config.format == "gguf"
        config.require("hidden_act", "silu")
        _check_quantization(config.section("quantization_config"))
        config.require("partial_rotary_factor", 1)
        config.require("attention.sliding_window", 0)
        self.hidden_size = config.count(self._key("hidden_size"))
        self.width = config.count(self._key("width"))
        self.heads = config.count(self._key("heads"))
        self.head_size = config.count(
            self._key("head_size"), self.hidden_size // self.heads, most=_LARGEST_HEAD
        )

    def _key(self, setting: str) -> str:
        return _SETTINGS[setting][self.is_gguf]

    def _name(self, tensor: str, layer: int | None = None) -> str:
        return _TENSORS[tensor][self.is_gguf].format(layer)

    def matrix(self, name: str) -> ir.Weight:
        """With its scales, if the checkpoint has it quantized."""
        shapes = self.config.shapes
        scales = (name + suffix for suffix in ("_scale", "_scale_inv") if name + suffix in shapes)
        codes = f"{name}_packed" if f"{name}_packed" in shapes else name
        return ir.Weight(codes, scales=next(scales, None))

    def linear(self, tensor: str, layer: int) -> ir.Linear:
        name = self._name(tensor, layer)
        bias = ir.Weight(f"{name}.bias") if f"{name}.bias" in self.config.shapes else None
        return ir.Linear(self.matrix(f"{name}.weight"), bias=bias)

    def _norm(self, tensor: str, layer: int | None = None) -> ir.Norm:
        return ir.Norm(
            weight=ir.Weight(f"{self._name(tensor, layer)}.weight"),
            epsilon=self.config.number(self._key("epsilon"), 1e-6),
        )

    def _frequencies(self, theta: float, width: int) -> list[float]:
        # In float32, as in training: far into a context, the last bit of a frequency shows.
        exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
        powers = np.array([math.pow(theta, exponent) for exponent in exponents], np.float32)
        return [float(frequency) for frequency in 1 / powers]

    @cached_property
    def _rope(self) -> ir.Rope:
        return self._gguf_rope() if self.is_gguf else self._folder_rope()

    def _gguf_rope(self) -> ir.Rope:
        config = self.config
        config.require("rope.scaling.type", "none", "linear")
        width = config.count("rope.dimension_count", self.head_size, most=self.head_size)
        frequencies = self._frequencies(config.number("rope.freq_base", 10000), width)
        factor = config.number("rope.scaling.factor", config.number("rope.scale_linear", 1))
        if config.text("rope.scaling.type", "linear") == "linear":
            frequencies = [frequency / factor for frequency in frequencies]
        divisors = ir.Weight("rope_freqs.weight")
        return ir.Rope(
            frequencies=frequencies,
            pairing="adjacent",  # the converter permutes the rows of q and k
            divisors=divisors if divisors.name in config.shapes else None,
        )

    def _folder_rope(self) -> ir.Rope:
        config = self.config
        rope = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
        rope.require("partial_rotary_factor", 1)
        key = "rope_type" if "rope_type" in rope else "type"
        rope.require(key, "default", "linear", "llama3")
        theta = rope.number("rope_theta", config.number("rope_theta", 10000))
        frequencies = self._frequencies(theta, self.head_size)
        if rope.text(key, "default") == "linear":
            frequencies = [frequency / rope.number("factor") for frequency in frequencies]
        elif rope.text(key, "default") == "llama3":
            frequencies = _stretched_by_wavelength(frequencies, rope)
        return ir.Rope(frequencies=frequencies, pairing="half")

    def _attention(self, layer: int, scale: float) -> ir.Attention:
        return ir.Attention(
            query=self.linear("query", layer),
            key=self.linear("key", layer),
            value=self.linear("value", layer),
            output=self.linear("output", layer),
            heads=self.heads,
            kv_heads=self.config.count(self._key("kv_heads"), self.heads),
            head_size=self.head_size,
            scale=scale,
            rope=self._rope,
        )

    def model(
        self,
        family: str,
        feed_forward: Callable[[int], ir.FeedForward | ir.Mixture],
        *,
        chat: ir.ChatFormat,
        attention_scale: float,
        embedding_scale: float = 1,
        residual_scale: float = 1,
        logit_scale: float = 1,
    ) -> ir.ModelIR:
        config = self.config
        embedding = self.matrix(f"{self._name('embedding')}.weight")
        head = self.matrix(f"{self._name('head')}.weight")
        # A stored head is used even where the config ties it, as transformers does.
        tied = head.name not in config.shapes and config.flag("tie_word_embeddings", self.is_gguf)
        stored_rows = config.shapes.get(embedding.name) or (1,)
        layers = [
            ir.Layer(
                mixer_norm=self._norm("mixer_norm", layer),
                mixer=self._attention(layer, attention_scale),
                feed_forward_norm=self._norm("feed_forward_norm", layer),
                feed_forward=feed_forward(layer),
                residual_scale=residual_scale,
            )
            for layer in range(config.count(self._key("layers"), most=len(config.shapes)))
        ]
        return ir.ModelIR(
            family=family,
            vocabulary_size=config.count("vocab_size", stored_rows[0]),
            hidden_size=self.hidden_size,
            context_length=config.count(self._key("context_length"), 2048),
            embedding=embedding,
            embedding_scale=embedding_scale,
            layers=layers,
            final_norm=self._norm("final_norm"),
            head=embedding if tied else head,
            logit_scale=logit_scale,
            chat=chat,
            # The scales are for engines that round activations and the cache in other ways.
            skipped=["*.rotary_emb.inv_freq", "*.input_scale", "*.self_attn.[kv]_scale"],
        )

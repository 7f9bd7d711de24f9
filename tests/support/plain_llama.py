"""Llama and Granite in plain NumPy and float64, for the tests that run without transformers."""

import numpy as np

from tests.support import layouts
from tests.support.plain_heads import sigmoid, softmax


def _frequencies(rope, width):
    plain = rope["rope_theta"] ** -(np.arange(0, width, 2) / width)
    if rope["rope_type"] == "linear":
        return plain / rope["factor"]
    if rope["rope_type"] == "llama3":
        turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        return plain * (kept + (1 - kept) / rope["factor"])
    return plain


class _Pass:
    def __init__(self, model, ids):
        self.tensors, self.config, self.routes = model.tensors, model.config, []
        c = model.settings
        x = self.tensors["model.embed_tokens.weight"][ids].astype(np.float64)
        x *= self.config.get("embedding_multiplier", 1)
        residual = self.config.get("residual_multiplier", 1)
        feed_forward = self.mixture if c.model_type == "granitemoe" else self.mlp
        for layer in (f"model.layers.{number}" for number in range(c.num_hidden_layers)):
            x += residual * self.attend(self.norm(x, f"{layer}.input_layernorm"), layer, c)
            x += residual * feed_forward(self.norm(x, f"{layer}.post_attention_layernorm"), layer)
        head = "model.embed_tokens" if c.tie_word_embeddings else "lm_head"
        self.hidden_states = self.norm(x, "model.norm")
        self.logits = self.linear(self.hidden_states, head)
        self.logits /= self.config.get("logits_scaling", 1)

    def norm(self, x, name):
        size = np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        return x / size * self.tensors[f"{name}.weight"]

    def linear(self, x, name):
        return x @ self.tensors[f"{name}.weight"].T + self.tensors.get(f"{name}.bias", 0)

    def attend(self, x, layer, c):
        count, width = len(x), layouts.head_size(c)
        q, k, v = (
            self.linear(x, f"{layer}.self_attn.{name}_proj")
            .reshape(count, -1, width)
            .swapaxes(0, 1)
            for name in "qkv"
        )
        turn = np.exp(1j * np.outer(np.arange(count), _frequencies(c.rope_parameters, width)))
        pairs = [(each[..., : width // 2] + 1j * each[..., width // 2 :]) * turn for each in (q, k)]
        q, k = (np.concatenate([each.real, each.imag], -1) for each in pairs)
        scale = self.config.get("attention_multiplier", width**-0.5)
        future, group = np.triu(np.full((count, count), -np.inf), 1), len(q) // len(k)
        heads = [
            softmax(scale * query @ k[head // group].T + future) @ v[head // group]
            for head, query in enumerate(q)
        ]
        return self.linear(np.concatenate(heads, -1), f"{layer}.self_attn.o_proj")

    def mlp(self, x, layer):
        gate, up = (self.linear(x, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
        return self.linear(gate * sigmoid(gate) * up, f"{layer}.mlp.down_proj")

    def mixture(self, x, layer):
        prefix = f"{layer}.block_sparse_moe"
        scores = self.linear(x, f"{prefix}.router.layer")
        chosen = np.argsort(-scores)[:, : self.config["num_experts_per_tok"]]
        self.routes.append(chosen)
        shares = np.zeros_like(scores)
        np.put_along_axis(shares, chosen, softmax(np.take_along_axis(scores, chosen, -1)), -1)
        gate, up = np.split(x @ self.tensors[f"{prefix}.input_linear.weight"].swapaxes(1, 2), 2, -1)
        down = self.tensors[f"{prefix}.output_linear.weight"].swapaxes(1, 2)
        return np.einsum("te,etd->td", shares, (gate * sigmoid(gate) * up) @ down)


def logits(model, ids):
    return _Pass(model, ids).logits


def hidden_states(model, ids):
    return _Pass(model, ids).hidden_states


def routes(model, ids):
    """The Experts that each layer chooses for each token."""
    return _Pass(model, ids).routes

"""The heads that transformers lacks, in plain NumPy and float64, from their descriptions."""

import json

import numpy as np
import safetensors.numpy


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def rms(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def softmax(x):
    x = np.exp(x - x.max(-1, keepdims=True))
    return x / x.sum(-1, keepdims=True)


def angles(positions, width, theta):
    return np.multiply.outer(positions, theta ** -(np.arange(0, width, 2) / width))[:, None]


class Weights:
    def __init__(self, folder):
        self.tensors = safetensors.numpy.load_file(folder / "model.safetensors")
        self.config = json.loads((folder / "config.json").read_text())

    def __getitem__(self, name):
        return self.tensors.get(f"{name}.weight", self.tensors.get(name)).astype(np.float64)

    def linear(self, name, x):
        return x @ self[name].T

    def norm(self, name, x):
        return rms(x) * self[name]


class DeepSeek(Weights):
    """Streams are `[token, stream, value]`."""

    def rope(self, x, positions):
        width = self.config["qk_rope_head_dim"]
        pairs = x[..., -width::2] + 1j * x[..., 1 - width :: 2]
        pairs = pairs * np.exp(1j * angles(positions, width, self.config["rope_theta"]))
        turned = np.stack([pairs.real, pairs.imag], -1).reshape(*x.shape[:-1], width)
        return np.concatenate([x[..., :-width], turned], -1)

    def shares(self, name, streams):
        count, scales = streams.shape[1], self[f"{name}_scale"]
        raw = self.linear(f"{name}_fn", rms(streams.reshape(len(streams), -1)))
        sizes = [count, count, count * count][: len(scales)]
        raw = raw * np.repeat(scales, sizes) + self[f"{name}_base"]
        mixed = np.einsum("ts,tsv->tv", sigmoid(raw[:, :count]) + 1e-6, streams)
        return mixed, raw[:, count:]

    def connect(self, stage, part, streams, block):
        count = streams.shape[1]
        mixed, raw = self.shares(f"{stage}.hc_{part}", streams)
        comb = softmax(raw[:, count:].reshape(-1, count, count)) + 1e-6
        comb /= comb.sum(1, keepdims=True) + 1e-6
        for _ in range(19):
            comb /= comb.sum(2, keepdims=True) + 1e-6
            comb /= comb.sum(1, keepdims=True) + 1e-6
        output = block(self.norm(f"{stage}.{part}_norm", mixed))
        post = 2 * sigmoid(raw[:, :count])
        return post[:, :, None] * output[:, None] + np.einsum("tij,tiv->tjv", comb, streams)

    def keys(self, stage, x, positions):
        keys = self.norm(f"{stage}.attn.kv_norm", self.linear(f"{stage}.attn.wkv", x))
        return self.rope(keys[:, None], positions)[:, 0]

    def attend(self, stage, x, positions, keys, visible):
        name, size, groups = f"{stage}.attn", self.config["head_dim"], self.config["o_groups"]
        narrow = self.norm(f"{name}.q_norm", self.linear(f"{name}.wq_a", x))
        queries = rms(self.linear(f"{name}.wq_b", narrow).reshape(len(x), -1, size))
        scores = self.rope(queries, positions) @ keys.T / np.sqrt(size)
        scores = np.where(visible[:, None], scores, -np.inf)
        sinks = np.broadcast_to(self[f"{name}.attn_sink"][:, None], (*scores.shape[:2], 1))
        heads = self.rope(softmax(np.concatenate([scores, sinks], -1))[..., :-1] @ keys, -positions)
        maps = self[f"{name}.wo_a"].reshape(groups, self.config["o_lora_rank"], -1)
        grouped = np.einsum("tgi,goi->tgo", heads.reshape(len(x), groups, -1), maps)
        return self.linear(f"{name}.wo_b", grouped.reshape(len(x), -1))

    def expert(self, name, x):
        limit = self.config["swiglu_limit"]
        gate = np.minimum(self.linear(f"{name}.w1", x), limit)
        up = np.clip(self.linear(f"{name}.w3", x), -limit, limit)
        return self.linear(f"{name}.w2", gate * sigmoid(gate) * up)

    def mixture(self, stage, x):
        scores = np.sqrt(np.logaddexp(0, self.linear(f"{stage}.ffn.gate", x)))
        chosen = np.argsort(-scores - self[f"{stage}.ffn.gate.bias"])
        output = self.expert(f"{stage}.ffn.shared_experts", x)
        for token, experts in enumerate(chosen[:, : self.config["num_experts_per_tok"]]):
            for expert in experts:
                weight = 1.5 * scores[token, expert] / scores[token, experts].sum()
                output[token] += weight * self.expert(f"{stage}.ffn.experts.{expert}", x[token])
        return output

    def layer(self, stage, streams, attention):
        streams = self.connect(stage, "attn", streams, attention)
        return self.connect(stage, "ffn", streams, lambda x: self.mixture(stage, x))

    def mtp(self, hidden, following):
        """The layer's streams and the logits, for hidden states and the token after each."""
        positions = np.arange(len(hidden))
        distance = positions[:, None] - positions
        visible = (distance >= 0) & (distance < self.config["sliding_window"])
        embedded = self.linear("mtp.0.e_proj", self.norm("mtp.0.enorm", self["embed"][following]))
        streams = self.linear("mtp.0.h_proj", self.norm("mtp.0.hnorm", hidden)) + embedded[:, None]

        def attention(x):
            return self.attend("mtp.0", x, positions, self.keys("mtp.0", x, positions), visible)

        streams = self.layer("mtp.0", streams, attention)
        mixed, _ = self.shares("mtp.0.hc_head", streams)
        return streams, self.linear("head", self.norm("mtp.0.norm", mixed))

    def dspark(self, tapped, previous):
        """Logits and confidences. `previous` is the anchor, and then each draft but the last."""
        config, window = self.config, self.config["sliding_window"]
        means = np.concatenate([streams.mean(1) for streams in tapped], -1)
        context = self.norm("mtp.0.main_norm", self.linear("mtp.0.main_proj", means))
        block = [previous[0], *[config["dspark_noise_token_id"]] * (len(previous) - 1)]
        positions = len(context) + np.arange(len(block))
        streams = np.repeat(self["embed"][block][:, None], config["hc_mult"], 1)
        for stage in ("mtp.0", "mtp.1", "mtp.2"):
            cached = self.keys(stage, context, np.arange(len(context)))[-window:]

            def attention(x, stage=stage, cached=cached):
                keys = np.concatenate([cached, self.keys(stage, x, positions)])
                return self.attend(stage, x, positions, keys, np.ones((len(x), len(keys)), bool))

            streams = self.layer(stage, streams, attention)
        mixed, _ = self.shares("mtp.2.hc_head", streams)
        markov = self["mtp.2.markov_head.markov_w1"][previous]
        logits = self.linear("head", self.norm("mtp.2.norm", mixed))
        features = np.concatenate([mixed, markov], -1)
        return (
            logits + self.linear("mtp.2.markov_head.markov_w2", markov),
            sigmoid(self.linear("mtp.2.confidence_head.proj", features))[:, 0],
        )


class DFlash(Weights):
    def heads(self, name, x, positions=None):
        size = self.config["head_dim"]
        x = self.linear(f"{name}_proj", x).reshape(len(x), -1, size)
        if positions is not None:
            x = self.norm(f"{name}_norm", x)
            turn = angles(positions, size, self.config["rope_parameters"]["rope_theta"])
            pairs = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * turn)
            x = np.concatenate([pairs.real, pairs.imag], -1)
        return np.repeat(x, self.config["num_attention_heads"] // x.shape[1], 1)

    def run(self, tapped, x):
        """What the target's output head gets, for the embedded block `x`."""
        context = self.norm("hidden_norm", self.linear("fc", tapped))
        everywhere = np.arange(len(context) + len(x))
        positions = everywhere[len(context) :]
        distance = positions[:, None] - everywhere
        for number, kind in enumerate(self.config["layer_types"]):
            layer, slides = f"layers.{number}", kind == "sliding_attention"
            own = self.norm(f"{layer}.input_layernorm", x)
            both = np.concatenate([context, own])
            queries = self.heads(f"{layer}.self_attn.q", own, positions)
            keys = self.heads(f"{layer}.self_attn.k", both, everywhere)
            scores = np.einsum("thv,phv->htp", queries, keys) / np.sqrt(keys.shape[-1])
            if slides:
                scores[:, distance >= self.config["sliding_window"]] = -np.inf
            if self.config.get("is_causal", slides):
                scores[:, distance < 0] = -np.inf
            values = self.heads(f"{layer}.self_attn.v", both)
            mixed = np.einsum("htp,phv->thv", softmax(scores), values).reshape(len(x), -1)
            x = x + self.linear(f"{layer}.self_attn.o_proj", mixed)
            own = self.norm(f"{layer}.post_attention_layernorm", x)
            gate = self.linear(f"{layer}.mlp.gate_proj", own)
            up = self.linear(f"{layer}.mlp.up_proj", own)
            x = x + self.linear(f"{layer}.mlp.down_proj", gate * sigmoid(gate) * up)
        return self.norm("norm", x)

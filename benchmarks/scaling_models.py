"""Writes random Qwen3 mixtures whose tensors are tiny, so that only their number counts."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy
from tokenizers.pre_tokenizers import ByteLevel

VOCABULARY = 256
_WIDTH, _EXPERT_WIDTH, _HEADS = 32, 8, 1
_TENSORS_IN_A_SHARD = 1200
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "


def _shapes(layers: int, experts: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield "model.embed_tokens", (VOCABULARY, _WIDTH)
    yield "model.norm", (_WIDTH,)
    yield "lm_head", (VOCABULARY, _WIDTH)
    for layer in (f"model.layers.{number}" for number in range(layers)):
        yield f"{layer}.input_layernorm", (_WIDTH,)
        yield f"{layer}.post_attention_layernorm", (_WIDTH,)
        yield from ((f"{layer}.self_attn.{kind}_proj", (_WIDTH, _WIDTH)) for kind in "qkvo")
        yield from ((f"{layer}.self_attn.{kind}_norm", (_WIDTH // _HEADS,)) for kind in "qk")
        yield f"{layer}.mlp.gate", (experts, _WIDTH)
        for expert in (f"{layer}.mlp.experts.{number}" for number in range(experts)):
            yield f"{expert}.gate_proj", (_EXPERT_WIDTH, _WIDTH)
            yield f"{expert}.down_proj", (_WIDTH, _EXPERT_WIDTH)
            yield f"{expert}.up_proj", (_EXPERT_WIDTH, _WIDTH)


def _write_weights(folder: Path, layers: int, experts: int) -> int:
    values = np.random.default_rng(0).normal(0, _WIDTH**-0.5, 1 << 20).astype(np.float16)
    shapes, files = _shapes(layers, experts), dict[str, str]()
    for number in itertools.count():
        shard = {
            f"{name}.weight": np.ndarray(shape, np.float16, values, 128 * index)
            for index, (name, shape) in enumerate(itertools.islice(shapes, _TENSORS_IN_A_SHARD))
        }
        if not shard:
            break
        safetensors.numpy.save_file(shard, folder / (file := f"model-{number}.safetensors"))
        files |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return len(files)


def _write_tokenizer(folder: Path) -> None:
    """A token for each byte."""
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    pieces = {piece: token for token, piece in enumerate(sorted(ByteLevel.alphabet()))}
    model = {"type": "BPE", "vocab": pieces, "merges": []}
    spec = {"version": "1.0", "pre_tokenizer": level, "decoder": level, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": _TEMPLATE}))


def write(folder: Path, *, layers: int = 2, experts: int = 8, window: int | None = None) -> int:
    """Returns the number of its tensors."""
    config = {
        "model_type": "qwen3_moe",
        "vocab_size": VOCABULARY,
        "hidden_size": _WIDTH,
        "moe_intermediate_size": _EXPERT_WIDTH,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _HEADS,
        "num_hidden_layers": layers,
        "num_experts": experts,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 1 << 20,
        "use_sliding_window": window is not None,
        "sliding_window": window,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
    }
    (folder / "config.json").write_text(json.dumps(config))
    _write_tokenizer(folder)
    return _write_weights(folder, layers, experts)

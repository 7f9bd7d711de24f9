"""Tiny random models, made with NumPy and written as safetensors or GGUF."""

import json
from dataclasses import dataclass
from types import SimpleNamespace

import gguf
import huggingface_hub
import ml_dtypes
import numpy as np
import safetensors.numpy

from tests.support import blocks, layouts

DTYPES = {
    "BOOL": np.bool_,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I8": np.int8,
    "U8": np.uint8,
    "I32": np.int32,
    "I64": np.int64,
}
VOCABULARY = 300
MERGES = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("i", "n"), ("E", "N"), ("EN", "D"), (".", "E")]
START, END = 256 + len(MERGES), 257 + len(MERGES)
CONTROL = {"<|start|>": START, "<|end|>": END}
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def pieces():
    """The spelling of each plain token. Below 256, a token's id is its byte."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    letters = [chr(byte if byte in printable else 256 + others.index(byte)) for byte in range(256)]
    return letters + [left + right for left, right in MERGES]


def write_tokenizer(folder, template=TEMPLATE):
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": token, "content": text, "special": True} | flags
            for text, token in CONTROL.items()
        ],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {
            "type": "BPE",
            "vocab": {piece: token for token, piece in enumerate(pieces())},
            "merges": MERGES,
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    settings = {"eos_token": "<|end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@dataclass
class Model:
    config: dict
    tensors: dict[str, np.ndarray]
    """By their names in the family's official checkpoints."""

    @property
    def settings(self):
        return SimpleNamespace(**self.config)

    def astype(self, dtype):
        tensors = {name: values.astype(dtype) for name, values in self.tensors.items()}
        return Model(self.config, tensors)


def usual_spread(name, shape):
    """The mean and deviation with which a tensor keeps its inputs' size."""
    return (1 if "norm" in name else 0, 0.3) if len(shape) == 1 else (0, shape[-1] ** -0.5)


def random_tensors(shapes, spread=usual_spread):
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        mean, deviation = spread(name, shape)
        tensors[name] = rng.standard_normal(shape, np.float32) * deviation + mean
    return tensors


def _random_model(family, architecture, settings):
    config = _SHAPE | {"model_type": family, "architectures": [architecture]} | settings
    return Model(config, random_tensors(layouts.shapes(family, config)))


_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "bos_token_id": None,
    "eos_token_id": END,
    "hidden_act": "silu",
    "attention_bias": False,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    "tie_word_embeddings": False,
}


def granite(**changes):
    settings = {
        "intermediate_size": 40,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.3,
        "logits_scaling": 0.5,
    }
    return _random_model("granitemoe", "GraniteMoeForCausalLM", settings | changes)


def llama(**changes):
    settings = {"intermediate_size": 136, "mlp_bias": False}
    return _random_model("llama", "LlamaForCausalLM", settings | changes)


def dense_granite():
    settings = granite().config | {"model_type": "granite", "architectures": ["GraniteForCausalLM"]}
    del settings["num_local_experts"], settings["num_experts_per_tok"]
    return Model(settings, llama(intermediate_size=settings["intermediate_size"]).tensors)


def mixtral():
    settings = {"intermediate_size": 40, "num_local_experts": 5, "num_experts_per_tok": 2}
    return _random_model("mixtral", "MixtralForCausalLM", settings | {"sliding_window": 50})


def read_tensors(file):
    """`safetensors.numpy.load_file` knows only NumPy's own types."""
    return {
        name: np.frombuffer(entry["data"], DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in sorted(safetensors.deserialize(file.read_bytes()))
    }


def write_tensors(tensors, file):
    tensors = {name: np.ascontiguousarray(values) for name, values in tensors.items()}
    safetensors.numpy.save_file(tensors, file, {"format": "pt"})


def save(model, folder, max_shard_size="5GB"):
    folder.mkdir(parents=True, exist_ok=True)
    shards = huggingface_hub.split_state_dict_into_shards_factory(
        model.tensors,
        get_storage_size=lambda values: values.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    for file, names in shards.filename_to_tensors.items():
        write_tensors({name: model.tensors[name] for name in names}, folder / file)
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(model.config, indent=2))
    end = model.config.get("text_config", model.config)["eos_token_id"]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))
    write_tokenizer(folder)
    return folder


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, START, count).tolist()


_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{role}_proj": f"attn_{role}" for role in "qkv"},
    **{f"mlp.{role}_proj": f"ffn_{role}" for role in ("gate", "up", "down")},
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.input_linear": "ffn_gate_exps",
    "block_sparse_moe.output_linear": "ffn_down_exps",
}


def gguf_tensors(model):
    """Views of a Llama's or a Granite's tensors, by their GGUF names."""
    tensors = {}
    for name, values in model.tensors.items():
        for old, new in _GGUF_NAMES.items():
            name = name.replace(old, new)
        if "gate_exps" in name:
            tensors[name], tensors[name.replace("gate", "up")] = np.split(values, 2, 1)
        else:
            tensors[name] = values
    return tensors


def gguf_rows(model, name, values):
    """The order of a tensor's rows in a GGUF, which puts each pair of the rope side by side."""
    rows = np.arange(len(values))
    if ".attn_q." not in name and ".attn_k." not in name:
        return rows
    return rows.reshape(-1, 2, layouts.head_size(model.settings) // 2).swapaxes(1, 2).flatten()


def _describe(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.model_type == "granitemoe":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*pieces(), *CONTROL])
    writer.add_token_types([1] * START + [3] * len(CONTROL))
    writer.add_token_merges([" ".join(merge) for merge in MERGES])
    writer.add_eos_token_id(END)
    writer.add_chat_template(TEMPLATE)


def save_gguf(model, path, formats=None, *, split_tensors=0, edit=None):
    """Tensors whose name holds a key of `formats` get random blocks of that format, and the
    model's own tensors become what those blocks mean."""
    rng = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, model.settings.model_type, split_max_tensors=split_tensors)
    _describe(writer, model.settings)
    for name, values in gguf_tensors(model).items():
        rows = gguf_rows(model, name, values)
        chosen = next((kind for key, kind in (formats or {}).items() if key in name), None)
        if chosen is None:
            writer.add_tensor(name, values[rows])
            continue
        kind = blocks.FORMATS[chosen]
        data = blocks.typical(kind, values.shape, rng)
        values[rows] = blocks.dequantize(kind, data)
        blocks.add_tensor(writer, name, kind, data)
    if edit is not None:
        edit(writer)
    blocks.finish(writer)
    return path

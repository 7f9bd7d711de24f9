"""Tiny random models, as transformers and the `gguf` package write them."""

import json

import gguf
import numpy as np
import torch
import transformers

from tests.support import blocks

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


def randomised(kind, config):
    torch.manual_seed(0)
    model = kind(config).eval().requires_grad_(False)
    for name, values in model.named_parameters():
        if values.dim() == 1:
            values.normal_(1 if "norm" in name else 0, 0.3)
        else:
            values.normal_(0, values.shape[-1] ** -0.5)
    return model


_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "bos_token_id": None,
    "eos_token_id": END,
}


def granite(**changes):
    settings = _SHAPE | {
        "intermediate_size": 40,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.3,
        "logits_scaling": 0.5,
        "tie_word_embeddings": False,
    }
    config = transformers.GraniteMoeConfig(**settings | changes)
    return randomised(transformers.GraniteMoeForCausalLM, config)


def llama(**changes):
    config = transformers.LlamaConfig(**_SHAPE | {"intermediate_size": 136} | changes)
    return randomised(transformers.LlamaForCausalLM, config)


def mixtral():
    settings = {"intermediate_size": 40, "num_local_experts": 5, "sliding_window": 50}
    return randomised(
        transformers.MixtralForCausalLM, transformers.MixtralConfig(**_SHAPE | settings)
    )


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    write_tokenizer(folder)
    return folder


def logits(model, ids):
    return model(torch.tensor([ids])).logits[0].float().numpy()


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, START, count).tolist()


def gguf_tensors(model):
    """Views of the model's parameters, by their GGUF names."""
    body = model.model
    tensors = {
        "token_embd.weight": body.embed_tokens.weight,
        "output_norm.weight": body.norm.weight,
    }
    if not model.config.tie_word_embeddings:
        tensors["output.weight"] = model.lm_head.weight
    for number, layer in enumerate(body.layers):
        attention = layer.self_attn
        named = {
            "attn_norm": layer.input_layernorm.weight,
            "attn_q": attention.q_proj.weight,
            "attn_k": attention.k_proj.weight,
            "attn_v": attention.v_proj.weight,
            "attn_output": attention.o_proj.weight,
            "ffn_norm": layer.post_attention_layernorm.weight,
        }
        if hasattr(layer, "mlp"):
            for kind in ("gate", "up", "down"):
                named[f"ffn_{kind}"] = getattr(layer.mlp, f"{kind}_proj").weight
        else:
            mixture = layer.block_sparse_moe
            named["ffn_gate_inp"] = mixture.router.weight
            named["ffn_gate_exps"], named["ffn_up_exps"] = mixture.experts.gate_up_proj.chunk(2, 1)
            named["ffn_down_exps"] = mixture.experts.down_proj
        tensors |= {f"blk.{number}.{name}.weight": values for name, values in named.items()}
    return tensors


def gguf_rows(model, name, values):
    """The order of a tensor's rows in a GGUF, which puts each pair of the rope side by side."""
    rows = torch.arange(len(values))
    if ".attn_q." not in name and ".attn_k." not in name:
        return rows
    head_size = model.model.layers[0].self_attn.head_dim
    return rows.reshape(-1, 2, head_size // 2).transpose(1, 2).flatten()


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
    model's own parameters become what those blocks mean."""
    rng = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, model.config.model_type, split_max_tensors=split_tensors)
    _describe(writer, model.config)
    for name, values in gguf_tensors(model).items():
        rows = gguf_rows(model, name, values)
        chosen = next((kind for key, kind in (formats or {}).items() if key in name), None)
        if chosen is None:
            writer.add_tensor(name, values[rows].numpy())
            continue
        kind = blocks.FORMATS[chosen]
        data = blocks.typical(kind, values.shape, rng)
        values[rows] = torch.from_numpy(blocks.dequantize(kind, data))
        blocks.add_tensor(writer, name, kind, data)
    if edit is not None:
        edit(writer)
    blocks.finish(writer)
    return path

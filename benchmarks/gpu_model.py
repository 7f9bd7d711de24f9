"""Writes a GGUF of Qwen3.6-35B-A3B's layers at their real size, with random weights.

Three of every four layers are delta nets. The formats are those of a Q4_K_M file, and the
vocabulary shrinks with the layers, so that the output head keeps its share of the work.
"""

from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from benchmarks.random_model import random_rows
from tests.support import blocks

_HIDDEN, _EXPERTS, _EXPERT_WIDTH = 2048, 256, 512
_HEADS, _KV_HEADS, _HEAD_SIZE = 16, 2, 256
_KEY_HEADS, _VALUE_HEADS, _STATE_SIZE, _TAPS = 16, 32, 128, 4
_TOKENS_FOR_A_LAYER = 248320 // 40

_SETTINGS = {
    "context_length": 262144,
    "embedding_length": _HIDDEN,
    "attention.head_count": _HEADS,
    "attention.head_count_kv": _KV_HEADS,
    "attention.key_length": _HEAD_SIZE,
    "attention.value_length": _HEAD_SIZE,
    "rope.dimension_count": _HEAD_SIZE // 4,
    "expert_count": _EXPERTS,
    "expert_used_count": 8,
    "expert_feed_forward_length": _EXPERT_WIDTH,
    "expert_shared_feed_forward_length": _EXPERT_WIDTH,
    "ssm.conv_kernel": _TAPS,
    "ssm.state_size": _STATE_SIZE,
    "ssm.group_count": _KEY_HEADS,
    "ssm.time_step_rank": _VALUE_HEADS,
    "ssm.inner_size": _VALUE_HEADS * _STATE_SIZE,
    "full_attention_interval": 4,
}


def _layer(number: int) -> Iterator[tuple[str, str | float, tuple[int, ...]]]:
    """Each tensor's name, its format or its one value, and its shape."""
    yield "attn_norm.weight", 1, (_HIDDEN,)
    if number % 4 == 3:
        yield "attn_q.weight", "Q4_K", (2 * _HEADS * _HEAD_SIZE, _HIDDEN)
        yield "attn_k.weight", "Q4_K", (_KV_HEADS * _HEAD_SIZE, _HIDDEN)
        yield "attn_v.weight", "Q6_K", (_KV_HEADS * _HEAD_SIZE, _HIDDEN)
        yield "attn_output.weight", "Q4_K", (_HIDDEN, _HEADS * _HEAD_SIZE)
        yield from ((f"attn_{kind}_norm.weight", 1, (_HEAD_SIZE,)) for kind in "qk")
    else:
        values = _VALUE_HEADS * _STATE_SIZE
        channels = 2 * _KEY_HEADS * _STATE_SIZE + values
        yield "attn_qkv.weight", "Q6_K", (channels, _HIDDEN)
        yield "attn_gate.weight", "Q4_K", (values, _HIDDEN)
        yield "ssm_out.weight", "Q4_K", (_HIDDEN, values)
        yield "ssm_alpha.weight", "Q4_K", (_VALUE_HEADS, _HIDDEN)
        yield "ssm_beta.weight", "Q4_K", (_VALUE_HEADS, _HIDDEN)
        yield "ssm_conv1d.weight", "F32", (channels, _TAPS)
        yield "ssm_a", -0.1, (_VALUE_HEADS,)
        yield "ssm_dt.bias", 0, (_VALUE_HEADS,)
        yield "ssm_norm.weight", 1, (_STATE_SIZE,)
    yield "post_attention_norm.weight", 1, (_HIDDEN,)
    yield "ffn_gate_inp.weight", "F32", (_EXPERTS, _HIDDEN)
    yield "ffn_gate_inp_shexp.weight", 0, (_HIDDEN,)
    for suffix, count in (("exps", (_EXPERTS,)), ("shexp", ())):
        yield f"ffn_gate_{suffix}.weight", "Q4_K", (*count, _EXPERT_WIDTH, _HIDDEN)
        yield f"ffn_up_{suffix}.weight", "Q4_K", (*count, _EXPERT_WIDTH, _HIDDEN)
        yield f"ffn_down_{suffix}.weight", "Q6_K", (*count, _HIDDEN, _EXPERT_WIDTH)


def write(path: Path, layers: int) -> None:
    writer, rng = gguf.GGUFWriter(path, "qwen35moe", use_temp_file=True), np.random.default_rng(0)
    for name, count in (_SETTINGS | {"block_count": layers}).items():
        writer.add_uint32(f"qwen35moe.{name}", count)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    by_token = (layers * _TOKENS_FOR_A_LAYER, _HIDDEN)
    # Large, so that a token and not the blocks' common drift chooses its Experts.
    writer.add_tensor(
        "token_embd.weight", 4 * rng.standard_normal(by_token, np.float32).astype(np.float16)
    )
    tensors: list[tuple[str, str | float, tuple[int, ...]]] = [
        ("output.weight", "Q6_K", by_token),
        ("output_norm.weight", 1, (_HIDDEN,)),
    ]
    for number in range(layers):
        tensors += [(f"blk.{number}.{name}", kind, shape) for name, kind, shape in _layer(number)]
    for name, kind, shape in tensors:
        if isinstance(kind, str):
            stored = blocks.FORMATS[kind]
            blocks.add_tensor(writer, name, stored, random_rows(stored, shape, rng))
        else:
            writer.add_tensor(name, np.full(shape, kind, np.float32))
    blocks.finish(writer)

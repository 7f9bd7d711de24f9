"""The smallest model that can chat, reason and call tools. Its weights mean nothing."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from moe_sdk import ir
from moe_sdk._api.model import Model
from moe_sdk._api.runtime import Runtime
from moe_sdk._base.concurrency import in_daemon_thread
from moe_sdk._base.json_values import to_json
from moe_sdk._text.tokenizer import BYTE_PIECES

_START, _END = "<|im_start|>", "<|im_end|>"
_THINKING = ir.Thinking()
_CALLS = ir.JsonCalls(start="<tool_call>", end="</tool_call>")
_ADDED = (_START, _END, _THINKING.start, _THINKING.end, _CALLS.start, _CALLS.end)
_WIDTH = 32
_VOCABULARY = len(BYTE_PIECES) + len(_ADDED)
_SHAPES = {"embedding": (_VOCABULARY, _WIDTH), "matrix": (_WIDTH, _WIDTH), "norm": (_WIDTH,)}


def written_call(name: str, arguments: Mapping[str, Any]) -> str:
    return f"{_CALLS.start}\n{to_json({'name': name, 'arguments': arguments})}\n{_CALLS.end}"


def _render(
    *,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]],
    thinking: bool | None,
    effort: str | None,
) -> str:
    turns = [("tools", to_json(tools))] if tools else []
    for message in messages:
        calls = (written_call(**call["function"]) for call in message.get("tool_calls", ()))
        turns.append((message["role"], "\n".join(filter(None, [message["content"], *calls]))))
    return (
        "".join(f"{_START}{role}\n{text}{_END}\n" for role, text in turns) + f"{_START}assistant\n"
    )


class _Adapter:
    architectures = ("scripted",)

    def describe(self, config: ir.Config) -> ir.ModelIR:
        linear, norm = (
            ir.Linear(ir.Weight("matrix")),
            ir.Norm(weight=ir.Weight("norm"), epsilon=1e-6),
        )
        attention = ir.Attention(
            **dict.fromkeys(("query", "key", "value", "output"), linear),  # type: ignore[arg-type]
            heads=1,
            kv_heads=1,
            head_size=_WIDTH,
            scale=_WIDTH**-0.5,
            rope=ir.Rope(frequencies=[0.5**pair for pair in range(_WIDTH // 2)], pairing="half"),
        )
        feed_forward = ir.FeedForward(gate=linear, up=linear, down=linear, width=_WIDTH)
        layer = ir.Layer(
            mixer_input=norm, mixer=attention, feed_forward_input=norm, feed_forward=feed_forward
        )
        return ir.ModelIR(
            family="Scripted",
            vocabulary_size=_VOCABULARY,
            hidden_size=_WIDTH,
            context_length=1 << 24,
            embedding=ir.Weight("embedding"),
            layers=[layer],
            head_input=norm,
            head=ir.Weight("embedding"),
            chat=ir.ChatFormat(
                stop_tokens=[_END], thinking=_THINKING, calls=[_CALLS], renderer=_render
            ),
        )


def _tokenizer() -> dict[str, Any]:
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    vocabulary = {piece: token for token, piece in enumerate(BYTE_PIECES)}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": token, "content": text, "special": text in (_START, _END), **flags}
            for token, text in enumerate(_ADDED, len(vocabulary))
        ],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def _write(folder: Path) -> None:
    entries, data = {}, b""
    for name, shape in _SHAPES.items():
        # Irregular, and the same with every NumPy, so that saved sessions stay its own.
        values = (np.arange(1, np.prod(shape) + 1) ** 2 % 251 - 125) / 512
        span = len(data), len(data := data + values.astype("<f4").tobytes())
        entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": span}
    header = orjson.dumps(entries)
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    (folder / "config.json").write_bytes(orjson.dumps({"model_type": "scripted"}))
    (folder / "tokenizer.json").write_bytes(orjson.dumps(_tokenizer()))


async def load_tiny_model(runtime: Runtime, context_length: int) -> Model:
    """Its files are needed only while it loads."""
    with tempfile.TemporaryDirectory(prefix="moe-sdk-", ignore_cleanup_errors=True) as folder:
        await in_daemon_thread(lambda: _write(Path(folder)))
        model = await runtime.load(folder, context_length=context_length, adapter=_Adapter())
    model._loaded.source = "scripted"
    return model

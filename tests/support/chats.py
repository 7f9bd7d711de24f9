"""Tiny models with each family's markup, and replies that are played from a script."""

import json
from dataclasses import dataclass, replace
from importlib import metadata

import pytest

import moe_sdk
from moe_adapters import markups
from moe_sdk import ir
from moe_sdk._native.protocol import Draw
from moe_sdk._scheduler.batch import Batch
from tests.support import families, tiny

_ON_EVALUATED = Batch.on_evaluated

DSML = "\uff5cDSML\uff5c"

_TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}\nFORM<|im_end|>\n{% endif %}"
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% else %}OPENING{% endif %}"
)
_CHATML_TOKENS = {
    "special": ("<|im_end|>", "<|im_start|>"),
    "plain": ("<think>", "</think>", "<tool_call>", "</tool_call>"),
}
_CHATML_TOKENS["plain"] += ("<tool_response>", "</tool_response>")


@dataclass(frozen=True)
class Markup:
    family: str
    template: str | None
    special: tuple[str, ...]
    """The first ends a reply."""
    plain: tuple[str, ...] = ()
    chat: ir.ChatFormat | None = None
    """Replaces the family's own."""


class LlamaWith:
    """An outsider's adapter, which gives a tiny Llama another chat format."""

    architectures = ("llama",)

    def __init__(self, chat):
        self.chat = chat

    def describe(self, config):
        installed = (each.load()() for each in metadata.entry_points(group="moe_sdk.adapters"))
        llama = next(each for each in installed if "llama" in each.architectures)
        return replace(llama.describe(config), chat=self.chat)


def deepseek(words):
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


def _on_llama(chat, special, plain, signs, closed=""):
    """`signs` is what tells the family's template. `closed` switches its reasoning off."""
    special, plain = tuple(special.split()), tuple(plain.split())
    template = (
        "{# " + signs + " #}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "START{{ m.role }}: {{ m.reasoning_content }}{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}END{% endfor %}"
        "STARTassistant: {% if enable_thinking is false %}" + closed + "{% endif %}"
    )
    template = template.replace("START", special[1]).replace("END", special[0])
    return Markup("llama", template, special, plain, chat)


_THINK = "<think> </think> "
_DEEPSEEK_TAGS = [
    f"tool {part} {edge}"
    for part in ("calls", "call", "outputs", "output")
    for edge in ("begin", "end")
]
_DEEPSEEK_TOKENS = (
    deepseek("end of sentence") + " " + deepseek("begin of sentence"),
    _THINK + " ".join(map(deepseek, ["User", "Assistant", "tool sep", *_DEEPSEEK_TAGS])),
)
_DEEPSEEK_SIGNS = deepseek("tool calls begin") + deepseek("tool sep")
_MISTRAL_TOKENS = (
    "</s> <s> [INST] [/INST] [TOOL_CALLS] [CALL_ID] [ARGS] [THINK] [/THINK] [SYSTEM_PROMPT] "
    "[/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]",
    "",
)


MARKUPS = {
    "json": Markup(
        "qwen3_moe", (_TOOLS + _CHATML).replace("FORM", "").replace("OPENING", ""), **_CHATML_TOKENS
    ),
    "xml": Markup(
        "qwen3_5_moe",
        (_TOOLS + _CHATML).replace("FORM", "<function=f>").replace("OPENING", "<think>\n"),
        **_CHATML_TOKENS,
    ),
    "harmony": Markup(
        "gpt_oss",
        "<|start|>system<|message|>{{ reasoning_effort }}{{ tools | tojson }}<|end|>"
        "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}"
        "{{ m.tool_calls or '' }}<|end|>{% endfor %}<|start|>assistant",
        (
            *("<|return|>", "<|call|>", "<|start|>", "<|end|>"),
            *("<|channel|>", "<|constrain|>", "<|message|>"),
        ),
    ),
    "dsml": Markup(
        "deepseek_v4",
        None,
        tuple(f"<\uff5c{edge}\u2581of\u2581sentence\uff5c>" for edge in ("end", "begin")),
        ("<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>", "<think>", "</think>", DSML),
    ),
    "granite": Markup(
        "granite",
        "{% if tools %}{{ tools | tojson }} <|tool_call|>{% endif %}"
        "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}"
        "<|end_of_text|>\n{% endfor %}<|start_of_role|>assistant<|end_of_role|>",
        ("<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"),
    ),
    "bare": Markup(
        "llama",
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "<|start_header_id|>{{ m.role }}<|end_header_id|>{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.name + '\"parameters\": ' }}"
        "{{ call.function.arguments | tojson }}{% endfor %}<|eot_id|>{% endfor %}"
        "<|start_header_id|>assistant<|end_header_id|>",
        ("<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"),
    ),
    "gemma": _on_llama(
        markups.GEMMA4,
        "<turn|> <bos> <|turn> <|think|> <|tool> <tool|>",
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response> <tool_response|>',
        "<|tool_call>",
        "<|channel>thought\n<channel|>",
    ),
    "glm": _on_llama(
        markups.DEEPSEEK2,
        "<|user|> <|assistant|> <|endoftext|> <|system|> <|observation|> [gMASK] <sop>",
        _THINK + "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> "
        "<tool_response> </tool_response>",
        "[gMASK] <tool_call> <arg_key>",
        "</think>",
    ),
    "minimax": _on_llama(
        markups.MINIMAX_M2,
        "[e~[ ]~b] ]~!b[",
        _THINK + "<minimax:tool_call> </minimax:tool_call>",
        '<minimax:tool_call> <invoke name="',
    ),
    "fenced": _on_llama(markups.DEEPSEEK2, *_DEEPSEEK_TOKENS, _DEEPSEEK_SIGNS + "```json"),
    "deepseek": _on_llama(markups.DEEPSEEK2, *_DEEPSEEK_TOKENS, _DEEPSEEK_SIGNS, "</think>"),
    "kimi": _on_llama(
        markups.DEEPSEEK2,
        "<|im_end|> <|im_user|> <|im_assistant|> <|im_system|> <|im_middle|> " + _THINK,
        "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|>",
        "<|im_middle|> <|tool_calls_section_begin|> <|tool_call_argument_begin|>",
    ),
    "mistral": _on_llama(markups.LLAMA, *_MISTRAL_TOKENS, "[INST] [TOOL_CALLS] [ARGS] system"),
    "mixtral": _on_llama(markups.LLAMA, *_MISTRAL_TOKENS, "[INST] [TOOL_CALLS] system"),
}


# The other markups on a Llama share their parser and grammar with one of these.
_QUICK = ("gemma", "glm", "kimi")
EACH = [
    pytest.param(name, marks=[pytest.mark.slow] if markup.chat and name not in _QUICK else [])
    for name, markup in MARKUPS.items()
]


def adapter_of(name):
    return MARKUPS[name].chat and LlamaWith(MARKUPS[name].chat)


def load(folder, name, **keywords):
    return moe_sdk.load(folder, adapter=adapter_of(name), **keywords)


def write_markup(folder, name, template=None):
    """Gives a tiny model's tokenizer those tokens, in place of its own."""
    markup = MARKUPS[name]
    tiny.write_tokenizer(folder)
    spec = json.loads((folder / "tokenizer.json").read_text())
    # The model's config has this id for its end.
    spellings = [markup.special[1], markup.special[0], *markup.special[2:], *markup.plain]
    spec["added_tokens"] = [
        spec["added_tokens"][0] | {"id": token, "content": text, "special": text in markup.special}
        for token, text in enumerate(spellings, tiny.START)
    ]
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    settings = {"eos_token": markup.special[0], "chat_template": template or markup.template}
    if name == "dsml" or markup.chat:
        settings["bos_token"] = markup.special[1]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def save_chat_model(folder, name):
    family = MARKUPS[name].family
    if family in ("granite", "llama"):
        tiny.save(getattr(tiny, family)(), folder)
    else:
        families.save_official(family, folder)
    return write_markup(folder, name)


def script_tokens(name, text):
    """A token for each byte, but for the markup's own."""
    markup = MARKUPS[name]
    spellings = [markup.special[1], markup.special[0], *markup.special[2:], *markup.plain]
    tokens = []
    while text:
        found = next((each for each in spellings if text.startswith(each)), None)
        tokens += text[0].encode() if found is None else [tiny.START + spellings.index(found)]
        text = text[len(found or text[0]) :]
    return tokens


def play(monkeypatch, replies):
    """Each new reply is the next of these lists of tokens, or the last, and then end tokens."""
    played = {}

    def play_next(batch, event, now):
        rules = batch.request_at(event.entry).rules
        if event.draw is not None:
            key = (rules.reply_position, rules.sampling.seed)
            tokens = played.setdefault(key, replies[min(len(played), len(replies) - 1)])
            index = event.length - rules.reply_position
            event.draw = Draw(tokens[index] if index < len(tokens) else tiny.END)
        return _ON_EVALUATED(batch, event, now)

    monkeypatch.setattr(Batch, "on_evaluated", play_next)

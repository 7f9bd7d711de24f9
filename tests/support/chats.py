"""Tiny models with each family's markup, and replies that are played from a script."""

import json
from dataclasses import dataclass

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
}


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
    if name == "dsml":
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

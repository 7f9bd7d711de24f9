"""Random tool calls, in all the ways that each markup can spell them, and what becomes of them."""

import json

import jsonschema

from moe_sdk._checkpoints.source import open_checkpoint
from moe_sdk._compiler.adapters import describe
from moe_sdk._guidance.formats import checked_choice, wanted_reply
from moe_sdk._text.assets import read_assets
from moe_sdk._text.markup.protocol import Opening, Parsed
from moe_sdk._text.reader import Reader
from moe_sdk._text.schemas import mapped, without
from moe_sdk._text.tools import checked_tools
from tests.support import chats
from tests.support.tools import NOW, tool

ACT = tool(
    "act",
    ["text"],
    text={"type": "string"},
    count={"type": "integer"},
    rate={"type": "number", "minimum": 0, "maximum": 1},
    flag={"type": "boolean"},
    colour={"enum": ["réd", "a/b", "007"]},
    tags={"type": "array", "items": {"type": "string"}},
    origin={"anyOf": [{"type": "string"}, {"type": "integer", "maximum": -1}]},
    code={"$ref": "#/properties/origin/anyOf/0"},
    limit={"type": ["integer", "null"]},
    point={
        "type": "object",
        "properties": {"x": {"type": "number"}, "né": {"type": "string", "pattern": "^Zo.+$"}},
        "required": ["x"],
    },
    sizes={"type": "object", "additionalProperties": {"type": "integer"}},
)
TOOLS = checked_tools([ACT, NOW])
_PIECES = ["a", "é", "😀", '"', "'", "\\", "/", "\n", " ", "\t", "\x7f", "\x01", "12", "None"]
_PIECES += ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "<|im_start|>"]
_PIECES += ["<|tool_call|>", "<|python_tag|>", "<|message|>", chats.DSML, "x</parameter>y", "```"]
_PIECES += ["x</arg_value>y", "[TOOL_CALLS]", "<|tool_call>", "<|tool_call_end|>", "}", '<|"', "b:"]
_WRONG = ["7", 7, 7.5, 7.0, "", "x", None, True, "true", [], [1], "['a']", {}, {"x": "1"}]


def _text(choices):
    return "".join(choices.of(_PIECES) for _ in range(choices.below(4)))


def _shuffled(choices, members):
    return dict(sorted(members.items(), key=lambda _: choices.below(256)))


def random_arguments(choices):
    """They fit the whole schema."""
    optional = {
        "count": choices.of([0, -7, 10**20]),
        "rate": choices.of([0, 1, 0.25, 5e-05, 1.5e-300]),
        "flag": choices.one_in(2),
        "colour": choices.of(["réd", "a/b", "007"]),
        "tags": [_text(choices) for _ in range(choices.below(3))],
        "origin": choices.of([-3, "north"]),
        "code": choices.of(["12345", "true"]),
        "limit": choices.of([None, 3]),
        "point": _shuffled(choices, {"x": 1e22, "né": "Zoë😀/", "z": [None]}),
        "sizes": {_text(choices): 1},
    }
    chosen = {name: value for name, value in optional.items() if choices.one_in(3)}
    return _shuffled(choices, chosen | {"text": _text(choices)})


def _json(choices, value):
    styles = [{}, {"indent": 4}, {"separators": (",", ":")}, {"indent": "\t"}]
    text = json.dumps(value, ensure_ascii=choices.one_in(2), **choices.of(styles))
    respellings = [("", ""), ("a/b", "a\\/b"), ("\n", "\r\n"), ("u00e9", "u00E9"), ("a\\n", "a\n")]
    return text.replace(*choices.of(respellings))


def _tagged(choices, arguments, text_form, json_form):
    def line(name, value):
        if isinstance(value, str):
            return text_form.format(name, value)
        return json_form.format(name, repr(value) if choices.one_in(2) else _json(choices, value))

    return "".join(line(*each) + choices.of(["\n", "", "\n\n"]) for each in arguments.items())


def _with_token_quotes(choices, value):
    gap = choices.of(["", "", " "])
    if isinstance(value, str):
        return f'<|"|>{value}<|"|>'
    if isinstance(value, list):
        return "[" + f",{gap}".join(_with_token_quotes(choices, each) for each in value) + "]"
    if not isinstance(value, dict):
        return choices.of([json.dumps, repr])(value)
    members = (
        (key if key.isalnum() and not choices.one_in(4) else _with_token_quotes(choices, key))
        + f":{gap}{_with_token_quotes(choices, each)}"
        for key, each in value.items()
    )
    return "{" + f",{gap}".join(members) + "}"


def _deepseek(call):
    edges = ("calls begin", "call begin", "call end", "calls end", "sep")
    opens, begins, ends, closes, separator = (chats.deepseek(f"tool {each}") for each in edges)
    return f"{opens}~{begins}{call.replace('@', separator)}{ends}~{closes}"


_KIMI = (
    "<|tool_calls_section_begin|>~<|tool_call_begin|>functions.act#<|tool_call_argument_begin|>"
    "~{}~<|tool_call_end|><|tool_calls_section_end|>"
)
# `~` stands for a gap.
_AROUND_JSON = {
    "fenced": [_deepseek("function@act\n```json\n{}\n```"), _deepseek("function@act```json{}```")],
    "deepseek": [_deepseek("act@~{}")],
    "kimi": [_KIMI.replace("#", each) for each in (":0", ":12", "")],
    "mistral": ["[TOOL_CALLS]~act[ARGS]{}", "[TOOL_CALLS]act[CALL_ID]a1B2c3D4e[ARGS]~{}"],
}


def written(markup, choices, arguments):
    """A well-formed call of ACT."""
    gap = choices.of(["\n", "", " "])
    if markup in _AROUND_JSON:
        return choices.of(_AROUND_JSON[markup]).replace("~", gap).format(_json(choices, arguments))
    if markup == "gemma":
        return f"<|tool_call>call:act{_with_token_quotes(choices, arguments)}{gap}<tool_call|>"
    if markup == "glm":
        form = f"<arg_key>{{}}</arg_key>{gap}<arg_value>{{}}</arg_value>"
        return f"<tool_call>act{gap}{_tagged(choices, arguments, form, form)}</tool_call>"
    if markup == "minimax":
        form = '<parameter name="{}">{}</parameter>'
        inner = f'<invoke name="act">{gap}{_tagged(choices, arguments, form, form)}</invoke>'
        return f"\n<minimax:tool_call>{gap}{inner}{gap}</minimax:tool_call>"
    if markup == "xml":
        form = choices.of(["<parameter={}>\n{}\n</parameter>"])
        inner = _tagged(choices, arguments, form, choices.of([form, form.replace("\n", "")]))
        start = choices.of(["<tool_call>" + gap, ""])
        return f"{start}<function=act>{gap}{inner}</function>{gap}</tool_call>"
    if markup == "dsml":
        form = '<@parameter name="{}" string="true">{}</@parameter>'.replace("@", chats.DSML)
        inner = _tagged(choices, arguments, form, form.replace("true", "false"))
        block = f'\n\n<@tool_calls>{gap}<@invoke name="act">{gap}{{}}</@invoke>{gap}</@tool_calls>'
        return block.replace("@", chats.DSML).format(inner)
    if markup == "harmony":
        parts = [" to=functions.act", "<|channel|>" + choices.of(["commentary", "analysis"])]
        header = "".join(parts[:: choices.of([1, -1])])
        kind = choices.of([" <|constrain|>json", " json", "", "<|constrain|>json"])
        return f"{header}{kind}<|message|>{_json(choices, arguments)}"
    call = {"name": "act", choices.of(["arguments", "parameters"]): arguments}
    if markup == "bare" and choices.one_in(2):
        return _json(choices, call)
    call = _shuffled(choices, call)
    body = _json(choices, choices.of([call, [call]]))
    if markup == "json":
        return f"<tool_call>{gap}{body}{gap}</tool_call>"
    if markup == "mixtral":
        return "[TOOL_CALLS]" + gap + body
    starts = ["<|python_tag|>"] if markup == "bare" else ["<|tool_call|>", "<tool_call>"]
    return choices.of(starts) + gap + body


def damaged_call(markup, choices):
    arguments = random_arguments(choices)
    for _ in range(choices.below(3)):
        arguments[choices.of(list(TOOLS[0].parameters["properties"]))] = choices.of(_WRONG)
    text = written(markup, choices, arguments)
    while choices.one_in(3):
        at = choices.below(len(text) + 1)
        text = text[:at] + choices.of(["", *_PIECES]) + text[at + choices.of([0, 1, 12, 999]) :]
    return text


def assets_of(markup, folder):
    folder.mkdir()
    checkpoint = open_checkpoint(chats.save_chat_model(folder, markup))
    return read_assets(checkpoint, describe(checkpoint, chats.adapter_of(markup)))


def wanted(choice=None):
    return wanted_reply(None, checked_choice(choice), TOOLS)


def parsed(assets, runs, choice=None):
    reader, whole = Reader.of(assets, Opening.FREE), Parsed()
    for run in runs:
        piece = reader.read(run, wanted(choice))
        whole.text += piece.text
        whole.reasoning += piece.reasoning
        whole.calls += piece.calls
    reader.finish(wanted(choice), whole)
    return whole


def _only_types(schema):
    typed = {"type": "string"} if "enum" in schema else {}
    return without(schema, "enum", "required", "minimum", "maximum", "pattern") | typed


_TYPES_OF_ACT = jsonschema.Draft202012Validator(mapped(TOOLS[0].parameters, _only_types))


def assert_has_its_types(call):
    if call.name == "act":
        _TYPES_OF_ACT.validate(call.arguments)
        assert not isinstance(call.arguments.get("count"), float)

"""How each family marks up its chats. Any adapter may use these, or make its own."""

from dataclasses import replace
from functools import partial

from moe_adapters import _dsml, _histories
from moe_sdk import ir

__all__ = [
    "CHATML",
    "DEEPSEEK",
    "DEEPSEEK2",
    "DEEPSEEK_V4",
    "GEMMA4",
    "GLM",
    "GRANITE",
    "HARMONY",
    "LLAMA",
    "MINIMAX_M2",
    "MISTRAL",
    "NEMOTRON",
]

_RESULT_TAGS = ("<tool_response>", "</tool_response>")

_JSON_CALLS = ir.JsonCalls(start="<tool_call>", end="</tool_call>")
_XML_CALLS = ir.TaggedCalls(
    start="<tool_call>",
    end="</tool_call>",
    function=("<function={name}>", "</function>"),
    parameter=("<parameter={name}>\n", "\n</parameter>"),
)
CHATML = ir.ChatFormat(
    stop_tokens=("<|im_end|>", "<|endoftext|>"),
    control_tokens=_RESULT_TAGS,
    thinking=ir.Thinking(),
    calls=(_XML_CALLS, _JSON_CALLS),
)
"""Every Qwen, and many fine-tunes of other families."""

NEMOTRON = replace(CHATML, thinking=ir.Thinking(gap="\n"))

GRANITE = ir.ChatFormat(
    control_tokens=_RESULT_TAGS,
    thinking=ir.Thinking(),
    calls=(ir.JsonCalls(start="<|tool_call|>", other_starts=("<tool_call>",)), *CHATML.calls),
)

HARMONY = ir.ChatFormat(
    stop_tokens=("<|return|>", "<|call|>", "<|endoftext|>"),
    gguf_pre_tokenizer="gpt-4o",  # Ollama's files say "default"
    efforts=("low", "medium", "high"),
    harmony=True,
)

MISTRAL = ir.ChatFormat(
    stop_tokens=("</s>",),
    control_tokens=(
        *("[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
        *("[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        *("[TOOL_RESULTS]", "[TOOL_CONTENT]", "[/TOOL_RESULTS]"),
    ),
    thinking=ir.Thinking(start="[THINK]", end="[/THINK]", gap=""),
    calls=(
        ir.NamedCalls(start="[TOOL_CALLS]", function=("{name}[CALL_ID]{id}[ARGS]", "")),
        ir.JsonCalls(start="[TOOL_CALLS]"),
    ),
    prepare=_histories.for_mistral,
    variants=(("<|im_start|>", CHATML),),
)

LLAMA = replace(
    CHATML,
    stop_tokens=("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>"),
    calls=(*CHATML.calls, ir.JsonCalls(start="<|python_tag|>", bare=True)),
    variants=(("[INST]", MISTRAL),),
)
"""Also serves Mistral and Mixtral, whose GGUFs call themselves `llama`."""

GEMMA4 = ir.ChatFormat(
    # A call's result follows in the same turn, so the model would go on to write it.
    stop_tokens=("<turn|>", "<|tool_response>", "<eos>"),
    # A GGUF does not call these special.
    control_tokens=(
        *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
        *("<|tool_response>", "<tool_response|>"),
    ),
    thinking=ir.Thinking(start="<|channel>", label="thought\n", end="<channel|>", gap=""),
    calls=(
        ir.NamedCalls(
            start="<|tool_call>", end="<tool_call|>", function=("call:{name}", ""), quote='<|"|>'
        ),
    ),
    prepare=_histories.for_gemma,
)

_GLM_4_7 = ir.ChatFormat(
    stop_tokens=("<|user|>", "<|observation|>", "<|endoftext|>"),
    control_tokens=(
        *("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        *_RESULT_TAGS,
    ),
    thinking=ir.Thinking(gap=""),
    calls=(
        ir.TaggedCalls(
            start="<tool_call>",
            end="</tool_call>",
            function=("{name}", ""),
            parameter=("<arg_key>{name}</arg_key>\n<arg_value>", "</arg_value>"),
        ),
    ),
)
_GLM_4_5 = replace(_GLM_4_7, thinking=ir.Thinking(lead="\n", gap="\n"))
GLM = replace(_GLM_4_7, variants=((r"\n<think>", _GLM_4_5),))

MINIMAX_M2 = ir.ChatFormat(
    stop_tokens=("[e~[",),
    control_tokens=("]~!b[", "]~b]", "[e~["),
    thinking=ir.Thinking(),
    calls=(
        ir.TaggedCalls(
            start="<minimax:tool_call>",
            end="</minimax:tool_call>",
            function=('<invoke name="{name}">', "</invoke>"),
            parameter=('<parameter name="{name}">', "</parameter>"),
            shares_block=True,
            lead="\n",
        ),
    ),
)


def _token(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


def _deepseek(function: tuple[str, str], gap: str) -> ir.ChatFormat:
    calls = ir.NamedCalls(
        start=_token("tool calls begin"),
        end=_token("tool calls end"),
        function=(_token("tool call begin") + function[0], function[1] + _token("tool call end")),
    )
    parts = ("calls", "call", "outputs", "output")
    tags = [f"tool {part} {edge}" for part in parts for edge in ("begin", "end")]
    return ir.ChatFormat(
        control_tokens=tuple(map(_token, ("User", "Assistant", "tool sep", *tags))),
        thinking=ir.Thinking(gap=gap),
        calls=(calls,),
        prepare=partial(_histories.for_deepseek, calls),
    )


_DEEPSEEK_V3 = _deepseek(("function" + _token("tool sep") + "{name}\n```json\n", "\n```"), "\n\n")
DEEPSEEK = replace(
    _deepseek(("{name}" + _token("tool sep"), ""), ""), variants=(("```json", _DEEPSEEK_V3),)
)
"""V2 to V3.1, and R1."""

DEEPSEEK_V4 = _dsml.CHAT

_KIMI_K2 = ir.ChatFormat(
    stop_tokens=("<|im_end|>", "[EOS]"),
    control_tokens=(
        *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    ),
    thinking=ir.Thinking(gap=""),
    calls=(
        ir.NamedCalls(
            start="<|tool_calls_section_begin|>",
            end="<|tool_calls_section_end|>",
            function=(
                "<|tool_call_begin|>functions.{name}:{id}<|tool_call_argument_begin|>",
                "<|tool_call_end|>",
            ),
        ),
    ),
    prepare=_histories.for_kimi,
)

DEEPSEEK2 = replace(
    DEEPSEEK, variants=(("<|im_middle|>", _KIMI_K2), ("[gMASK]", GLM), *DEEPSEEK.variants)
)
"""DeepSeek, Kimi K2 and GLM-4.7-Flash, which share an architecture."""

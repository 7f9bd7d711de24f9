"""The markup of Qwen's chats, which many fine-tunes of other families use too."""

from moe_sdk import ir

JSON_CALLS = ir.JsonCalls(start="<tool_call>", end="</tool_call>")
_XML_CALLS = ir.TaggedCalls(
    start="<tool_call>",
    end="</tool_call>",
    function=("<function={name}>", "</function>"),
    parameter=("<parameter={name}>\n", "\n</parameter>"),
)
CHATML = ir.ChatFormat(
    stop_tokens=("<|im_end|>", "<|endoftext|>"),
    control_tokens=("<tool_response>", "</tool_response>"),
    thinking=ir.Thinking(),
    calls=(_XML_CALLS, JSON_CALLS),
)

"""A family's markup of reasoning and tool calls: how it is read, and how it is enforced."""

from moe_sdk._text.markup import harmony
from moe_sdk._text.markup.calls import CallForm
from moe_sdk._text.markup.json_calls import JsonForm
from moe_sdk._text.markup.named_calls import NamedForm
from moe_sdk._text.markup.protocol import Markup
from moe_sdk._text.markup.tagged_calls import TaggedForm
from moe_sdk._text.markup.tags import TagMarkup
from moe_sdk._text.tokenizer import Tokenizer
from moe_sdk.ir import ChatFormat, JsonCalls, NamedCalls, TaggedCalls


def _form(calls: JsonCalls | TaggedCalls | NamedCalls) -> CallForm:
    if isinstance(calls, JsonCalls):
        return JsonForm(calls)
    return TaggedForm(calls) if isinstance(calls, TaggedCalls) else NamedForm(calls)


def tags_of(chat: ChatFormat) -> list[str]:
    """The tags of reasoning and calls, in which a vocabulary may have added tokens."""
    tags = [chat.thinking.start, chat.thinking.end] if chat.thinking else []
    return tags + [tag for calls in chat.calls for tag in _form(calls).tags]


def choose_markup(chat: ChatFormat, tokenizer: Tokenizer, template: str | None) -> Markup:
    """`template` is None if the adapter renders the chats."""
    tokens = tokenizer._markup_ids
    if chat.harmony and all(each in tokens for each in harmony.NEEDED_TOKENS):
        return harmony.HarmonyMarkup(tokenizer)
    thinking = chat.thinking
    if thinking is not None and not (thinking.start in tokens and thinking.end in tokens):
        thinking = None
    forms = map(_form, chat.calls)
    form = next((each for each in forms if template is None or each.is_in(template)), None)
    writes_calls = template is not None and "tool_calls" not in template
    return TagMarkup(tokenizer, thinking, form, writes_calls=writes_calls)

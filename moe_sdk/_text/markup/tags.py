"""The markup of families that put reasoning and calls between tags, or have neither."""

from collections.abc import Mapping, Sequence

from moe_sdk._base.json_values import Json
from moe_sdk._text.markup.calls import GAP, CallForm
from moe_sdk._text.markup.json_grammar import answer_rule
from moe_sdk._text.markup.lark import Lark, either
from moe_sdk._text.markup.prose import Prose, markdown
from moe_sdk._text.markup.protocol import Opening, Wanted
from moe_sdk._text.markup.tag_parser import TagParser
from moe_sdk._text.messages import Message, one_call_a_message
from moe_sdk._text.tokenizer import Tokenizer
from moe_sdk.ir import Thinking

# A prompt has only newlines, or a label, after its last tag.
_TOKENS_TO_LAST_TAG = 3


class TagMarkup:
    forbids_by_grammar = False
    answer_start: tuple[int, ...] = ()
    reopening: int | None = None
    delimiters: frozenset[int] = frozenset()

    def __init__(
        self,
        tokenizer: Tokenizer,
        thinking: Thinking | None,
        form: CallForm | None,
        *,
        writes_calls: bool,
    ) -> None:
        """With `writes_calls`, a message's calls become part of its content."""
        markdown()  # imported now, on the loader's thread
        self.tokenizer = tokenizer
        self.takes_tools = form is not None
        self._thinking, self._form, self._writes_calls = thinking, form, writes_calls
        ids, pattern = tokenizer._markup_ids, tokenizer._markup_pattern
        self._think_tokens = [ids[thinking.start], ids[thinking.end]] if thinking else []
        self.reasoning_start = next(iter(self._think_tokens), None)
        self.gap: bytes | None = thinking.gap.encode() if thinking else b""
        self.lead = thinking.lead.encode() if thinking else b""
        label = tokenizer._encode_more(thinking.label) if thinking else ()
        self._tokens_to_last_tag = max(_TOKENS_TO_LAST_TAG, 1 + len(label))
        self.closing = tuple(self._think_tokens[1:])
        call_tokens = [ids[hit] for hit in pattern.findall("".join(form.tags))] if form else []
        around = pattern.findall(form.starts[0] + form.end) if form else []
        self.call_token = ids[around[0]] if around else None
        # Call tokens that are not control tokens are read as the text that they spell.
        marked = [*self._think_tokens, *tokenizer._control_set.intersection(call_tokens)]
        self.marks: Mapping[int, str] = {token: tokenizer._added[token] for token in marked}

    def _with_calls_written(self, message: Message) -> Message:
        if self._form is None or "tool_calls" not in message:
            return message
        calls = self._form.write([call["function"] for call in message["tool_calls"]])
        return message | {"content": message["content"] + calls}

    def adapt(self, messages: list[Message], tools: list[Json]) -> tuple[list[Message], list[Json]]:
        if self._form is not None and self._form.takes_one_call:
            messages = list(one_call_a_message(messages, words_apart=True))
        if self._writes_calls:
            messages = list(map(self._with_calls_written, messages))
        return messages, tools

    def without_reasoning(self, prompt: str) -> str:
        thinking, opened = self._thinking, prompt.rstrip("\n")
        if thinking is None or not opened.endswith(thinking.start + thinking.label.rstrip("\n")):
            return prompt
        return (prompt if thinking.label else opened + thinking.gap) + thinking.end + thinking.gap

    def opening(self, prompt_end: Sequence[int]) -> Opening:
        last = prompt_end[-self._tokens_to_last_tag :]
        tags = [token for token in last if token in self._think_tokens]
        if not tags:
            return Opening.FREE
        return Opening.CLOSED if tags[-1] in self.closing else Opening.OPEN

    def priming(self, opening: Opening) -> list[int]:
        thinking, encode = self._thinking, self.tokenizer._encode_more
        if thinking is None or opening is Opening.FREE:
            return []
        opened = [*encode(thinking.lead), *self._think_tokens[:1]]
        if opening is Opening.OPEN:
            return opened
        # The reply's lead is still to come, and is the end of the gap.
        return [*opened, *self.closing, *encode(thinking.gap.removesuffix(thinking.lead))]

    def reply_start(self, opening: Opening, reasoning: str, *, answers: bool) -> list[int]:
        thinking, encode = self._thinking, self.tokenizer._encode_more
        opens = opening is Opening.FREE and bool(reasoning)
        if thinking is None or not (opens or opening is Opening.OPEN):
            return []
        edge = thinking.gap[:1]
        text = (thinking.label or edge) * opens + reasoning + edge * answers
        tokens = [*encode(thinking.lead * opens), *self._think_tokens[:opens], *encode(text)]
        return [*tokens, *self.closing, *encode(thinking.gap)] if answers else tokens

    def parser(self, opening: Opening) -> TagParser:
        is_open = opening is Opening.OPEN
        prose = Prose.trimmed() if is_open else Prose(len(self.lead))
        return TagParser(self._thinking, self._form, is_open, opening is Opening.FREE, prose)

    def grammar(self, lark: Lark, wanted: Wanted) -> str:
        ends = []
        if (answer := wanted.answer) is not None and not wanted.must_call:
            ends.append(answer_rule(lark, answer))
        if wanted.tools and self._form is not None:
            ends.append(f"/{GAP}/ " * wanted.must_call + self._form.grammar(lark, wanted))
        if (thinking := self._thinking) is None:
            return either(ends)
        start, end = lark.token(thinking.start), lark.token(thinking.end)
        gap = "" if wanted.must_call else lark.literal(thinking.gap)
        lead = thinking.lead and lark.literal(thinking.lead) + "?" * wanted.must_call
        return f"{lead} ({start} {lark.tokens_but(self.closing)} {end} {gap})? {either(ends)}"

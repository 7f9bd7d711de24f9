"""Builds a reply from its tokens: text, reasoning, tool calls and the reason it finished.

It changes only when a token is handed to the application, never when the engine runs ahead.
"""

import hashlib
import secrets
import time
from array import array
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

from moe_sdk._base.validate import TokenArray
from moe_sdk._conversation.reply_options import ReplyOptions, rules_of
from moe_sdk._guidance.formats import wanted_reply
from moe_sdk._guidance.guide import Constraints
from moe_sdk._native.protocol import Draw, DrawRules
from moe_sdk._text.assets import TextAssets
from moe_sdk._text.markup.protocol import Opening, Parsed, Wanted
from moe_sdk._text.messages import Message
from moe_sdk._text.partial_json import last_piece
from moe_sdk._text.reader import Reader, VisibleText
from moe_sdk._text.tools import Tool
from moe_sdk._types.reply import FinishReason, Reply, Token, ToolCall, ToolCallDelta, Usage
from moe_sdk._types.sampling import Sampling

# A rewind reads at most this many parts again.
_PARTS_BETWEEN_BOOKMARKS = 64
_PROMPT_END_TOKENS = 32
# An open call is read whole for each piece, so a long one has fewer.
_CHARACTERS_FOR_EACH_TOKEN_SKIPPED = 4096


@dataclass(frozen=True, kw_only=True, slots=True)
class Insert:
    """Tokens that the application appended to a chat's reply."""

    first_position: int
    end_position: int
    text: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


@dataclass(kw_only=True, slots=True)
class Costs:
    cached_tokens: int = 0
    first_token_seconds: float = 0.0
    later_seconds: float = 0.0
    later_tokens: int = 0


def _call_id(*key: object) -> str:
    return "call_" + hashlib.blake2b(repr(key).encode(), digest_size=12).hexdigest()


def link_calls(calls: tuple[ToolCall, ...], tools: tuple[Tool, ...]) -> None:
    runs = {tool.name: tool.run for tool in tools}
    for call in calls:
        call._set_link(runs.get(call.name) or call._get_link())


def _end_position(part: Token | Insert) -> int:
    return part.end_position if isinstance(part, Insert) else part.position + 1


@dataclass(eq=False, kw_only=True, slots=True)
class ReplyBuilder:
    assets: TextAssets
    starts_message: bool
    first_position: int = 0
    opening: Opening | None = None
    """None in raw text, and until the prompt has been tokenized."""
    tools: tuple[Tool, ...] = ()
    parts: list[Token | Insert] = field(default_factory=list)
    reader: Reader = field(default_factory=lambda: Reader(tokenizer=None))
    visible: VisibleText = field(default_factory=VisibleText)
    options: ReplyOptions = field(default_factory=ReplyOptions)
    tokens_left: int | None = None
    finish_reason: FinishReason | None = None
    seed: int | None = None
    """None until a stream has been opened on the reply."""
    costs: Costs = field(default_factory=Costs)
    script_line: int | None = None
    """Which of a scripted model's replies this is."""
    _timed_from: float = 0.0
    _sampling: Sampling = field(default_factory=Sampling)
    _wanted: Wanted | None = None
    _rules: DrawRules | None = None
    _bookmarks: list[tuple[Reader, str]] = field(default_factory=list)
    """The reader and the held text at regular counts of parts, from none on."""

    def __post_init__(self) -> None:
        self.reader.tokenizer = self.assets.tokenizer

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts)

    @property
    def reasoning(self) -> str:
        return "".join(part.reasoning for part in self.parts)

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return tuple(call for part in self.parts for call in part.tool_calls)

    @property
    def tokens(self) -> list[Token]:
        return [part for part in self.parts if isinstance(part, Token)]

    @property
    def has_draws(self) -> bool:
        return any(isinstance(part, Token) for part in self.parts)

    @property
    def ends_with_draw(self) -> bool:
        return bool(self.parts) and isinstance(self.parts[-1], Token)

    @property
    def finished(self) -> bool:
        if self.finish_reason == "length":
            return not self.options.resumable
        return self.finish_reason is not None

    @property
    def wanted(self) -> Wanted:
        if self._wanted is None:
            options = self.options
            self._wanted = wanted_reply(options.response_format, options.tool_choice, self.tools)
        return self._wanted

    def set_tools(self, tools: tuple[Tool, ...]) -> None:
        self.tools, self._wanted, self._rules = tools, None, None

    def set_options(self, changes: dict[str, Any]) -> None:
        self.options, self._rules = replace(self.options, **changes), None
        if changes.keys() & {"response_format", "tool_choice"}:
            self._wanted = None

    def begin(self, tokens: TokenArray, first_position: int) -> None:
        """Starts the parser, once the prompt has been tokenized."""
        self.first_position, self._rules = first_position, None
        if self.starts_message and self.assets.markup is not None:
            prompt_end = tokens[max(0, first_position - _PROMPT_END_TOKENS) : first_position]
            self.opening = self.assets.markup.opening(prompt_end)
        self.reader = Reader.of(self.assets, self.opening)

    def open(self, changes: dict[str, Any], session_sampling: Sampling) -> None:
        """Starts or resumes the reply, with these of its options changed."""
        if self.finished:
            return
        self.set_options(changes)
        if "max_tokens" in changes or self.tokens_left == 0:
            self.tokens_left = self.options.max_tokens
        self.finish_reason = None
        if self.has_draws or not self._timed_from:
            self._timed_from = time.perf_counter()
        sampling = self.options.sampling._over(session_sampling)._over(self.assets.sampling)
        if self.seed is None:
            # Small enough to survive JSON in any language.
            self.seed = secrets.randbits(53) if sampling.seed is None else sampling.seed
        elif "sampling" in changes and self.options.sampling.seed is not None:
            self.seed = self.options.sampling.seed
        self._sampling = replace(sampling, seed=self.seed)

    def copy(self) -> Self:
        """The copy has what decides the reply, but neither its drafter nor its observers."""
        options = replace(self.options, drafter=None, on_verify=None, on_progress=None)
        return replace(
            self,
            parts=list(self.parts),
            reader=self.reader.copy(),
            visible=replace(self.visible),
            options=options,
            costs=replace(self.costs),
            _bookmarks=list(self._bookmarks),
        )

    def constraints(self) -> Constraints | None:
        return cast("Constraints | None", self.rules().constraints)

    def rules(self) -> DrawRules:
        """The rules are cached, since every token asks for them."""
        self._rules = self._rules or rules_of(
            self.assets,
            self.options,
            self.wanted,
            self.opening,
            sampling=self._sampling,
            reply_position=self.first_position,
        )
        return self._rules

    def _read(self, tokens: "TokenArray | list[int]") -> Parsed:
        """Parses the tokens of the next part, and leaves a bookmark if one is due."""
        if len(self.parts) == len(self._bookmarks) * _PARTS_BETWEEN_BOOKMARKS:
            self._bookmarks.append((self.reader.copy(), self.visible.held))
        return self.reader.read(tokens, self.wanted)

    def _calls(self, parsed: Parsed, position: int | None = None) -> tuple[ToolCall, ...]:
        """The calls' ids follow from the seed, so that a seeded reply is always the same.

        Appended calls have no position, and keep their ids when their text is tokenized.
        """
        seed, first = (None, len(self.tool_calls)) if position is None else (self.seed, 0)
        begun = [each.id for each in self._open_deltas()[:1]] if parsed.calls else []
        calls = tuple(
            ToolCall(
                id=begun.pop() if begun else _call_id(seed, position, index, call.raw),
                name=call.name,
                arguments=call.arguments,
                raw=call.raw,
            )
            for index, call in enumerate(parsed.calls, first)
        )
        link_calls(calls, self.tools)
        return calls

    def _open_deltas(self) -> list[ToolCallDelta]:
        """Those of the call that has begun and not ended."""
        deltas: list[ToolCallDelta] = []
        for part in reversed(self.parts):
            ended = {call.id for call in part.tool_calls}
            if isinstance(part, Token):
                deltas += (each for each in part.tool_call_deltas[-1:] if each.id not in ended)
            if ended:
                break
        return deltas[::-1]

    def _deltas(self, calls: tuple[ToolCall, ...], position: int) -> tuple[ToolCallDelta, ...]:
        """For the token that has just been read, and has completed these calls."""
        parser = self.reader.parser
        if parser is None or not (calls or (self.tools and parser.is_in_call)):
            return ()
        earlier, first = self._open_deltas(), len(self.tool_calls)
        sent, deltas = "".join(each.arguments for each in earlier), []
        for index, call in enumerate(calls, first):
            piece = last_piece(sent, call._written, is_valid=call.arguments is not None)
            deltas.append(ToolCallDelta(index=index, id=call.id, name=call.name, arguments=piece))
            earlier, sent = [], ""
        is_due = position % (1 + len(sent) // _CHARACTERS_FOR_EACH_TOKEN_SKIPPED) == 0
        name, text = (is_due and parser.open_call(self.wanted)) or ("", "")
        if len(text) > len(sent) and text.startswith(sent):
            index = first + len(calls)
            call_id = earlier[0].id if earlier else _call_id(self.seed, position, index, name)
            piece = text[len(sent) :]
            deltas.append(ToolCallDelta(index=index, id=call_id, name=name, arguments=piece))
        return tuple(deltas)

    def extend(self, tokens: TokenArray, first_position: int) -> None:
        """Adds the application's own tokens from that position on, which no stop string cuts."""
        self.reader.strips_space = False
        parsed = self._read(tokens[first_position:])
        insert = Insert(
            first_position=first_position,
            end_position=len(tokens),
            text=self.visible.flush() + parsed.text,
            reasoning=parsed.reasoning,
            tool_calls=self._calls(parsed),
        )
        self.parts.append(insert)

    def replay(self, parts: list[Token | Insert], tokens: TokenArray) -> None:
        """Adds parts that were delivered before, whatever the stop strings were then."""
        for part in parts:
            if isinstance(part, Insert):
                self.reader.strips_space = False
                self._read(tokens[part.first_position : part.end_position])
                self.visible.held = ""
            else:
                text = self.visible.held + self._read([part.id]).text
                self.visible.held = text[len(part.text) :]
            self.parts.append(part)

    def rewind(self, tokens: TokenArray) -> None:
        """Becomes what it was when the session had only these tokens, but for its options."""
        kept = [part for part in self.parts if _end_position(part) <= len(tokens)]
        if self.tokens_left is not None and self.options.max_tokens is not None:
            cut = sum(isinstance(part, Token) for part in self.parts[len(kept) :])
            self.tokens_left = min(self.tokens_left + cut, self.options.max_tokens)
        last = min(len(kept) // _PARTS_BETWEEN_BOOKMARKS, len(self._bookmarks) - 1)
        if last >= 0:
            reader, held = self._bookmarks[last]
            self.reader, self.visible = reader.copy(), VisibleText(held)
            self.parts = kept[: last * _PARTS_BETWEEN_BOOKMARKS]
            del self._bookmarks[last + 1 :]
            self.replay(kept[len(self.parts) :], tokens)
        self.finish_reason = None
        first = _end_position(kept[-1]) if kept else self.first_position
        if first < len(tokens):  # the cut is inside an Insert
            self.extend(tokens, first)
        elif not kept:
            self.seed = self.script_line = None  # a rewind to the start is a retry
            self.costs, self._timed_from = Costs(), 0.0

    def _read_tested(self, tokens: list[int]) -> tuple[Parsed, str, bool]:
        """Also gives the visible text, and whether a stop function ends the reply. If one raises,
        the tokens are left unread."""
        tests = self.options.stop_tests
        before = (self.reader.copy(), replace(self.visible)) if tests else None
        parsed = self._read(tokens)
        text = self.visible.feed(parsed.text, self.options.stop_strings)
        if before is None or not text:
            return parsed, text, False
        try:
            so_far = self.text + text
            return parsed, text, any(test(so_far) for test in tests)
        except BaseException:
            self.reader, self.visible = before
            raise

    def _count_time(self, cached_tokens: int) -> None:
        now, costs = time.perf_counter(), self.costs
        seconds, self._timed_from = now - self._timed_from, now
        if self.has_draws:
            costs.later_seconds += seconds
            costs.later_tokens += 1
        else:
            costs.cached_tokens, costs.first_token_seconds = cached_tokens, seconds

    def deliver(self, draw: Draw, position: int, context_length: int, cached_tokens: int) -> Token:
        is_stop = draw.token in self.rules().stop_tokens
        is_full = position + 1 >= context_length
        parsed, text, is_told_to_stop = self._read_tested([] if is_stop else [draw.token])
        is_stop |= is_told_to_stop
        self._count_time(cached_tokens)
        is_cut = self.tokens_left == 1 and not self.options.resumable
        if is_stop or is_full or is_cut or self.visible.stopped:
            parsed.text = ""
            self.reader.finish(self.wanted, parsed)
            text += self.visible.feed(parsed.text, self.options.stop_strings) + self.visible.flush()
        if self.tokens_left is not None:
            self.tokens_left -= 1
        if is_stop or self.visible.stopped:
            self.finish_reason = "tool_calls" if parsed.calls or self.tool_calls else "stop"
        elif is_full:
            self.finish_reason = "context"
        elif self.tokens_left == 0:
            self.finish_reason = "length"
        calls = self._calls(parsed, position) if parsed.calls else ()
        token = Token(
            id=draw.token,
            position=position,
            text=text,
            reasoning=parsed.reasoning,
            tool_calls=calls,
            tool_call_deltas=self._deltas(calls, position),
            logprob=None if self.options.logprobs is None else draw.logprob,
            top_logprobs=draw.top_logprobs,
            drafted=draw.drafted,
            finish_reason=self.finish_reason,
        )
        self.parts.append(token)
        return token

    def without_stop_string(self, tokens: TokenArray) -> tuple[TokenArray, str]:
        """A raw session's tokens up to the reply's stop string, and text to follow them.

        The stop string may begin inside a token, whose visible part then has to be encoded anew.
        """
        tokenizer = self.assets.tokenizer
        if not self.visible.stopped or tokenizer is None:
            return array("i", tokens), ""
        text = self.text.encode()
        kept = offset = kept_offset = 0
        for count, token in enumerate(self.tokens, 1):
            data = tokenizer._visible_bytes(token.id)
            if not text.startswith(data, offset):
                break
            offset += len(data)
            if offset == len(text) or text[offset] & 0xC0 != 0x80:  # between characters
                kept, kept_offset = count, offset
        return tokens[: self.first_position + kept], text[kept_offset:].decode()

    def message(self, added_text: str | None) -> Message | None:
        """The reply as a chat message, with text that was appended but is not yet tokenized."""
        text, reasoning, calls = self.text, self.reasoning, self.tool_calls
        if added_text is not None or (self.parts and not self.ends_with_draw):
            reader = self.reader.copy()
            added = reader.read_text(added_text or "", self.wanted)
            reader.finish(self.wanted, added)
            text += self.visible.held + added.text
            reasoning += added.reasoning
            was_drawn = added_text is None and isinstance(self.parts[-1], Token)
            calls += self._calls(added, _end_position(self.parts[-1]) if was_drawn else None)
        if not (text or reasoning or calls or self.ends_with_draw):
            return None
        message: Message = {"role": "assistant", "content": None if calls and not text else text}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [call._in_message() for call in calls]
        return message

    def snapshot(self) -> Reply:
        tokens, costs = self.tokens, self.costs
        usage = Usage(
            prompt_tokens=tokens[0].position if tokens else self.first_position,
            cached_tokens=costs.cached_tokens,
            generated_tokens=len(tokens),
            first_token_seconds=costs.first_token_seconds,
            tokens_per_second=costs.later_seconds and costs.later_tokens / costs.later_seconds,
        )
        reply: Reply = Reply(
            text=self.text,
            reasoning=self.reasoning,
            tool_calls=self.tool_calls,
            tokens=tuple(tokens),
            seed=self.seed or 0,
            finish_reason=self.finish_reason,
            usage=usage,
        )
        reply._set_link(self.options.parse_answer)
        return reply

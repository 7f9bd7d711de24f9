"""One conversation, or one raw text, with a model."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, Literal, TypeAlias, get_args

import anyio.to_thread

from moe_sdk._api.stream import Stream
from moe_sdk._base import validate
from moe_sdk._base.json_values import copied_json
from moe_sdk._base.progress import ProgressCallback
from moe_sdk._conversation.reply_options import (
    KEEP,
    Keep,
    ReplyOptions,
    StopLike,
    check_changes,
    option_changes,
)
from moe_sdk._conversation.tokenizing import count_tokens
from moe_sdk._generation.generator import Generator
from moe_sdk._generation.leases import Lease
from moe_sdk._guidance.formats import ChoiceLike, FormatLike, warn_of_traps
from moe_sdk._saved import transfer
from moe_sdk._saved.record import Record
from moe_sdk._scheduler.request import Slot
from moe_sdk._text.messages import (
    ChatSettings,
    Reasoning,
    checked_new_message,
    checked_reasoning,
    checked_variables,
)
from moe_sdk._text.tools import ToolLike, checked_tools
from moe_sdk._types.drafter import Drafter, Verification
from moe_sdk._types.reply import Answer_co, Reply
from moe_sdk._types.sampling import LogitsProcessor, Sampling, checked_sampling

Overflow: TypeAlias = Literal["error", "drop_oldest"]


@dataclass(frozen=True, kw_only=True, slots=True)
class SessionStats:
    evaluated_tokens: int
    """Tokens of prompts that the engine computed, and any that it had to compute again."""
    reused_tokens: int
    """Tokens of prompts whose state was already there."""
    generated_tokens: int
    drafted_tokens: int = 0
    """Tokens of drafts that were verified."""
    accepted_tokens: int = 0


class Session(validate.Sealed):
    """A chat or a raw text, as fixed by its first content. `Model.session` makes one.

    `add`, `set_messages`, `append` and `stream` only record; tokenizing happens off the event
    loop at the next await. Each takes the session over from an earlier stream, whose next read
    raises SessionBusyError; if a task is waiting in that stream, the new call raises it instead.
    """

    def __init__(self, generator: Generator, sampling: Sampling) -> None:
        self._model = generator.model
        self._sampling = sampling
        self._generator = generator
        self._history = generator.history

    def __repr__(self) -> str:
        """It shows no content, since it may end up in a log."""
        history, reply = self._history, self._history.reply
        facts = [{None: "empty", True: "chat", False: "raw text"}[history.is_chat]]
        facts.append(f"{len(history.tokens)} of {self._model.plan.context_length} tokens")
        facts += ["input pending"] * bool(history.edits)
        facts += ["reply unfinished"] * (reply.has_draws and not reply.finished)
        facts += ["closed"] * (not self._generator.is_open)
        return f"<moe_sdk.Session of {self._model.plan.family}: {', '.join(facts)}>"

    @property
    def tokens(self) -> list[int]:
        """A copy of the ids that were tokenized and delivered; never of those that ran ahead."""
        return self._history.tokens.tolist()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the chat, with as much of the latest reply as was delivered."""
        return [copied_json("a message", message) for message in self._history.messages()]

    @property
    def reply(self) -> Reply | None:
        """The latest reply from its start, or None before the first."""
        return self._history.latest_reply()

    @property
    def tools(self) -> list[dict[str, Any]]:
        """As OpenAI's schemas. Assign those, or typed functions, which `ToolCall.run` runs.

        Like `reasoning`, a change applies from the next reply that has not begun.
        """
        return [copied_json("a tool", tool.schema()) for tool in self._history.settings.tools]

    @tools.setter
    def tools(self, tools: Iterable[ToolLike] | None) -> None:
        if checked := checked_tools(tools):
            self._model.assets.check_takes_tools()
        self._configure(replace(self._history.settings, tools=checked))

    @property
    def reasoning(self) -> Reasoning:
        """False or True, an effort from "minimal" to "max", or None for the model's default."""
        return self._history.settings.reasoning

    @reasoning.setter
    def reasoning(self, reasoning: Reasoning) -> None:
        self._configure(replace(self._history.settings, reasoning=checked_reasoning(reasoning)))

    @property
    def template_variables(self) -> Mapping[str, Any]:
        """More variables for the chat template. To change them, assign a dict."""
        return MappingProxyType(copied_json("variables", self._history.settings.variables))

    @template_variables.setter
    def template_variables(self, variables: Mapping[str, Any] | None) -> None:
        self._configure(replace(self._history.settings, variables=checked_variables(variables)))

    @property
    def overflow(self) -> Overflow:
        """With "drop_oldest", a chat's prompt leaves its oldest turns out when it must."""
        return "drop_oldest" if self._history.drops_oldest else "error"

    @overflow.setter
    def overflow(self, overflow: Overflow) -> None:
        validate.choice("overflow", overflow, get_args(Overflow))
        self._history.drops_oldest = overflow == "drop_oldest"

    @property
    def sampling(self) -> Sampling:
        """What a stream's own `sampling` leaves out. It applies from the next stream on."""
        return self._sampling

    @sampling.setter
    def sampling(self, sampling: Sampling | None) -> None:
        self._sampling = checked_sampling(sampling, self._model.plan.vocabulary_size)

    def _configure(self, settings: ChatSettings) -> None:
        self._generator.take_over()
        self._history.configure(settings)

    @property
    def priority(self) -> int:
        """A higher one gets eight times the share of time, and takes memory from lower ones."""
        return self._generator.slot.priority

    @priority.setter
    def priority(self, priority: int) -> None:
        priority = validate.integer("priority", priority, -(2**31))
        slot, engine = self._generator.slot, self._model.native.engine
        if engine.is_open:
            engine.check_open()
        self._model.scheduler.set_priority(slot, priority)

    def stats(self) -> SessionStats:
        return SessionStats(
            evaluated_tokens=self._generator.slot.evaluated_tokens,
            reused_tokens=self._generator.slot.reused_tokens,
            generated_tokens=self._generator.generated_tokens,
            drafted_tokens=self._generator.speculator.drafted_tokens,
            accepted_tokens=self._generator.speculator.accepted_tokens,
        )

    def add(self, /, role: str, content: Any, **fields: Any) -> None:
        """Adds a message to the chat. An unfinished reply ends where it was cut.

        `content` is a string or a list of text parts. A tool's result may be any JSON value.
        """
        self._edit_messages([{"role": role, "content": content, **fields}], replace=False)

    def set_messages(self, messages: Iterable[Mapping[str, Any]]) -> None:
        """Replaces the chat. Only the tokens from the first change on are evaluated again."""
        if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
            raise TypeError(f"messages must be a list of dicts, not {type(messages).__name__}")
        self._edit_messages(messages, replace=True)

    def _edit_messages(self, messages: Iterable[object], *, replace: bool) -> None:
        checked = [checked_new_message(message) for message in messages]
        self._history.check_chat()
        self._generator.take_over()
        self._history.add_messages(checked, replace=replace)

    def append(self, text_or_ids: str | Iterable[int]) -> None:
        """Continues the tokens with no template. Text never becomes control tokens.

        In a chat, this extends the unfinished reply or starts one.
        """
        piece: str | validate.TokenArray
        if isinstance(text_or_ids, str):
            piece = validate.text("text", text_or_ids)
            self._model.assets.require_tokenizer()
        else:
            piece = validate.token_ids("ids", text_or_ids, self._model.plan.vocabulary_size)
        self._generator.take_over()
        if piece:
            self._history.append(piece)

    def stream(
        self,
        prompt: str | None = None,
        *,
        max_tokens: int | Keep | None = KEEP,
        sampling: Sampling | Keep | None = KEEP,
        stop: StopLike | Keep | None = KEEP,
        logits_processor: LogitsProcessor | Keep | None = KEEP,
        ignore_eos: bool | Keep | None = KEEP,
        resumable: bool | Keep | None = KEEP,
        logprobs: int | Keep | None = KEEP,
        response_format: "FormatLike[Any] | Keep | None" = KEEP,
        tool_choice: ChoiceLike | Keep | None = KEEP,
        max_reasoning_tokens: int | Keep | None = KEEP,
        drafter: Drafter | Keep | None = KEEP,
        draft_length: int | Literal["auto"] | Keep | None = KEEP,
        on_verify: Callable[[Verification], object] | Keep | None = KEEP,
        on_progress: ProgressCallback | Keep | None = KEEP,
    ) -> Stream:
        """Streams a reply to `prompt`, which is added as a user message.

        Without a prompt, it answers what was added since the last reply, or else resumes that
        reply, or yields nothing if that has finished. On a resume, a keyword that is left out
        keeps its value and None clears it.

        `max_tokens` counts from this call. `stop` holds strings and token ids that end the reply
        and are not shown. `logprobs` asks for each token's log-probability and for that many of
        the most likely tokens. `on_progress` follows the evaluation of the prompt.

        A function in `stop` gets the answer so far, and ends the reply by returning true.
        `logits_processor(tokens, logits)` returns the logits to draw from; a plain one runs on a
        worker thread. What either raises comes out of the stream, and the reply can be resumed.

        Text that may begin a stop string or a call is held back, and `max_tokens` leaves it for
        the resume. With `resumable=False` the reply ends there for good, and gives that text too.

        The answer will match `response_format`: a JSON schema, a type that pydantic knows, or a
        regular expression. `tool_choice` is "auto", "none", "required", or the tool to call.
        Neither can change within a reply. Reasoning is ended after `max_reasoning_tokens`.

        A `drafter` makes the same reply come sooner. `draft_length` is the most that it is asked
        for; by default that follows the measured gain. `on_verify` gets each `Verification`.
        """
        warn_of_traps(response_format)
        changes = option_changes(
            self._model,
            max_tokens=max_tokens,
            sampling=sampling,
            stop=stop,
            logits_processor=logits_processor,
            ignore_eos=ignore_eos,
            resumable=resumable,
            logprobs=logprobs,
            response_format=response_format,
            tool_choice=tool_choice,
            max_reasoning_tokens=max_reasoning_tokens,
            drafter=drafter,
            draft_length=draft_length,
            on_verify=on_verify,
            on_progress=on_progress,
        )
        self._generator.check_open()
        if prompt is None:
            return Stream(self._generator, self._open_reply(changes))
        check_changes(ReplyOptions(), changes, self._history.settings.tools, has_begun=False)
        self.add("user", validate.text("prompt", prompt))
        lease = self._open_reply(changes)
        lease.prompt_edit = self._history.edit_count - 1
        return Stream(self._generator, lease)

    def _check_has_content(self) -> None:
        self._generator.check_open()
        if not (self._history.tokens or self._history.edits or self._history.reply.finished):
            raise ValueError("the session is empty: give a prompt, or call add() or append() first")

    def _open_reply(self, changes: dict[str, Any]) -> Lease:
        self._check_has_content()
        if not (reply := self._history.reply).finished:
            check_changes(reply.options, changes, reply.tools, has_begun=reply.has_draws)
        lease = self._generator.take_over()
        if "max_tokens" in changes:
            self._history.make_room(self._model.plan.context_length, changes["max_tokens"])
        (reply := self._history.reply).open(changes, self._sampling)
        if self._model.script is not None and not reply.finished:
            self._model.script.assign(reply)
        return lease

    async def generate(
        self,
        prompt: str | None = None,
        *,
        max_tokens: int | Keep | None = KEEP,
        sampling: Sampling | Keep | None = KEEP,
        stop: StopLike | Keep | None = KEEP,
        logits_processor: LogitsProcessor | Keep | None = KEEP,
        ignore_eos: bool | Keep | None = KEEP,
        resumable: bool | Keep | None = KEEP,
        logprobs: int | Keep | None = KEEP,
        response_format: "FormatLike[Answer_co] | Keep | None" = KEEP,
        tool_choice: ChoiceLike | Keep | None = KEEP,
        max_reasoning_tokens: int | Keep | None = KEEP,
        drafter: Drafter | Keep | None = KEEP,
        draft_length: int | Literal["auto"] | Keep | None = KEEP,
        on_verify: Callable[[Verification], object] | Keep | None = KEEP,
        on_progress: ProgressCallback | Keep | None = KEEP,
    ) -> Reply[Answer_co]:
        """`stream`, collected. Cancelled, it keeps its progress, and another call resumes."""
        stream = self.stream(
            prompt,
            max_tokens=max_tokens,
            sampling=sampling,
            stop=stop,
            logits_processor=logits_processor,
            ignore_eos=ignore_eos,
            resumable=resumable,
            logprobs=logprobs,
            response_format=response_format,
            tool_choice=tool_choice,
            max_reasoning_tokens=max_reasoning_tokens,
            drafter=drafter,
            draft_length=draft_length,
            on_verify=on_verify,
            on_progress=on_progress,
        )
        # Held now, because after a stop() the session may have moved on before this task wakes.
        reply = self._history.reply
        async for _ in stream:
            pass
        return reply.snapshot()

    async def verify(
        self, ids: Iterable[int], *, sampling: Sampling | Keep | None = KEEP
    ) -> Verification:
        """One speculative step by hand, which starts or resumes a reply. `ids` may be empty.

        It commits those that would have been drawn anyway, and the model's next token. Cancelled
        or stopped, it commits nothing.
        """
        draft = tuple(validate.token_ids("ids", ids, self._model.plan.vocabulary_size))
        lease = self._open_reply(option_changes(self._model, sampling=sampling))
        return await self._generator.verify(lease, draft)

    async def prefill(self, *, on_progress: ProgressCallback | None = None) -> None:
        """Evaluates what was added, ahead of need. Cancelled, it keeps the finished chunks."""
        validate.callback("on_progress", on_progress)
        await self._generator.prefill(self._generator.take_over(), on_progress)

    async def count_tokens(self) -> int:
        """The tokens of the prompt as it stands, with template and tools, even if they would not
        fit. It evaluates nothing, and does not disturb a stream."""
        self._generator.check_open()
        history, context_length = self._history.copy(), self._model.plan.context_length
        return await anyio.to_thread.run_sync(
            count_tokens, history, context_length, abandon_on_cancel=True
        )

    async def score(self, candidates: Iterable[str | Iterable[int]]) -> list[float]:
        """The log probability of each as the text that comes next, with no end token after it.

        The prompt is evaluated once, and the candidates together. The session is unchanged.
        """
        self._check_has_content()
        twin = self._generator.fork()
        try:
            return await twin.score(candidates)
        finally:
            twin.close()

    def stop(self) -> None:
        """The stop button, for any task or thread. The current stream ends normally, the reply
        stays unfinished, and the session is free at once."""
        self._generator.stop()

    def fork(self) -> "Session":
        """A session with the same history, which shares this one's state until either changes it.

        It does not disturb a stream. An unfinished reply keeps its seed and all but its drafter
        and its `on_` callbacks.
        """
        return Session(self._generator.fork(), self._sampling)

    def rewind(self, length: int) -> None:
        """Cuts the session back to that many tokens; in a chat, only within the latest reply.

        A reply that is cut is unfinished, and resumes as it went before. Cut to its start, it
        draws a new seed unless it was given one.
        """
        self._generator.rewind(validate.integer("length", length, 0))

    async def save(self, path: str | os.PathLike[str], *, state: bool = True) -> None:
        """Writes the session to one file, for `Model.restore`. It does not disturb a stream.

        Without `state` the file is small, and its tokens are evaluated again after a restore. If
        this fails or is cancelled, a file that was at `path` stays as it was.
        """
        target = validate.path("path", path)
        self._generator.check_open()
        if validate.flag("state", state):
            twin = self._generator.fork()
        else:
            twin = Generator(self._model, self._history.copy(), Slot())
        record = Record(history=twin.history, sampling=self._sampling, priority=self.priority)
        try:
            await twin.catch_up()
            await transfer.save(self._model, record, twin.slot, target)
        finally:
            twin.discard()

    def close(self) -> None:
        """Leaves the session's state for others to reuse while there is room, as dropping it
        does. The snapshots stay readable."""
        self._generator.close()

"""The open conversation, and its turns: asking, resuming and retrying, with compaction.

Any turn may be cancelled. What was delivered by then is in the transcript.

The transcript is written after every change. The state can take gigabytes, so it is written only
when the conversation is left; a state that is older than the transcript still serves as a prefix.
"""

import dataclasses
from typing import Any

import moe_sdk
from moe_sdk._cli.chat.compaction import Compactor
from moe_sdk._cli.chat.screen import Meter, Screen, gauge
from moe_sdk._cli.chat.store import ChatError, LockedFolder, Message, Transcript
from moe_sdk._cli.common import ChatOptions, session_reasoning

_ENDINGS = {
    "length": "The reply reached --max-tokens. /resume goes on.",
    "context": "The context is full. /resume makes room and goes on; so does a new message.",
}


def _spoken(messages: list[Message]) -> list[tuple[str, str]]:
    return [
        (each["role"], each.get("content") or each.get("reasoning_content") or "")
        for each in messages
    ]


@dataclasses.dataclass(kw_only=True, slots=True)
class Conversation:
    screen: Screen
    session: moe_sdk.Session
    transcript: Transcript
    folder: LockedFolder | None = None
    """None until the conversation has a name."""
    is_saved: bool = True
    """False after a failure to write the transcript."""
    has_new_state: bool = False

    def session_is_current(self) -> bool:
        return _spoken(self.session.messages) == _spoken(self.transcript.context())

    def update(self, transcript: Transcript) -> None:
        self.transcript, self.has_new_state = transcript, True
        if self.folder is None:
            return
        try:
            self.folder.write(transcript)
        except ChatError as error:
            self.is_saved = False
            self.screen.error(f"the conversation is not saved: {error}")
        else:
            self.is_saved = True

    async def restore_state(self, model: moe_sdk.Model) -> None:
        if self.folder is None or not self.folder.state_path.exists():
            return
        try:
            async with self.screen.status(lambda: "Restoring…"):
                restored = await model.restore(self.folder.state_path)
        except (moe_sdk.SnapshotError, moe_sdk.ContextOverflowError) as error:
            self.screen.note(f"The saved state is not used, so the chat is read again: {error}")
        else:
            self.session.close()
            self.session = restored

    async def save_state(self) -> None:
        if not self.is_saved:
            self.update(self.transcript)
        if self.folder is None or not (self.has_new_state and self.is_saved):
            return
        try:
            async with self.screen.status(lambda: "Saving the state… Ctrl-C skips it."):
                if not self.session_is_current():  # what was taken back must not stay on disk
                    self.session.set_messages(self.transcript.asking("").context())
                    async with self.session.stream():
                        pass
                await self.session.save(self.folder.state_path)
        except (moe_sdk.MoeError, ValueError) as error:
            self.screen.note(f"The state is not saved, so opening will be slower: {error}")

    def close(self) -> None:
        self.session.close()
        if self.folder is not None:
            self.folder.close()


@dataclasses.dataclass
class Chat:
    """A loaded model, the options that commands change, and the conversation that is open."""

    model: moe_sdk.Model
    source: str
    drafter: moe_sdk.Drafter | None
    options: ChatOptions
    screen: Screen
    next_line: str = ""
    """What the editor is to start with."""

    def __post_init__(self) -> None:
        self._compactor = Compactor(self.model)
        self.conversation = self.blank()

    def blank(self) -> Conversation:
        transcript = Transcript(model=self.source, system=self.options.system)
        return Conversation(screen=self.screen, session=self.model.session(), transcript=transcript)

    async def gauge(self) -> str:
        conversation, used = self.conversation, 0
        if conversation.session.tokens and conversation.session_is_current():
            used = len(conversation.session.tokens)
        elif conversation.transcript.messages:
            used = await self._compactor.size(conversation.transcript.asking("").context())
        return gauge(used, self.model.plan.context_length)

    async def ask(self, text: str, *, instead_of_last: bool = False) -> None:
        before = self.conversation.transcript
        asked = (before.cut(before.last_turn) if instead_of_last else before).asking(text)
        alone = dataclasses.replace(asked, summary="", summarized=asked.last_turn)
        if await self._compactor.size(alone.context()) >= self.model.plan.context_length:
            raise self._too_long()
        await self._answer(asked)

    async def retry(self) -> None:
        transcript = self.conversation.transcript
        if not transcript.messages:
            raise ChatError("there is no message to answer again")
        sampling = dataclasses.replace(self.options.sampling(), seed=None)
        await self._answer(transcript.cut(transcript.last_turn + 1), sampling=sampling)

    async def resume(self) -> None:
        conversation = self.conversation
        transcript, reply = conversation.transcript, conversation.session.reply
        if not transcript.unfinished:
            raise ChatError("there is no unfinished reply to resume")
        if transcript.messages[-1]["role"] == "user":
            await self._answer(transcript)
            return
        is_open = reply is not None and reply.finish_reason in (None, "length")
        if is_open and conversation.session_is_current() and conversation.session.tokens:
            await self._stream()
            return
        if await self._rebuild_reply(transcript):
            await self._stream()
        else:
            self.screen.note("That reply cannot go on from here, so it starts again.")
            await self._answer(conversation.transcript.cut(transcript.last_turn + 1))

    async def _rebuild_reply(self, transcript: Transcript) -> bool:
        """Puts an unfinished reply's text back in the session, if its markup is not needed."""
        conversation, text = self.conversation, transcript.messages[-1]["content"]
        if not await self._make_room(transcript, transcript.asking("")):
            raise ChatError("this reply fills the context; a new message makes room")
        self._set_prompt(conversation.transcript.cut(transcript.last_turn + 1), reasoning=False)
        conversation.session.append(text)
        async with conversation.session.stream():
            reply = conversation.session.reply
        return reply is not None and bool(reply.text) and text.startswith(reply.text)

    async def compact(self, *, keep_recent: bool) -> bool:
        """Returns False if there is no older turn to summarize."""
        before, meter = self.conversation.transcript, Meter(self.model)
        async with self.screen.status(lambda: f"Summarizing older turns… {meter.tokens} tokens"):
            after = await self._compactor.compacted(before, meter.on_token, keep_recent=keep_recent)
        if after == before:
            return False
        self.conversation.update(after)
        fate = "are now a summary" if after.summary else "are left out: the summary was empty"
        self.screen.note(f"The first {after.summarized} messages {fate}. /history has them all.")
        return True

    def _too_long(self) -> ChatError:
        return ChatError(
            f"that message is too long for a context of {self.model.plan.context_length:,} "
            "tokens, and was not sent; shorten it, or restart with a larger --context-length"
        )

    async def _make_room(self, transcript: Transcript, measured: Transcript) -> bool:
        """Makes `transcript` current, compacted if `measured` is long. Returns whether it fits."""
        size = await self._compactor.size(measured.context())
        self.conversation.update(transcript)
        if size > self._compactor.limit and await self.compact(keep_recent=True):
            now = self.conversation.transcript
            measured = dataclasses.replace(measured, summary=now.summary, summarized=now.summarized)
            size = await self._compactor.size(measured.context())
        return size < self.model.plan.context_length

    async def _answer(self, asked: Transcript, **changes: Any) -> None:
        before = self.conversation.transcript
        if not await self._make_room(asked, asked):
            self.conversation.update(before)
            raise self._too_long()
        reasoning = session_reasoning(self.options.reasoning)
        self._set_prompt(self.conversation.transcript, reasoning=reasoning)
        await self._stream(**changes)

    def _set_prompt(self, asked: Transcript, *, reasoning: Any) -> None:
        self.conversation.session.reasoning = reasoning
        self.conversation.session.set_messages(asked.context())

    def _status(self, meter: Meter, is_reasoning: bool) -> str:
        if not meter.tokens:
            doing = meter.prefill()
        elif is_reasoning and (self.options.hide_reasoning or not self.options.stream):
            doing = "Thinking…"
        else:
            doing = "" if self.options.stream else "Writing…"
        return " · ".join(filter(None, (doing, meter.live() if self.options.metrics else "")))

    async def _stream(self, **changes: Any) -> None:
        options, meter = self.options, Meter(self.model)
        keywords = options.stream_keywords() | changes
        if self.conversation.transcript.messages[-1]["role"] == "assistant":
            keywords["sampling"] = dataclasses.replace(keywords["sampling"], seed=None)
        stream = self.conversation.session.stream(
            drafter=self.drafter, on_progress=meter.on_progress, **keywords
        )
        tokens: list[moe_sdk.Token] = []

        def show(some: list[moe_sdk.Token]) -> None:
            reasoning = "" if options.hide_reasoning else "".join(each.reasoning for each in some)
            self.screen.write(reasoning, "".join(each.text for each in some))

        try:
            async with (
                self.screen.status(lambda: self._status(meter, not any(t.text for t in tokens))),
                stream,
            ):
                async for token in stream:
                    tokens.append(token)
                    meter.on_token()
                    if options.stream:
                        show([token])
        finally:
            self._record(tokens)
            if not options.stream:
                show(tokens)
            self.screen.end_reply()
            if options.metrics:
                self.screen.note(meter.total())
        if tokens and (ending := _ENDINGS.get(tokens[-1].finish_reason or "")):
            self.screen.note(ending)

    def _record(self, tokens: list[moe_sdk.Token]) -> None:
        conversation = self.conversation
        last = conversation.session.messages[-1] if tokens else {}
        if last.get("role") == "assistant":
            earlier = conversation.transcript.messages[-1]  # a rebuilt reply lacks its reasoning
            transcript = conversation.transcript.answered(
                last.get("content") or "",
                last.get("reasoning_content") or earlier.get("reasoning_content", ""),
                unfinished=tokens[-1].finish_reason not in ("stop", "tool_calls"),
            )
            conversation.update(dataclasses.replace(transcript, model=self.source))

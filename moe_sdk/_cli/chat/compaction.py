"""Makes room in the context by having the model summarize the older turns."""

import bisect
import dataclasses
from collections.abc import Callable
from contextlib import closing

import moe_sdk
from moe_sdk._cli.chat.store import Message, Transcript

_REQUEST = (
    "Summarize our conversation so far in at most {} words. Keep the details that matter, such as "
    "names. Use only what was said, and add nothing. Write only the summary."
)
_MOST_SUMMARY_TOKENS = 1024
_MOST_RESERVED_TOKENS = 8192


class Compactor:
    def __init__(self, model: moe_sdk.Model) -> None:
        self._model = model
        self._length = length = model.plan.context_length
        self._summary_tokens = max(1, min(length // 8, _MOST_SUMMARY_TOKENS))
        self.limit = length - min(length // 4, _MOST_RESERVED_TOKENS)
        """The longest prompt that leaves enough room for its reply."""

    async def size(self, messages: list[Message]) -> int:
        """Counts a prompt's tokens, up to the context's length, without evaluating them."""
        with closing(self._model.session()) as session:
            session.set_messages(messages)
            try:
                return min(await session.count_tokens(), self._length)
            except moe_sdk.ContextOverflowError:
                return self._length

    def _first_kept(self, transcript: Transcript, *, keep_recent: bool) -> int:
        """Recent turns stay as they are, in a quarter of the context at most."""
        last = transcript.last_turn if transcript.unfinished else len(transcript.messages)
        earliest = transcript.summarized + 2 if keep_recent else transcript.last_turn
        starts = range(max(earliest, transcript.summarized + 2), last, 2)

        def is_small(start: int) -> bool:
            # A byte is a token at most, so no tokenizer can make this too large.
            kept = transcript.messages[start:]
            return sum(len(each["content"].encode()) + 16 for each in kept) <= self._length // 4

        index = bisect.bisect_left(starts, True, key=is_small)
        return starts[index] if index < len(starts) else last

    def _request(self, transcript: Transcript, end: int) -> list[Message]:
        text = _REQUEST.format(max(1, self._summary_tokens // 2))
        return transcript.cut(end).asking(text).context()

    async def _fits(self, request: list[Message]) -> bool:
        return await self.size(request) + self._summary_tokens < self._length

    async def _next_request(self, transcript: Transcript, end: int) -> tuple[list[Message], int]:
        """Asks for a summary of as many turns as fit. A turn too long by itself is clipped."""
        first = transcript.summarized
        while end > first + 2 and not await self._fits(self._request(transcript, end)):
            end = first + max(1, (end - first) * 3 // 8) * 2
        request = self._request(transcript, end)
        earlier, turn = transcript.messages[:first], transcript.messages[first:end]
        longest = max(len(message["content"]) for message in turn)
        while longest and not await self._fits(request):
            longest = longest * 3 // 4
            clipped = (
                {"role": each["role"], "content": each["content"][:longest]} for each in turn
            )
            shorter = dataclasses.replace(transcript, messages=(*earlier, *clipped))
            request = self._request(shorter, end)
        return request, end

    async def _summary(self, request: list[Message], on_token: Callable[[], None]) -> str:
        # The request starts as the chat does, so the chat's state serves it.
        with closing(self._model.session(reasoning=False)) as session:
            session.set_messages(request)
            pieces = []
            async for token in session.stream(
                max_tokens=self._summary_tokens,
                max_reasoning_tokens=self._summary_tokens // 4,
                sampling=moe_sdk.Sampling(temperature=0.2),
            ):
                pieces.append(token.text)
                on_token()
        return "".join(pieces).strip()

    async def compacted(
        self, transcript: Transcript, on_token: Callable[[], None], *, keep_recent: bool
    ) -> Transcript:
        """Summarizes the older turns, if there are any. No message leaves the transcript."""
        goal = self._first_kept(transcript, keep_recent=keep_recent)
        while transcript.summarized < goal:
            request, end = await self._next_request(transcript, goal)
            summary = await self._summary(request, on_token) or transcript.summary
            transcript = dataclasses.replace(transcript, summary=summary, summarized=end)
        return transcript

"""The conversation that is open: its transcript, the session that caches it, and its saving.

The transcript is written after every change. The state can take gigabytes, so it is written only
when the conversation is left; one that is older than the transcript still serves as a prefix.
"""

import dataclasses

import moe_sdk
from moe_sdk._cli.chat.screen import Screen
from moe_sdk._cli.chat.store import Slot
from moe_sdk._cli.chat.transcript import ChatError, Message, Transcript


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
    slot: Slot | None = None
    """None until it has a name."""
    is_saved: bool = True
    """False after a failure to write the transcript."""
    has_new_state: bool = False

    def session_is_current(self) -> bool:
        return _spoken(self.session.messages) == _spoken(self.transcript.context())

    def update(self, transcript: Transcript) -> None:
        self.transcript, self.has_new_state = transcript, True
        if self.slot is None:
            return
        try:
            self.slot.write(transcript)
        except ChatError as error:
            self.is_saved = False
            self.screen.error(f"the conversation is not saved: {error}")
        else:
            self.is_saved = True

    async def restore_state(self, model: moe_sdk.Model) -> None:
        if self.slot is None or not self.slot.state_path.exists():
            return
        try:
            async with self.screen.status(lambda: "Restoring…"):
                restored = await model.restore(self.slot.state_path)
        except (moe_sdk.SnapshotError, moe_sdk.ContextOverflowError):
            self.screen.note("Its saved state is of no use here, so the model will read it again.")
        else:
            self.session.close()
            self.session = restored

    async def save_state(self) -> None:
        if not self.is_saved:
            self.update(self.transcript)
        if self.slot is None or not (self.has_new_state and self.is_saved):
            return
        try:
            async with self.screen.status(lambda: "Saving the state… Ctrl-C skips it."):
                if not self.session_is_current():  # what was taken back must not stay on disk
                    self.session.set_messages(self.transcript.asking("").context())
                    async with self.session.stream():
                        pass
                await self.session.save(self.slot.state_path)
        except (moe_sdk.MoeError, ValueError) as error:
            self.screen.note(f"The state is not saved, so opening will be slower: {error}")

    def close(self) -> None:
        self.session.close()
        if self.slot is not None:
            self.slot.release()

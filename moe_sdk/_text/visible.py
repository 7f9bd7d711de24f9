"""Turns a reply's bytes into text that is safe to show as it arrives."""

import codecs
from collections.abc import Sequence


class VisibleText:
    """Releases only whole characters, and nothing that may turn out to begin a stop string.

    What is released does not depend on how the bytes were split into tokens.
    """

    def __init__(self, held: str = "", pending: bytes = b"") -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoder.decode(pending)
        self.held = held
        self.stopped = False

    @property
    def pending(self) -> bytes:
        """The start of a character that is not yet whole."""
        return self._decoder.getstate()[0]

    def copy(self) -> "VisibleText":
        twin = VisibleText(self.held, self.pending)
        twin.stopped = self.stopped
        return twin

    def feed(self, data: bytes, stops: Sequence[str]) -> str:
        text = self.held + self._decoder.decode(data)
        # The stop string that ends first wins, and of those that end together, the longest.
        hits = [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]
        if hits:
            self.stopped = True
            self.held = ""
            return text[: min(hits)[1]]
        earliest = max(0, len(text) - max(map(len, stops), default=0))
        safe = next(
            (
                start
                for start in range(earliest, len(text))
                if any(stop.startswith(text[start:]) for stop in stops)
            ),
            len(text),
        )
        self.held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Releases a near miss. Half a character is dropped, since nothing can complete it."""
        self._decoder.reset()
        held, self.held = self.held, ""
        return held

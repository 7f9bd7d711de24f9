"""Holds back what may turn out to begin a stop string."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class VisibleText:
    """What is released does not depend on how the text was split."""

    held: str = ""
    stopped: bool = False

    def feed(self, more: str, stops: Sequence[str]) -> str:
        if self.stopped:
            return ""
        text = self.held + more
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
        """Releases a near miss."""
        held, self.held = self.held, ""
        return held

"""The figures of a chat: how full the context is, and how fast a reply comes."""

import time
from collections import deque

import moe_sdk

_GAUGE_CELLS = 10
_WINDOW_TOKENS = 32


def gauge(used: int, length: int) -> str:
    cells = round(_GAUGE_CELLS * used / length)
    bar = "█" * cells + "░" * (_GAUGE_CELLS - cells)
    return f"context {bar} {used / length:.0%} ({used:,} of {length:,})"


class Meter:
    """Follows one stream."""

    def __init__(self, model: moe_sdk.Model) -> None:
        self._model = model
        self._before = model.stats()
        self._started = time.perf_counter()
        self._first_token_at = 0.0
        self._recent: deque[float] = deque(maxlen=_WINDOW_TOKENS)
        self._prefill: moe_sdk.Progress | None = None
        self.tokens = 0

    def on_progress(self, progress: moe_sdk.Progress) -> None:
        self._prefill = progress

    def on_token(self) -> None:
        self._recent.append(time.perf_counter())
        self._first_token_at = self._first_token_at or self._recent[0]
        self.tokens += 1

    def prefill(self) -> str:
        if self._prefill is None:
            return "Reading…"
        return f"Reading… {self._prefill.done:,} of {self._prefill.total:,} tokens"

    def _line(self, tokens: int, since: float, *, disk_rate: bool) -> str:
        now, before = self._model.stats(), self._before
        hits = now.expert_hits + now.device_hits - before.expert_hits - before.device_hits
        lookups = hits + now.expert_misses - before.expert_misses
        megabytes = (now.bytes_read - before.bytes_read) / 1e6
        parts = [f"{self.tokens:,} tokens"] if self.tokens else []
        if tokens > 1:
            parts.append(f"{(tokens - 1) / (self._recent[-1] - since):.1f} tokens/s")
        if lookups:
            parts.append(f"{hits / lookups:.0%} Expert hits")
        rate = f" at {megabytes / (time.perf_counter() - self._started):,.1f} MB/s"
        parts.append(f"{megabytes:,.0f} MB read{rate if megabytes and disk_rate else ''}")
        return " · ".join(parts)

    def live(self) -> str:
        """With the speed of the last few tokens."""
        return self._line(len(self._recent), self._recent[0] if self._recent else 0, disk_rate=True)

    def total(self) -> str:
        first = f" · first in {self._first_token_at - self._started:.1f} s"
        return self._line(self.tokens, self._first_token_at, disk_rate=False) + first * bool(
            self.tokens
        )

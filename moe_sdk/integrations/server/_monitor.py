"""What a server tells its operator: metrics, and a line of log for each request. Never content."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import prometheus_client as prometheus

from moe_sdk.integrations._completion import Usage

REQUEST_LOG = logging.getLogger("moe_sdk.requests")
CLIENT_LEFT = 499  # nginx's status for it
# Clients choose the names.
_MOST_IGNORED_NAMES = 256
_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)

_logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Course:
    """How one request went."""

    route: str
    status: int = CLIENT_LEFT
    usage: Usage = field(default_factory=Usage)
    started_at: float = field(default_factory=time.monotonic)


class Monitor:
    def __init__(self, requests_in_progress: Callable[[], float]) -> None:
        self._ignored: set[str] = set()
        self._registry = registry = prometheus.CollectorRegistry()
        self._requests = prometheus.Counter(
            "moe_requests", "Requests that have ended.", ["route", "status"], registry=registry
        )
        self._tokens = prometheus.Counter(
            "moe_tokens", "Tokens of completed requests.", ["kind"], registry=registry
        )
        self._first_output = prometheus.Histogram(
            "moe_first_token_seconds",
            "From leaving the queue.",
            buckets=_SECONDS,
            registry=registry,
        )
        self._duration = prometheus.Histogram(
            "moe_request_seconds", "From arrival to end.", buckets=_SECONDS, registry=registry
        )
        in_progress = prometheus.Gauge(
            "moe_requests_in_progress", "Running or queued.", registry=registry
        )
        in_progress.set_function(requests_in_progress)

    def metrics(self) -> tuple[bytes, str]:
        """The page, and its media type."""
        return prometheus.generate_latest(self._registry), prometheus.CONTENT_TYPE_LATEST

    def note_ignored(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._ignored and len(self._ignored) < _MOST_IGNORED_NAMES:
                self._ignored.add(name)
                _logger.warning("%r is ignored in this request and in later ones", name)

    def record(self, course: Course) -> None:
        now, usage = time.monotonic(), course.usage
        self._requests.labels(course.route, course.status).inc()
        self._duration.observe(now - course.started_at)
        self._tokens.labels("prompt").inc(usage.prompt_tokens)
        self._tokens.labels("cached").inc(usage.cached_tokens)
        self._tokens.labels("generated").inc(usage.generated_tokens)
        line = f"POST {course.route} {course.status} in {now - course.started_at:.2f} s"
        if usage.prompt_tokens:
            line += f": {usage.prompt_tokens} prompt tokens ({usage.cached_tokens} cached)"
        if usage.generated_tokens:
            self._first_output.observe(waited := max(usage.first_token_seconds, 1e-6))
            line += f" at {(usage.prompt_tokens - usage.cached_tokens) / waited:.0f}/s"
            line += f", {usage.generated_tokens} generated at {usage.tokens_per_second:.1f}/s"
        REQUEST_LOG.info("%s", line)

"""The keywords that every way of serving shares: their defaults, and their checks.

It is outside `server`, so that the command line can show the defaults without that extra.
"""

import re
from collections.abc import Iterable

from moe_sdk._base import validate

MAX_BODY_SIZE = "8MiB"
MAX_RUNNING = 16
MAX_QUEUED = 64
STORE_SIZE = "64MiB"


def origins_of(given: Iterable[str]) -> list[str]:
    """As browsers send them: in lower case, with no last slash and no default port."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"allow_origins must be a list, not {type(given).__name__}")
    origins = [validate.text("an origin", each).strip().lower().rstrip("/") for each in given]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s*?#]+", origin):
            raise ValueError(f"an origin is like https://example.com, or *, and not {origin!r}")
    return [re.sub(r"\A(http://.*):80\Z|\A(https://.*):443\Z", r"\1\2", each) for each in origins]


class Settings:
    def __init__(
        self,
        name: str,
        api_key: str | None,
        max_body_size: int | str,
        max_running: int,
        max_queued: int,
        store_size: int | str,
        allow_origins: Iterable[str] = (),
    ) -> None:
        if not validate.text("name", name):
            raise ValueError("name must not be empty")
        # An empty key is usually an unset variable, and must not leave the server open.
        if api_key is not None and not re.fullmatch(r"[!-~]+", validate.text("api_key", api_key)):
            raise ValueError("api_key must be one or more ASCII characters, without spaces")
        self.name = name
        self.api_key = api_key
        self.max_body_bytes = validate.size("max_body_size", max_body_size)
        self.max_running = validate.integer("max_running", max_running, 1)
        self.max_queued = validate.integer("max_queued", max_queued, 0)
        self.store_bytes = validate.size("store_size", store_size, least=0)
        self.allow_origins = origins_of(allow_origins)

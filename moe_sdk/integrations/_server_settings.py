"""The keywords that every way of serving shares, checked at the call.

It is outside `server`, so that the command line can show the defaults without that extra.
"""

import re
from dataclasses import dataclass, field

from moe_sdk._base import validate

MAX_BODY_SIZE = "8MiB"
MAX_RUNNING = 16
MAX_QUEUED = 64
STORE_SIZE = "64MiB"


@dataclass(frozen=True, kw_only=True, slots=True)
class Settings:
    name: str
    api_key: str | None = field(repr=False)
    max_body_bytes: int
    max_running: int
    max_queued: int
    store_bytes: int


def checked(
    *,
    name: str,
    api_key: str | None,
    max_body_size: int | str,
    max_running: int,
    max_queued: int,
    store_size: int | str,
) -> Settings:
    if not validate.text("name", name):
        raise ValueError("name must not be empty")
    # An empty key is usually an unset variable, and must not leave the server open.
    if api_key is not None and not re.fullmatch(r"[!-~]+", validate.text("api_key", api_key)):
        raise ValueError("api_key must be one or more ASCII characters, without spaces")
    return Settings(
        name=name,
        api_key=api_key,
        max_body_bytes=validate.size("max_body_size", max_body_size),
        max_running=validate.integer("max_running", max_running, 1),
        max_queued=validate.integer("max_queued", max_queued, 0),
        store_bytes=validate.size("store_size", store_size, least=0),
    )

"""The keywords that every way of serving shares: their defaults, and their checks.

It is outside `server`, so that the command line can show the defaults without that extra.
"""

import re

from moe_sdk._base import validate

MAX_BODY_SIZE = "8MiB"
MAX_RUNNING = 16
MAX_QUEUED = 64
STORE_SIZE = "64MiB"


class Settings:
    def __init__(
        self,
        name: str,
        api_key: str | None,
        max_body_size: int | str,
        max_running: int,
        max_queued: int,
        store_size: int | str,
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

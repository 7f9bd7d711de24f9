"""A model behind OpenAI's and Anthropic's HTTP APIs, as an ASGI app, with the extra `server`."""

from collections.abc import Callable, Iterable

try:
    from starlette.types import ASGIApp
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("install moe-sdk with its extra `server`", name=error.name) from error

from moe_sdk import Model
from moe_sdk.integrations import _server_settings as defaults
from moe_sdk.integrations._server_settings import Settings
from moe_sdk.integrations.server._app import Service
from moe_sdk.integrations.server._local import LocalBackend

__all__ = ["create_app"]


def create_app(
    model: Model | Callable[[], Model | None],
    *,
    name: str = "local",
    api_key: str | None = None,
    max_body_size: int | str = defaults.MAX_BODY_SIZE,
    max_running: int = defaults.MAX_RUNNING,
    max_queued: int = defaults.MAX_QUEUED,
    store_size: int | str = defaults.STORE_SIZE,
    allow_origins: Iterable[str] = (),
) -> ASGIApp:
    """An app with `/v1/chat/completions`, `/v1/responses`, `/v1/messages` and the lesser routes.

    It must run on the event loop of the model's Runtime. For a model that is loaded later, pass
    a function that returns it; while that returns None, requests get a 503.

    `name` is what the model is listed as. `max_running` requests generate at once, `max_queued`
    more wait, and the rest get a 429. `store_size` bounds the responses that are kept for
    `previous_response_id`. Sizes are bytes, or text such as "8MiB". Pages of `allow_origins`
    may call it from a browser.
    """
    if not isinstance(model, Model) and not callable(model):
        raise TypeError(
            f"model must be a Model or a function that returns one, not {type(model).__name__}"
        )
    settings = Settings(
        name, api_key, max_body_size, max_running, max_queued, store_size, allow_origins
    )
    return Service(LocalBackend(model), settings).app()

"""`moe-sdk serve`: a model behind OpenAI's and Anthropic's HTTP APIs."""

import logging
import os
from functools import partial
from typing import Annotated

import anyio
import typer

import moe_sdk
from moe_sdk._base.validate import expanded
from moe_sdk._cli import common
from moe_sdk._cli.config import with_model_options
from moe_sdk._cli.loading import load_with_progress
from moe_sdk._cli.output import errors, warnings
from moe_sdk.integrations._server_settings import (
    MAX_BODY_SIZE,
    MAX_QUEUED,
    MAX_RUNNING,
    STORE_SIZE,
    origins_of,
)

_logger = logging.getLogger(__name__)
_limit = partial(common.in_panel, "Limits")


class _RequestLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        errors.print(record.getMessage())


def _name_of(source: str) -> str:
    """A local model is named without its folder, which clients must not learn."""
    path = expanded(source)
    return path.absolute().name.removesuffix(".gguf") if os.path.lexists(path) else source


@with_model_options
def serve(
    model: common.ModelOptions,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="MOE_SDK_API_KEY", help="The key that clients must send.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="What the model is listed as.")] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="A site whose pages may call it. Can be repeated.")
    ] = None,
    max_body_size: Annotated[str, _limit("Of one request.")] = MAX_BODY_SIZE,
    max_running: Annotated[int, _limit("Requests that generate at once.")] = MAX_RUNNING,
    max_queued: Annotated[int, _limit("Requests that may wait; more get a 429.")] = MAX_QUEUED,
    store_size: Annotated[str, _limit("Of responses for previous_response_id.")] = STORE_SIZE,
) -> None:
    """Serve OpenAI's and Anthropic's APIs."""
    try:
        from moe_sdk.integrations.server import _monitor, _standalone, create_app
    except ModuleNotFoundError as error:
        errors.print(f"error: serving needs {error.name}: install moe-sdk with its extra `server`")
        raise typer.Exit(1) from None

    # The options and the port are tried first, since a load can take minutes.
    loaded: moe_sdk.Model | None = None
    origins = origins_of(allow_origin or ())
    app = create_app(
        lambda: loaded,
        name=_name_of(model.model) if name is None else name,
        api_key=api_key,
        max_body_size=max_body_size,
        max_running=max_running,
        max_queued=max_queued,
        store_size=store_size,
        allow_origins=origins,
    )
    try:
        listener = _standalone.listen(host, port)
    except OSError as error:
        errors.print(f"error: cannot listen on {host}, port {port}: {error.strerror}")
        raise typer.Exit(1) from None
    address, port = listener.getsockname()[:2]
    if api_key is None:
        app = _standalone.without_foreign_pages(app, origins)
        if not _standalone.is_loopback(address):
            _logger.warning("without --api-key, anyone who can reach this port may use it")

    async def run() -> None:
        nonlocal loaded
        async with load_with_progress(model, "none", structured_output=True) as (loaded, _):
            shown = f"[{address}]" if ":" in address else address
            errors.print(f"Serving at http://{shown}:{port}/v1 (Ctrl-C stops it)")
            await _standalone.Server(app, loaded.aclose).serve([listener])

    logging.getLogger("uvicorn").addHandler(warnings)
    _monitor.REQUEST_LOG.addHandler(_RequestLines())
    _monitor.REQUEST_LOG.setLevel(logging.INFO)
    with listener:
        anyio.run(run)

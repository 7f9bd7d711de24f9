"""Mounts OpenAI's API in an application of your own, which loads the model in its lifespan.

python examples/mounted_server.py [MODEL] [PORT]

Clients then use the base URL http://127.0.0.1:8000/llm/v1. FastAPI mounts it in the same way.
"""

import dataclasses
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

import moe_sdk
from moe_sdk.integrations.server import create_app

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


async def stats(request: Request) -> JSONResponse:
    return JSONResponse(dataclasses.asdict(request.app.state.model.stats()))


def build(source: str) -> Starlette:
    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with moe_sdk.load(source, memory="4GiB", structured_output=True) as model:
            app.state.model = model
            yield

    app = Starlette(routes=[Route("/stats", stats)], lifespan=lifespan)
    app.mount("/llm", create_app(lambda: app.state.model, name="assistant"))
    return app


if __name__ == "__main__":
    source = sys.argv[1] if len(sys.argv) > 1 else MODEL
    uvicorn.run(build(source), port=int(sys.argv[2]) if len(sys.argv) > 2 else 8000)

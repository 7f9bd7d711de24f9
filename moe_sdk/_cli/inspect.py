"""`moe-sdk inspect`: the hardware and a model's memory plan, from its headers alone."""

import dataclasses
import functools
import sys

import anyio
import orjson

import moe_sdk
from moe_sdk._cli import common


@common.with_model_options
def inspect(model: common.ModelOptions, as_json: common.Json = False) -> None:
    """Show the hardware and the memory plan, with no weight read or downloaded."""
    plan = anyio.run(functools.partial(moe_sdk.inspect, model.model, **model.keywords()))
    text = orjson.dumps(dataclasses.asdict(plan)).decode() if as_json else str(plan)
    sys.stdout.write(f"{text}\n")

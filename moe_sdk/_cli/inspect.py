"""`moe-sdk inspect`: the hardware and a model's memory plan, and a check of its weights."""

import dataclasses
import functools
import sys
from typing import Annotated, Any

import anyio
import typer

import moe_sdk
from moe_sdk._cli import common
from moe_sdk._cli.config import with_model_options
from moe_sdk._cli.output import Bars, harmless, json_text
from moe_sdk._compiler.damage import Damage, find_damage
from moe_sdk._loader.resolve import Compiled, compile_model, fetch_weights, locate
from moe_sdk._types.load_options import LoadOptions


def _damage_of(model: common.ModelOptions, plan: moe_sdk.Plan) -> list[Damage]:
    given: dict[str, Any] = model.keywords()
    given |= {"source": model.model, "structured_output": False, "adapter": None}
    if plan.draft_head is None:  # a load leaves out a head that the core cannot run
        given["draft_head"] = None
    names = [field.name for field in dataclasses.fields(LoadOptions)]
    options = LoadOptions(**{name: given[name] for name in names})

    async def compiled() -> Compiled:
        places = await fetch_weights(await locate(options, bars.show), bars.show)
        return await compile_model(places, options)

    with Bars() as bars:
        return find_damage(anyio.run(compiled).program, bars.show)


@with_model_options
def inspect(
    model: common.ModelOptions,
    verify: Annotated[
        bool,
        typer.Option("--verify", help="Read every weight, and list those that are not finite."),
    ] = False,
    as_json: common.Json = False,
) -> None:
    """Show the hardware and the memory plan. Only --verify reads or downloads weights."""
    plan = anyio.run(functools.partial(moe_sdk.inspect, model.model, **model.keywords()))
    damage = _damage_of(model, plan) if verify else []
    if as_json:
        lines = [json_text(dataclasses.asdict(plan) | ({"not_finite": damage} if verify else {}))]
    else:
        lines = [str(plan), *(f"{'not finite':<15}{harmless(str(each))}" for each in damage)]
        if verify and not damage:
            lines.append(f"{'weights':<15}all finite")
    sys.stdout.writelines(f"{line}\n" for line in lines)
    if damage:
        names = ", ".join(dict.fromkeys(each.file for each in damage))
        raise moe_sdk.NumericError(
            f"{names}: some weights are not finite; download, convert or pack the model again"
        )

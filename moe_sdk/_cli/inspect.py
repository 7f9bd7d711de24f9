"""`moe-sdk inspect`: a model's memory plan and likely speed, and a check of its weights."""

import dataclasses
import sys
from typing import Annotated

import anyio
import typer

import moe_sdk
from moe_sdk._cli import common
from moe_sdk._cli.config import with_model_options
from moe_sdk._cli.output import Bars, harmless, json_text
from moe_sdk._compiler.damage import Damage, find_damage
from moe_sdk._loader.load import forecast_model
from moe_sdk._loader.resolve import Compiled, compile_model, fetch_weights, locate
from moe_sdk._planner.forecast import Forecast


def _damage_of(model: common.ModelOptions, plan: moe_sdk.Plan) -> list[Damage]:
    options = model.load_options()
    if plan.draft_head is None:  # a load leaves out a head that the core cannot run
        options.draft_head = None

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
    """Show the hardware, the memory plan and the likely speed. Only --verify needs weights."""

    async def planned() -> tuple[moe_sdk.Plan, Forecast | None]:
        options = model.load_options()
        async with model.runtime() as runtime:
            return await forecast_model(runtime._host(), options)

    plan, forecast = anyio.run(planned)
    damage = _damage_of(model, plan) if verify else []
    if as_json:
        extras = {"forecast": forecast} | ({"not_finite": damage} if verify else {})
        lines = [json_text(dataclasses.asdict(plan) | extras)]
    else:
        lines = [str(plan)]
        if forecast is not None:
            lines.append(f"{'decode speed':<15}{forecast}".replace("\n", "\n" + " " * 15))
        lines += [f"{'not finite':<15}{harmless(str(each))}" for each in damage]
        if verify and not damage:
            lines.append(f"{'weights':<15}all finite")
    sys.stdout.writelines(f"{line}\n" for line in lines)
    if damage:
        names = ", ".join(dict.fromkeys(each.file for each in damage))
        raise moe_sdk.NumericError(
            f"{names}: some weights are not finite; download, convert or pack the model again"
        )

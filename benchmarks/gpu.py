"""Reports what a Vulkan device does for real-sized layers. It needs no network and no compiler.

    python -m benchmarks.gpu [--device INDEX] [--layers 4] [--model FILE]

The prompt is as long as the device's measured speed allows, so that a slow one ends in time too.
"""

import argparse
import dataclasses
import random
import statistics
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import anyio
import numpy as np

import moe_sdk
from benchmarks import gpu_model
from moe_sdk._loader import fit
from moe_sdk._planner import offload
from moe_sdk._planner.devices import PROBE_ROWS, Speed
from moe_sdk._planner.placement import format_size
from tests.support.measures import mean_divergence

_LONGEST_PROMPT = 2048
_SECONDS_FOR_A_PROMPT = 8
_SECONDS_FOR_A_REPLY = 3
_COMPARED_TOKENS = 16
_ROUNDS = 3
_SPLIT_SHARE = 1 / 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Figures:
    prefill: float
    decode: float
    submissions: float
    """For each decoded token."""
    hit_rate: float
    logits: Any
    shaders: Mapping[str, Mapping[str, float]]
    """Each shader's seconds, in prefill and in decode."""


async def probe(index: int | None) -> tuple[str, Speed, int]:
    """The device in words, its speed, and the tokens from which it would stream an Expert."""
    async with moe_sdk.Runtime(backend="vulkan", devices=indices(index)) as runtime:
        host = runtime._host()
        device = host.devices.available()[0]
        speed = await host.devices._probe(host.engine, device.number)
    words = f"{device}, {device.kind}, {format_size(device.free_bytes)} free"
    words += f"; integer dot products: {'yes' if device.has_integer_dots else 'no'}"
    words += f"; transfer queue: {'yes' if device.has_transfer_queue else 'no'}"
    return words, speed, offload.streamed_tokens(dataclasses.replace(device, speed=speed))


def indices(index: int | None) -> list[int] | None:
    return None if index is None else [index]


async def prefill(model: moe_sdk.Model, tokens: int) -> tuple[moe_sdk.Session, float]:
    session = model.session(sampling=moe_sdk.Sampling(seed=0))
    session.append(random.choices(range(model.plan.vocabulary_size), k=tokens))
    started = time.perf_counter()
    await session.generate(max_tokens=1, ignore_eos=True)
    return session, tokens / (time.perf_counter() - started)


async def decode(session: moe_sdk.Session, tokens: int) -> float:
    started = time.perf_counter()
    await session.generate(max_tokens=tokens, ignore_eos=True)
    return tokens / (time.perf_counter() - started)


async def shader_seconds(model: moe_sdk.Model, prompt: int) -> dict[str, dict[str, float]]:
    native = model._loaded.native
    native.time_shaders(on=True)
    session, _ = await prefill(model, prompt)
    first = native.time_shaders(on=True)
    await decode(session, 4)
    both = native.time_shaders(on=False)
    return {"prefill": first, "decode": {name: both[name] - first[name] for name in both}}


async def measure(
    source: Path, prompt: int, *, with_shaders: bool = False, **options: Any
) -> Figures:
    async with moe_sdk.load(source, context_length=2 * _LONGEST_PROMPT, **options) as model:
        while model._loaded.prefetcher._running:  # the cache of Experts is filling
            await anyio.sleep(0.05)
        # Half of these go through the shaders for many tokens, and half through those for one.
        ids = range(_COMPARED_TOKENS)
        logits = [await model.logits(ids), *[await model.logits([token]) for token in ids]]
        rate = await decode((await prefill(model, 1))[0], 2)
        reply = min(256, max(2, round(rate * _SECONDS_FOR_A_REPLY)))
        prefills, decodes = [], []
        for _ in range(_ROUNDS):
            session, rate = await prefill(model, prompt)
            prefills.append(rate)
            before = model.stats()
            decodes.append(await decode(session, reply))
            after = model.stats()
            session.close()
        shaders = await shader_seconds(model, prompt) if with_shaders else {}
        if error := model.stats().device_error:
            raise SystemExit(f"the device failed: {error}")
    hits = after.device_hits - before.device_hits
    return Figures(
        prefill=statistics.median(prefills),
        decode=statistics.median(decodes),
        submissions=(after.device_submissions - before.device_submissions) / reply,
        hit_rate=hits / (hits + after.expert_hits - before.expert_hits),
        logits=np.concatenate(logits),
        shaders=shaders,
    )


def print_speed(speed: Speed, streamed_tokens: int) -> None:
    print(f"round trip    {speed.round_trip_seconds * 1e6:.0f} µs")
    print(f"upload        {1e-9 / speed.upload:.1f} GB/s, with the copy to pinned memory")
    for name, own, cpu in (
        ("1 token", speed.few, speed.cpu_few),
        (f"{PROBE_ROWS} tokens", speed.many, speed.cpu_many),
    ):
        print(f"{name:<14}{1e-9 / own:.2f} GB/s of Q4_K weights, and the CPU {1e-9 / cpu:.2f}")
    verdict = f"pays from {streamed_tokens} tokens an Expert" if streamed_tokens else "never pays"
    print(f"streaming     {verdict}, by those figures")


def print_runs(runs: Mapping[str, Figures]) -> None:
    print(f"\n{'':<28}{'tokens a second':>18}{'in decode':>24}{'against the CPU':>26}")
    print(f"{'':<28}{'prefill':>9}{'decode':>9}{'submissions':>14}{'hit rate':>10}", end="")
    print(f"{'mean KL':>12}{'same top token':>16}")
    cpu = runs["CPU"].logits
    for name, run in runs.items():
        same = np.mean(run.logits.argmax(-1) == cpu.argmax(-1))
        print(
            f"{name:<28}{run.prefill:>9.1f}{run.decode:>9.1f}{run.submissions:>14.2f}"
            f"{run.hit_rate:>10.0%}{mean_divergence(cpu, run.logits):>12.1e}{same:>16.0%}"
        )


def print_shaders(shaders: Mapping[str, Mapping[str, float]]) -> None:
    totals = {step: sum(seconds.values()) for step, seconds in shaders.items()}
    if not all(totals.values()):
        print("\nThis device has no timestamps.")
        return
    print(f"\n{'share of the device':<22}{'prefill':>9}{'decode':>9}")
    for name in sorted(shaders["decode"], key=lambda name: -shaders["decode"][name]):
        if any(seconds[name] for seconds in shaders.values()):
            shares = "".join(f"{shaders[step][name] / totals[step]:>9.1%}" for step in totals)
            print(f"{name:<22}{shares}")


async def report(source: Path, index: int | None) -> None:
    words, speed, streamed_tokens = await probe(index)
    plan = await moe_sdk.inspect(source)
    print(f"{words}\n{plan.hardware}, {plan.threads} threads\n")
    print_speed(speed, streamed_tokens)

    # A token reads the dense weights, and about a sixteenth of a usual model's Experts or fewer.
    token_seconds = (plan.dense_bytes + plan.expert_bytes / 16) * speed.many / PROBE_ROWS
    prompt = int(min(_LONGEST_PROMPT, max(_COMPARED_TOKENS, _SECONDS_FOR_A_PROMPT / token_seconds)))
    print(f"\n{plan.layers} layers and the head, a prompt of {prompt} tokens, and decode after it")
    on_device: dict[str, Any] = {"backend": "vulkan", "devices": indices(index)}
    runs = {"CPU": await measure(source, prompt)}
    runs["device"] = await measure(source, prompt, with_shaders=True, **on_device)
    runs[f"{_SPLIT_SHARE:.0%} of the Experts cached"] = await measure(
        source, prompt, device_memory=int(plan.expert_bytes * _SPLIT_SHARE), **on_device
    )
    # Both ways are run, to show whether the measured rule is right.
    for name, tokens in (("none cached", 0), ("none cached, streamed", streamed_tokens or 1)):
        with (
            mock.patch.object(offload, "streamed_tokens", return_value=tokens),
            mock.patch.object(fit, "streamed_tokens", return_value=tokens),
        ):
            runs[name] = await measure(source, prompt, device_memory=0, **on_device)
    print_runs(runs)
    print_shaders(runs["device"].shaders)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=int, help="its index, as vulkaninfo lists it")
    parser.add_argument("--layers", type=int, default=4, help="each takes 0.5 GB")
    parser.add_argument("--model", type=Path, help="in place of the random layers")
    options, started = parser.parse_args(), time.perf_counter()
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        source = options.model or Path(folder) / "layers.gguf"
        if options.model is None:
            gpu_model.write(source, options.layers)
        anyio.run(report, source, options.device)
    print(f"\nThis took {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    main()

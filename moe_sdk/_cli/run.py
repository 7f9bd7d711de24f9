"""`moe-sdk run`: one prompt, one streamed reply."""

import dataclasses
import sys
import time
from typing import Annotated

import anyio
import orjson
import typer

import moe_sdk
from moe_sdk._cli import common
from moe_sdk._cli.bars import errors
from moe_sdk._cli.drafts import DraftChoice


def _cache_summary(model: moe_sdk.Model) -> str:
    if model.plan.experts == "eager":
        return ""
    stats = model.stats()
    hit_rate = stats.expert_hits / max(1, stats.expert_hits + stats.expert_misses)
    return f"; {hit_rate:.0%} Expert hits, {stats.bytes_read / 1e9:.1f} GB read ({model.plan.io})"


def _draft_summary(stats: moe_sdk.SessionStats) -> str:
    accepted, drafted = stats.accepted_tokens, stats.drafted_tokens
    return f"; {accepted} of {drafted} drafted tokens accepted ({accepted / max(1, drafted):.0%})"


async def _stream_reply(
    model: moe_sdk.Model,
    session: moe_sdk.Session,
    stream: moe_sdk.Stream,
    *,
    as_json: bool,
    drafts: bool,
) -> None:
    started = time.perf_counter()
    times = []
    async for token in stream:
        times.append(time.perf_counter())
        if not as_json:
            sys.stdout.write(token.text)
            sys.stdout.flush()

    reply, stats = session.reply, session.stats()
    if reply is None or not times:
        return
    prefill_rate = stats.evaluated_tokens / (times[0] - started)
    decode_rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None
    if as_json:
        result = {
            "text": reply.text,
            "finish_reason": reply.finish_reason,
            "seed": reply.seed,
            "tokens": [token.id for token in reply.tokens],
            "stats": dataclasses.asdict(stats),
            "prefill_tokens_per_second": prefill_rate,
            "decode_tokens_per_second": decode_rate,
            "isa": model.plan.isa,
            "model_stats": dataclasses.asdict(model.stats()),
        }
        sys.stdout.write(orjson.dumps(result).decode())
    sys.stdout.write("\n")
    sys.stdout.flush()
    speed = "" if decode_rate is None else f" at {decode_rate:.1f}/s"
    errors.print(
        f"{stats.evaluated_tokens} prompt tokens at {prefill_rate:.0f}/s, {len(times)} generated"
        f"{speed}{_draft_summary(stats) * drafts}; {reply.finish_reason}; seed {reply.seed}; "
        f"{model.plan.isa} kernels, {model.plan.threads} threads{_cache_summary(model)}",
        style="dim",
    )


@common.with_model_options
def run(
    prompt: Annotated[str, typer.Argument(help="The user's message, or - to read it from stdin.")],
    model: common.ModelOptions,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text, with no template.")
    ] = False,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    presence_penalty: float | None = None,
    frequency_penalty: float | None = None,
    seed: int | None = None,
    stop: Annotated[list[str] | None, typer.Option(help="A stop string; may be repeated.")] = None,
    draft: Annotated[
        str | None, typer.Option(help="ngram, head, text:FILE for an expected reply, or a model.")
    ] = None,
    draft_length: Annotated[
        int | None, typer.Option(min=0, help="Default: follow the measured gain.")
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Stream a reply to PROMPT."""
    if raw and system is not None:
        raise typer.BadParameter("--raw uses no template, so it cannot take --system")
    sampling = moe_sdk.Sampling(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        seed=seed,
    )
    choice = DraftChoice(draft)
    text = sys.stdin.buffer.read().decode("utf-8-sig") if prompt == "-" else prompt
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # a reply may not fit the terminal's encoding

    async def answer() -> None:
        async with common.load_with_progress(model, *choice.models) as (loaded, *others):
            session = loaded.session(system=system, sampling=sampling)
            if raw:
                session.append(text)
            stream = session.stream(
                None if raw else text,
                max_tokens=max_tokens,
                stop=stop,
                drafter=await choice.drafter(loaded, others),
                draft_length=draft_length,
            )
            await _stream_reply(loaded, session, stream, as_json=as_json, drafts=draft is not None)

    anyio.run(answer)

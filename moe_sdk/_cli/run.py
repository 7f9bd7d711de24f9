"""`moe-sdk run`: one prompt, one streamed reply."""

import json
import sys
import time
from typing import Annotated, Any

import anyio
import typer

import moe_sdk
from moe_sdk._cli import common, text_input
from moe_sdk._cli.common import GenerationOptions, session_reasoning
from moe_sdk._cli.config import with_model_options
from moe_sdk._cli.loading import load_with_progress
from moe_sdk._cli.output import PlainOutput, errors, json_text, warnings


def _read_schema(name: str) -> dict[str, Any]:
    content = text_input.file_text(name)
    try:
        schema = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name}: is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError(f'{name}: must hold a JSON schema, such as {{"type": "object"}}')
    return schema


def _prompt_text(prompt: str | None, *, raw: bool) -> str:
    if prompt is None and not text_input.is_piped():
        raise typer.BadParameter("give a PROMPT, or pipe one in")
    if prompt is None or prompt == "-":
        return text_input.stdin_text()
    typed, piped = text_input.argument_text("PROMPT", prompt), text_input.piped_text()
    return piped + typed if raw or not piped else piped.rstrip("\n") + "\n\n" + typed


async def _stream_reply(
    model: moe_sdk.Model,
    session: moe_sdk.Session,
    stream: moe_sdk.Stream,
    options: GenerationOptions,
    *,
    as_json: bool,
) -> None:
    output = PlainOutput(exact=not sys.stdout.isatty())
    started = time.perf_counter()
    times = []
    async for token in stream:
        times.append(time.perf_counter())
        if options.stream and not as_json:
            output.write("" if options.hide_reasoning else token.reasoning, token.text)

    reply, stats = session.reply, session.stats()
    if reply is None or not times:
        return
    prefill_rate = stats.evaluated_tokens / (times[0] - started)
    decode_rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None
    reasoning = "" if options.hide_reasoning else reply.reasoning
    if as_json:
        result = {
            "text": reply.text,
            "reasoning": reasoning,
            "finish_reason": reply.finish_reason,
            "seed": reply.seed,
            "tokens": [token.id for token in reply.tokens],
            "stats": stats,
            "prefill_tokens_per_second": prefill_rate,
            "decode_tokens_per_second": decode_rate,
            "isa": model.plan.isa,
            "model_stats": model.stats(),
        }
        sys.stdout.write(json_text(result))
    elif not options.stream:
        output.write(reasoning, reply.text)
    output.end()
    speed = "" if decode_rate is None else f" at {decode_rate:.1f}/s"
    prompt = f"{stats.evaluated_tokens} prompt tokens at {prefill_rate:.0f}/s"
    parts = [f"{prompt}, {len(times)} generated{speed}"]
    if options.draft not in (None, "none") or stats.drafted_tokens:
        accepted, drafted = stats.accepted_tokens, stats.drafted_tokens
        share = accepted / max(1, drafted)
        parts.append(f"{accepted} of {drafted} drafted tokens accepted ({share:.0%})")
    plan, totals = model.plan, model.stats()
    kernels = f"{plan.isa} kernels, {plan.threads} threads"
    parts.append(f"{reply.finish_reason}; seed {reply.seed}; {kernels}")
    if plan.experts != "eager":
        hits = totals.expert_hits / max(1, totals.expert_hits + totals.expert_misses)
        parts.append(f"{hits:.0%} Expert hits, {totals.bytes_read / 1e9:.1f} GB read ({plan.io})")
    errors.print("; ".join(parts), style="dim")


@with_model_options
def run(
    model: common.ModelOptions,
    options: GenerationOptions,
    prompt: Annotated[
        str | None, typer.Argument(help="The user's message. Piped text comes before it.")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text, with no template.")
    ] = False,
    json_schema: Annotated[
        str | None, typer.Option(metavar="FILE", help="The answer will match this JSON schema.")
    ] = None,
    regex: Annotated[str | None, typer.Option(help="The answer will match this.")] = None,
    as_json: common.Json = False,
) -> None:
    """Stream a reply to PROMPT."""
    if raw and options.system is not None:
        raise typer.BadParameter("--raw uses no template, so it cannot take --system")
    if json_schema is not None and regex is not None:
        raise typer.BadParameter("give --json-schema or --regex, not both")
    form = regex if json_schema is None else _read_schema(json_schema)
    keywords = options.stream_keywords()
    text = _prompt_text(prompt, raw=raw)

    async def answer() -> None:
        loading = load_with_progress(model, options.draft, structured_output=form is not None)
        async with loading as (loaded, drafter):
            reasoning = session_reasoning(options.reasoning)
            session = loaded.session(system=options.system, reasoning=reasoning)
            if raw:
                session.append(text)
            message = None if raw else text
            stream = session.stream(
                message, response_format=form, drafter=drafter, resumable=False, **keywords
            )
            with warnings.held():
                await _stream_reply(loaded, session, stream, options, as_json=as_json)

    anyio.run(answer)

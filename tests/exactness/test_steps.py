"""A position's logits are the same bits however they come to be computed."""

from functools import partial

import anyio
import pytest

import moe_sdk
from moe_sdk._native.engine import instruction_sets
from tests.support import tiny
from tests.support.measures import same_bits
from tests.support.sessions import (
    GREEDY,
    SEEDED,
    continuation,
    ids_of,
    logits_of,
    raw_session,
    together,
    use_chunks,
)
from tests.support.turns import answer, bits

pytestmark = pytest.mark.anyio

IDS = tiny.random_ids(560)
MIXED = {
    "token_embd": "Q6_K",
    "attn_q": "Q4_K",
    "attn_k": "BF16",
    "attn_v": "Q6_K",
    "attn_output": "Q8_0",
    "gate_exps": "Q4_K",
    "up_exps": "F16",
    "down_exps": "MXFP4",
}


@pytest.fixture(scope="module", params=["float", "quantized"])
def source(request, folder, tmp_path_factory):
    if request.param == "float":
        return folder
    reference = tiny.granite(
        hidden_size=256, num_attention_heads=8, intermediate_size=96, tie_word_embeddings=True
    )
    return tiny.save_gguf(reference, tmp_path_factory.mktemp("mixed") / "model.gguf", MIXED)


@pytest.mark.parametrize("kv_dtype", ["f16", "bf16", "f32", "q8"])
async def test_the_thread_count_changes_nothing(source, kv_dtype):
    one = await logits_of(source, IDS, threads=1, kv_dtype=kv_dtype)
    for threads in (2, 7, 32):
        assert same_bits(await logits_of(source, IDS, threads=threads, kv_dtype=kv_dtype), one)


async def test_a_long_session_among_short_ones_is_the_same_on_any_threads(source):
    async def replies(threads):
        async with moe_sdk.load(source, threads=threads) as model:
            lengths = (1000, 600, *range(1, 35))
            sessions = [raw_session(model, tiny.random_ids(count, count)) for count in lengths]
            for session in sessions:
                await session.prefill()
            done = await together(*(partial(answer, each, sampling=SEEDED) for each in sessions))
            return [bits(tokens) for tokens in done]

    assert await replies(1) == await replies(7) == await replies(32)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("chunk", [1, 2, 3, 5, 7, 13, 37, 255])
async def test_chunking_changes_nothing(source, chunk, threads, monkeypatch):
    async with moe_sdk.load(source, threads=threads) as model:
        whole = await model.logits(IDS)
        steps = model.stats().steps
        use_chunks(monkeypatch, chunk)
        assert same_bits(await model.logits(IDS), whole)
        assert model.stats().steps - steps == -(-len(IDS) // chunk)


@pytest.mark.parametrize("isa", [isa for isa in instruction_sets() if isa != "scalar"])
async def test_every_instruction_set_gives_the_scalar_bits(source, isa):
    scalar = await logits_of(source, IDS[:300], isa="scalar")
    assert same_bits(await logits_of(source, IDS[:300], isa=isa), scalar)


async def test_rows_do_not_depend_on_which_others_are_wanted(source):
    async with moe_sdk.load(source) as model:
        whole = await model.logits(IDS)
        for start in (1, 511, 512, 559):
            assert same_bits(await model.logits(IDS, start=start), whole[start:])


async def test_batch_mates_change_nothing(source):
    prompts = [tiny.random_ids(length, seed=length) for length in (1, 3, 40, 300, 700)]
    together = {}

    async def run(ids):
        together[len(ids)] = await model.logits(ids)

    async with moe_sdk.load(source) as model:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(continuation, model, [5], 50)
            for ids in prompts:
                tasks.start_soon(run, ids)
        for ids in prompts:
            assert same_bits(together[len(ids)], await model.logits(ids))


async def test_decoding_follows_the_logits_of_the_whole_text(source):
    async with moe_sdk.load(source) as model:
        session = raw_session(model, IDS[:250], GREEDY)
        reply = await session.generate(max_tokens=40, ignore_eos=True)
        logits = await model.logits(session.tokens[:-1], start=249)
    assert ids_of(reply) == logits[:, : tiny.END + 1].argmax(-1).tolist()

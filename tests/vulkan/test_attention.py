"""Attention on a device: every type of cache, every size of head, and any depth."""

import numpy as np
import pytest

from moe_sdk._planner import offload
from tests.support import families, reference, tiny
from tests.support.devices import limit_state, on_device, reply_of
from tests.support.measures import FLOAT_TOLERANCE, relative_error, typical_error
from tests.support.sessions import logits_of, raw_session, use_chunks

pytestmark = [pytest.mark.anyio, pytest.mark.vulkan, pytest.mark.reference]

IDS = families.text_ids(300)


@pytest.mark.parametrize(("kv_dtype", "tolerance"), [("f16", 2e-3), ("bf16", 2e-2)])
async def test_a_narrow_cache_rounds_as_the_cpus_does(tmp_path, kv_dtype, tolerance):
    """A key that the two sides round apart differs by one unit of the cache's last place."""
    source, ids = tiny.save(tiny.llama(), tmp_path), tiny.random_ids(700)
    async with on_device(source, kv_dtype=kv_dtype) as model:
        logits = await model.logits(ids)
    narrow = await logits_of(source, ids, kv_dtype=kv_dtype)
    assert relative_error(narrow, logits) < tolerance
    wide = await logits_of(source, ids, kv_dtype="f32")
    assert typical_error(narrow, logits) < typical_error(wide, logits) / 5


@pytest.mark.parametrize("heads", [16, 80, 512, "latent"])
async def test_q8_pages_are_read_and_written_as_on_the_host(tmp_path, monkeypatch, heads):
    if heads == "latent":
        made = families.save_official("deepseek_v2", tmp_path, first_k_dense_replace=9)
    else:
        made = tiny.llama(head_dim=heads)
        tiny.save(made, tmp_path)
    expected = reference.logits(made, IDS)
    on_cpu = typical_error(expected, await logits_of(tmp_path, IDS, kv_dtype="q8"))
    results = []
    # With one slot, nearly every page that is read is the host's copy.
    for pages in (64, 1):
        limit_state(monkeypatch, pages=pages)
        use_chunks(monkeypatch, 97)
        async with on_device(tmp_path, kv_dtype="q8") as model:
            results.append(await model.logits(IDS))
            assert model.stats().device_attention_tokens == len(IDS) * model.plan.layers
    # The CPU rounds the softmax's weights too.
    assert typical_error(expected, results[0]) < on_cpu
    assert typical_error(*results) < on_cpu / 5


@pytest.mark.parametrize(
    ("head_size", "attends"), [(10, True), (80, True), (288, True), (512, True), (672, False)]
)
async def test_heads_of_odd_sizes(tmp_path, monkeypatch, head_size, attends):
    made = tiny.llama(head_dim=head_size, num_attention_heads=12, num_key_value_heads=1)
    async with on_device(tiny.save(made, tmp_path)) as model:
        use_chunks(monkeypatch, 97)
        logits = await model.logits(IDS[:200])
        assert relative_error(reference.logits(made, IDS[:200]), logits) < FLOAT_TOLERANCE
        assert (model.stats().device_attention_tokens > 0) == attends


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4", "deepseek_v2"])
@pytest.mark.parametrize("cause", ["time", "room"])
async def test_attention_that_is_cut_into_pieces_adds_up(tmp_path, monkeypatch, family, cause):
    expected = reference.logits(families.save_official(family, tmp_path, fp4=False), IDS)
    if cause == "time":
        monkeypatch.setitem(offload._PIECE_OPERATIONS, "software", 1)  # a page each
    else:
        limit_state(monkeypatch, pages=3)
    async with on_device(tmp_path) as model:
        for tokens in (300, 37, 5):
            use_chunks(monkeypatch, tokens)
            before = model.stats()
            assert relative_error(expected, await model.logits(IDS)) < FLOAT_TOLERANCE
            after = model.stats()
            assert after.device_attention_tokens - before.device_attention_tokens >= len(IDS)
            submissions = after.device_submissions - before.device_submissions
            assert submissions > (after.steps - before.steps) * 2


async def test_a_token_attends_deeper_than_one_piece_can_hold(tmp_path, monkeypatch):
    """More pages are streamed than a piece has room for, and those that stay fill many splits."""
    made = tiny.llama(num_hidden_layers=1, max_position_embeddings=8192)
    source, ids = tiny.save(made, tmp_path), tiny.random_ids(6000)
    limit_state(monkeypatch, pages=40)
    async with on_device(source) as model:
        session = raw_session(model, ids)
        reply = await reply_of(session, 3)
        assert model.stats().device_attention_tokens == len(ids) + 2
    logits = reference.logits(made, session.tokens[:-1])[-3:, : tiny.END + 1]
    expected = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    for row, token in enumerate(reply.tokens):
        assert token.logprob == pytest.approx(expected[row, token.id], abs=1e-3)

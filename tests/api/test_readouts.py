"""`Session.score` and `Model.embed`."""

import json

import numpy as np
import pytest

import moe_sdk
from tests.support import chats, tiny
from tests.support.loops import anyio_backend  # noqa: F401
from tests.support.sessions import continuation, ids_of, raw_session, use_chunks

pytestmark = pytest.mark.anyio

LABELS = ["billing", "x", "the thing", "billing error", "é<|end|>"]


async def by_logits(model, prompt, text):
    ids = await model.tokenizer.encode(text)
    rows = (await model.logits(prompt + ids[:-1], start=len(prompt) - 1)).astype(np.float64)
    logprobs = rows - np.log(np.exp(rows).sum(1, keepdims=True))
    return logprobs[np.arange(len(ids)), ids].sum()


async def test_scores_agree_with_logits_and_the_prompt_runs_once(any_model):
    prompt = tiny.random_ids(150)
    session, before = raw_session(any_model, prompt), any_model.experts.usage()
    scores = await session.score(LABELS)
    assert (session.tokens, session.reply) == ([], None)
    routed = (any_model.experts.usage() - before).sum(1).max()
    count = sum([len(await any_model.tokenizer.encode(each)) - 1 for each in LABELS])
    assert routed == (150 + count) * any_model.plan.experts_per_token
    expected = [await by_logits(any_model, prompt, label) for label in LABELS]
    assert scores == pytest.approx(expected, abs=1e-4)


async def test_scoring_does_not_disturb_a_stream_and_takes_many_candidates(model):
    session = raw_session(model, [1, 2])
    stream = session.stream(max_tokens=9, ignore_eos=True)
    await anext(stream)
    scores = await session.score(f"label {number}" for number in range(150))
    assert scores[149] == pytest.approx(
        await by_logits(model, session.tokens, "label 149"), abs=1e-4
    )
    assert len([token async for token in stream]) == 8
    assert ids_of(session.reply) == await continuation(model, [1, 2], 9)


@pytest.mark.parametrize(
    ("markup", "lead"),
    [("json", ""), ("xml", "\n</think>\n\n"), ("harmony", "<|channel|>final<|message|>")],
)
async def test_in_a_chat_a_candidate_is_the_answer_and_not_the_reasoning(tmp_path, markup, lead):
    async with moe_sdk.load(chats.save_chat_model(tmp_path, markup)) as model:
        session = model.session()
        session.add("user", "Which?")
        (score,) = await session.score(["yes"])
        await session.prefill()
        prompt = session.tokens + list(model.tokenizer._encode_markup(lead))
        assert score == pytest.approx(await by_logits(model, prompt, "yes"), abs=1e-4)


async def test_what_cannot_be_scored_or_embedded_is_named(folder):
    async with moe_sdk.load(folder, context_length=64) as model:
        session = raw_session(model, [1] * 40)
        for call, name, count in ((session.score, "candidates", 110), (model.embed, "texts", 70)):
            with pytest.raises(moe_sdk.ContextOverflowError, match=rf"{name}\[1\]") as raised:
                await call(["a", "b" * 70])
            assert (raised.value.tokens, raised.value.limit) == (count, 64)
            with pytest.raises(moe_sdk.ContextOverflowError, match=rf"{name}\[2\] has more than"):
                await call(["a", "b", "c" * 10**6])
            with pytest.raises(ValueError, match=rf"{name}\[0\] is empty"):
                await call([""])
            with pytest.raises(TypeError, match="list of strings"):
                await call("abc")
            assert len(await call([])) == 0
        with pytest.raises(ValueError, match="is empty"):
            await model.session().score(["a"])


def write_pooling(folder, settings, *more):
    kinds = ["Transformer", "Pooling", *more, "Normalize"]
    modules = [
        {"idx": at, "path": f"{at}_{kind}", "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(settings))


POOLINGS = {
    "lasttoken": lambda states: states[-1],
    "cls_token": lambda states: states[0],
    "mean_tokens": lambda states: states.mean(0),
    "max_tokens": lambda states: states.max(0),
    "weightedmean_tokens": lambda states: np.average(states, 0, range(1, len(states) + 1)),
}
TEXTS = ["a", "the thing in the end " * 6, "zwölf"]


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize("pooling", [None, *POOLINGS])
async def test_embeddings_are_pooled_as_the_folder_says(tmp_path, oracle, pooling, monkeypatch):
    folder = tiny.save(tiny.llama(), tmp_path)
    if pooling:
        write_pooling(folder, {f"pooling_mode_{each}": each == pooling for each in POOLINGS})
    use_chunks(monkeypatch, 32)
    async with moe_sdk.load(folder, kv_dtype="f32") as model:
        rows = await model.embed(TEXTS)
        ids = [await model.tokenizer.encode(text) for text in TEXTS]
        assert np.array_equal(rows[1:2], await model.embed([ids[1]]))
    pool = POOLINGS[pooling or "lasttoken"]
    assert rows.dtype == np.float32
    expected = unit([pool(oracle.hidden_states(tiny.llama(), each)) for each in ids])
    np.testing.assert_allclose(rows, expected, atol=1e-5)


async def test_texts_share_steps(any_model):
    texts = [f"text {number}" for number in range(40)]
    before = any_model.stats().steps
    rows = await any_model.embed(texts)
    assert any_model.stats().steps - before <= 6
    assert np.array_equal(rows[7:8], await any_model.embed(texts[7:8]))


async def test_a_gguf_names_its_pooling_and_its_end_token(tmp_path):
    def edit(writer):
        writer.add_uint32("llama.pooling_type", 1)
        writer.add_add_eos_token(True)

    folder = tiny.save(tiny.llama(), tmp_path / "folder")
    write_pooling(folder, {"pooling_mode": "mean"})
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [{"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "<|end|>"}}],
        "special_tokens": {"<|end|>": {"ids": [tiny.END]}},
    }
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    rows = []
    for source in (folder, tiny.save_gguf(tiny.llama(), tmp_path / "a.gguf", edit=edit)):
        async with moe_sdk.load(source, kv_dtype="f32") as model:
            rows += list(await model.embed(["ab", [97, 98, tiny.END]]))
    np.testing.assert_allclose(rows, [rows[0]] * 4, atol=1e-5)


async def test_a_module_that_we_lack_fails_only_embed(spare_folder):
    write_pooling(spare_folder, {"pooling_mode": "mean"}, "Dense")
    async with moe_sdk.load(spare_folder) as model:
        assert len(await continuation(model, [1], 2)) == 2
        with pytest.raises(moe_sdk.UnsupportedModelError, match="Dense module"):
            await model.embed(["a"])


@pytest.mark.parametrize("named", ["LlamaModel", "LlamaForCausalLM"])
async def test_a_decoder_without_its_head_embeds_and_does_nothing_else(tmp_path, named):
    whole, bare = tiny.llama(), tiny.llama(architectures=[named])
    del bare.tensors["lm_head.weight"]
    bare.tensors = {name.removeprefix("model."): values for name, values in bare.tensors.items()}
    async with moe_sdk.Runtime() as runtime:
        model = await runtime.load(tiny.save(bare, tmp_path / "bare"))
        other = await runtime.load(tiny.save(whole, tmp_path / "whole"))
        assert np.array_equal(await model.embed(TEXTS), await other.embed(TEXTS))
        with pytest.raises(moe_sdk.UnsupportedModelError, match="can only embed"):
            model.session()


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "modernbert", "nomic_bert"])
async def test_an_encoder_is_refused_as_one(tmp_path, kind):
    with pytest.raises(moe_sdk.UnsupportedModelError, match="is an encoder"):
        await moe_sdk.load(tiny.save(tiny.llama(model_type=kind), tmp_path))

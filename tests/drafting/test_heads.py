"""A wrong head still gives right replies, so these compare the heads' own logits."""

from functools import partial

import numpy as np
import pytest

import moe_sdk
from moe_adapters.qwen4 import Qwen4Exp
from moe_sdk.drafting import HeadDrafter
from tests.support import families, heads, plain_heads, reference, tiny
from tests.support.caches import Since, cached
from tests.support.measures import FLOAT_TOLERANCE, relative_error, same_bits
from tests.support.sessions import raw_session, together, use_chunks
from tests.support.turns import answer, assert_as_if_cold, bits

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

IDS = families.text_ids(300)
LENGTHS = (2, 6, 33, 300)


def layer_outputs(model, ids):
    """The residual after each layer, and what the output head gets."""
    outputs, decoder = [], model.get_decoder()
    hooks = [
        module.register_forward_hook(lambda _, __, output: outputs.append(output[0]))
        for module in decoder.layers
    ]
    hooks.append(model.lm_head.register_forward_pre_hook(lambda _, x: outputs.append(x[0][0])))
    reference.logits(model, ids)
    for hook in hooks:
        hook.remove()
    return outputs


def assert_close(expected, drafted):
    assert len(drafted.tokens) == len(expected)
    assert relative_error(np.asarray(expected), drafted.logits) < FLOAT_TOLERANCE


@pytest.mark.reference
@pytest.mark.parametrize(
    ("name", "stream_norm"), [("qwen3_5_moe", None), ("qwen4_exp", "own"), ("qwen4_exp", "joint")]
)
async def test_qwens_mtp_agrees_with_transformers(tmp_path, name, stream_norm):
    import torch
    from transformers.modeling_layers import MtpModel

    target = reference.load(heads.save_qwen(name, tmp_path))
    target.config.name_or_path, target.config.dtype = str(tmp_path), torch.float32
    config = target.config.text_config
    config.num_mtp_layers = 1
    config.mtp_layer_types = ["indexed_attention" if stream_norm else "full_attention"]
    oracle = MtpModel.from_pretrained(target).eval().requires_grad_(False)
    layer, results = oracle.layers[0], []
    if stream_norm:
        layer.hnorm.group_size = None if stream_norm == "joint" else heads.SIZE
        layer.mtp_block.register_forward_hook(lambda _, __, output: results.append(output[0]))
    adapter = Qwen4Exp(mtp_stream_norm="own") if stream_norm == "own" else None

    async with moe_sdk.load(tmp_path, kv_dtype="f32", adapter=adapter) as model:
        for length in LENGTHS:
            drafted, expected = await heads.draft_logits(model, IDS[:length], 6), []
            hidden = layer_outputs(target, IDS[: length - 1])[-2 if stream_norm else -1]
            for count in range(6):
                ids = torch.tensor([IDS[1:length] + drafted.tokens[:count]])
                positions = torch.arange(len(hidden)).expand(4, 1, -1)
                output = oracle.forward_layer(0, hidden[None], positions, None, input_ids=ids)
                output = output[0] if isinstance(output, tuple) else output
                expected.append(target.lm_head(output[0, -1]))
                hidden = torch.cat([hidden, (results[-1] if stream_norm else output[0])[-1:]])
            assert_close(torch.stack(expected), drafted)


@pytest.mark.reference
@pytest.mark.parametrize("family", ["glm4_moe", "glm4_moe_lite", "deepseek_v3", "qwen3_next"])
async def test_the_other_families_mtp_agrees_with_transformers(tmp_path, family):
    import torch
    from transformers.modeling_layers import MtpModel

    target = reference.load(heads.save_with_mtp(family, tmp_path))
    config = target.config
    config.name_or_path, config.dtype, config.num_mtp_layers = str(tmp_path), torch.float32, 1
    config.mtp_layer_types, config.mtp_mlp_layer_types = ["full_attention"], ["sparse"]
    # It knows the number of the head's layer only for the released sizes.
    target._keys_to_ignore_on_load_unexpected = ["^mtp", rf"layers\.{config.num_hidden_layers}\."]
    oracle = MtpModel.from_pretrained(target).eval().requires_grad_(False)
    async with moe_sdk.load(tmp_path, kv_dtype="f32") as model:
        for length in LENGTHS:
            drafted, expected = await heads.draft_logits(model, IDS[:length], 3), []
            hidden = layer_outputs(target, IDS[: length - 1])[-1]
            for count in range(3):
                ids = torch.tensor([IDS[1:length] + drafted.tokens[:count]])
                positions = torch.arange(len(hidden))[None]
                output = oracle.forward_layer(0, hidden[None], positions, None, input_ids=ids)
                expected.append(target.lm_head(output[0, -1]))
                hidden = torch.cat([hidden, output[0, -1:]])
            assert_close(torch.stack(expected), drafted)


@pytest.mark.reference
async def test_deepseeks_mtp_agrees_with_plain_numpy(tmp_path):
    target = reference.load(heads.save_deepseek(tmp_path, dspark=False))
    oracle = plain_heads.DeepSeek(tmp_path)
    async with moe_sdk.load(tmp_path, kv_dtype="f32") as model:
        for length in LENGTHS:
            drafted, expected = await heads.draft_logits(model, IDS[:length], 3), []
            hidden = layer_outputs(target, IDS[: length - 1])[-2].numpy()
            for count in range(3):
                streams, logits = oracle.mtp(hidden, IDS[1:length] + drafted.tokens[:count])
                expected.append(logits[-1])
                hidden = np.concatenate([hidden, streams[-1:]])
            assert_close(expected, drafted)


@pytest.mark.reference
async def test_dspark_agrees_with_plain_numpy_and_stops_where_it_is_unsure(tmp_path):
    target = reference.load(heads.save_deepseek(tmp_path, dspark=True))
    oracle, lengths = plain_heads.DeepSeek(tmp_path), set()
    async with moe_sdk.load(tmp_path, kv_dtype="f32") as model:
        for length in (*LENGTHS, 20, 21, 22, 23):
            drafted = await heads.draft_logits(model, IDS[:length], 5)
            tapped = [each.numpy() for each in layer_outputs(target, IDS[: length - 1])[1:3]]
            logits, chances = oracle.dspark(tapped, [IDS[length - 1], *drafted.tokens[:-1]])
            assert_close(logits, drafted)
            assert drafted.chances == pytest.approx(chances, abs=FLOAT_TOLERANCE)
            sure = int(np.cumprod(chances >= 0.5).sum())
            if tiny.END not in drafted.tokens:
                assert await HeadDrafter(model).propose(IDS[:length], 9) == drafted.tokens[:sure]
                lengths.add(sure)
    assert len(lengths) > 1


SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}


def dflash_in_transformers(tensors):
    """transformers has a model of the same structure."""
    import torch
    import transformers

    no_tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = transformers.MuseGlimmerAssistantConfig(
        **heads.DFLASH | heads.DFLASH_BLOCK | no_tokens
    )
    config._attn_implementation = "eager"
    names = {
        "fc.weight": "encoder.fc.weight",
        "hidden_norm.weight": "encoder.output_norm_enc.weight",
    }
    model = transformers.MuseGlimmerAssistantModel(config).eval().requires_grad_(False)
    model.load_state_dict(
        {names.get(name, name): torch.tensor(each) for name, each in tensors.items()}
    )
    return model


@pytest.mark.reference
@pytest.mark.parametrize(
    "changes", [{}, SLIDING, SLIDING | {"is_causal": False}, SLIDING | {"is_causal": True}]
)
async def test_dflash_agrees_with_transformers_or_plain_numpy(tmp_path, changes):
    import torch

    target = reference.load(heads.save_qwen("qwen3_5_moe", tmp_path / "model"))
    theirs = dflash_in_transformers(heads.save_dflash(tmp_path / "head", **changes))
    options = {"kv_dtype": "f32", "draft_head": tmp_path / "head"}
    async with moe_sdk.load(tmp_path / "model", **options) as model:
        for length in LENGTHS:
            outputs = layer_outputs(target, IDS[: length - 1])
            tapped = torch.cat([outputs[layer] for layer in (0, 2, 3)], -1)
            block = target.get_input_embeddings()(torch.tensor([IDS[length - 1], *[299] * 5]))
            if changes:
                oracle = plain_heads.DFlash(tmp_path / "head")
                hidden = torch.tensor(oracle.run(tapped.numpy(), block.numpy())).float()
            else:
                hidden = theirs(block[None], tapped[None], {"full_attention": None})[0][0]
            drafted = await heads.draft_logits(model, IDS[:length], 5)
            assert_close(target.lm_head(hidden[1:]), drafted)


@pytest.mark.reference
async def test_dflash_scales_its_embedding_and_caps_its_logits(tmp_path):
    import torch

    scales = {"input_embedding_scale": 3, "output_multiplier": 2.5, "final_logit_softcapping": 4}
    target = reference.load(heads.save_qwen("qwen3_5_moe", tmp_path / "model"))
    own = {"dflash_config": heads.DFLASH_BLOCK | scales}
    theirs = dflash_in_transformers(heads.save_dflash(tmp_path / "head", **own))
    outputs = layer_outputs(target, IDS[:32])
    tapped = torch.cat([outputs[layer] for layer in (0, 2, 3)], -1)
    block = 3 * target.get_input_embeddings()(torch.tensor([IDS[32], *[299] * 5]))
    hidden = theirs(block[None], tapped[None], {"full_attention": None})[0][0]
    options = {"kv_dtype": "f32", "draft_head": tmp_path / "head"}
    async with moe_sdk.load(tmp_path / "model", **options) as model:
        drafted = await heads.draft_logits(model, IDS[:33], 5)
    assert_close(4 * torch.tanh(2.5 * target.lm_head(hidden[1:]) / 4), drafted)


KINDS = [
    "qwen3_5_moe",
    "qwen4_exp",
    "deepseek_v4",
    "dspark",
    "dflash",
    "glm4_moe_lite",
    "dflash2",
    "eagle3",
]
APART = {
    "dflash": lambda folder: heads.save_dflash(folder, **SLIDING),
    "dflash2": heads.save_dflash2,
    "eagle3": heads.save_eagle3,
}


@pytest.fixture(scope="module", params=[pytest.param(k, marks=pytest.mark.slow) for k in KINDS])
def with_head(request, tmp_path_factory):
    """A folder, and the keywords that load it with its head."""
    kind, folder = request.param, tmp_path_factory.mktemp("with_head")
    if kind in ("deepseek_v4", "dspark"):
        heads.save_deepseek(folder, dspark=kind == "dspark")
    else:
        heads.save_with_mtp("qwen3_5_moe" if kind in APART else kind, folder)
    if kind in APART:
        APART[kind](folder / "head")
    return folder, {"draft_head": folder / "head" if kind in APART else "auto"}


async def test_sessions_draft_together_and_each_as_it_would_alone(with_head, monkeypatch):
    folder, options = with_head
    prompts = [IDS[start : start + 9 + 3 * start] for start in range(12)]
    async with moe_sdk.load(folder, **options) as model:
        drafter, queue, sizes = HeadDrafter(model, min_confidence=0), model._loaded.head_queue, []

        async def rounds(prompt):
            steps = []
            keywords = {"drafter": drafter, "draft_length": 1 + len(prompt) % 5}
            tokens = await answer(raw_session(model, prompt), on_verify=steps.append, **keywords)
            return bits(tokens), [step.proposed for step in steps]

        alone = [await rounds(prompt) for prompt in prompts]
        start = queue._start
        queue._start = lambda entries, *rest: (sizes.append(len(entries)), start(entries, *rest))
        for name in ("draft_wait._LEAST_PATIENCE_SECONDS", "head_queue._PATIENCE_SECONDS"):
            monkeypatch.setattr(f"moe_sdk._scheduler.{name}", 0.2)  # however busy the machine
        assert await together(*(partial(rounds, prompt) for prompt in prompts)) == alone
        assert max(sizes) > len(prompts) // 2  # their prompts end in different steps


@pytest.mark.parametrize("kv_dtype", ["f16", "q8"])
async def test_a_head_drafts_the_same_however_its_state_came_about(
    with_head, kv_dtype, tmp_path, monkeypatch
):
    folder, options = with_head[0], with_head[1] | {"kv_dtype": kv_dtype}
    async with moe_sdk.load(folder, prefix_cache=tmp_path, **options) as model:
        session, steps = raw_session(model, IDS[:150]), []
        drafter = HeadDrafter(model, min_confidence=0)
        tokens = await answer(session, drafter=drafter, draft_length=4, on_verify=steps.append)
        assert sum(len(step.tokens) for step in steps) >= 10  # all but the first and the last
        unbroken = [token.id for token in await answer(session.fork(), count=90, drafter=None)]
        session.stream(max_tokens=None)
        for at in range(0, 60, 4):
            assert (await session.verify([*unbroken[at : at + 3], 299, 1, 2])).accepted == 3
        await assert_as_if_cold(model, session, tokens)
        await session.save(tmp_path / "saved")
        warm = await heads.draft_logits(model, session.tokens, 4)
    async with moe_sdk.load(folder, **options) as model:
        restored = await model.restore(tmp_path / "saved")
        since = Since(model)
        assert same_bits((await heads.draft_logits(model, restored.tokens, 4)).logits, warm.logits)
        assert since.steps == 1
    async with moe_sdk.load(folder, prefix_cache=tmp_path, **options) as model:
        again = raw_session(model, session.tokens)
        await again.prefill()
        assert again.stats().evaluated_tokens <= 32
        assert same_bits((await heads.draft_logits(model, again.tokens, 4)).logits, warm.logits)
    use_chunks(monkeypatch, 37)
    async with cached(folder, 1, threads=3, **options) as model:
        assert same_bits((await heads.draft_logits(model, session.tokens, 4)).logits, warm.logits)


async def test_a_head_changes_no_logits_and_its_experts_share_the_cache(with_head):
    folder, options = with_head
    async with moe_sdk.load(folder, draft_head=None) as model:
        expected, without = await model.logits(IDS), model.plan
        usage = model.experts.usage()
        with pytest.raises(moe_sdk.UnsupportedModelError, match="draft_head=None"):
            HeadDrafter(model)
    async with cached(folder, 2, **options) as model:
        assert same_bits(await model.logits(IDS), expected)
        assert (model.experts.usage()[:-1] == usage[:-1]).all()
        await raw_session(model, IDS).prefill()
        since = Since(model)
        await HeadDrafter(model, min_confidence=0).propose([*IDS, 1], 3)
        target_experts = without.layers * without.experts_per_token
        has_experts = model.plan.expert_bytes > without.expert_bytes
        assert (since.expert_misses + since.expert_hits > target_experts) == has_experts
        assert has_experts == (options["draft_head"] == "auto")
        assert model.stats().cached_expert_bytes <= model.plan.expert_cache_bytes


async def test_a_damaged_head_of_the_models_own_is_left_out_and_named(tmp_path, model):
    with pytest.raises(moe_sdk.UnsupportedModelError, match="has none"):
        HeadDrafter(model)
    heads.save_qwen("qwen3_5_moe", tmp_path)
    families.edit_tensors(tmp_path, lambda tensors: tensors.pop("mtp.norm.weight"))
    async with moe_sdk.load(tmp_path) as damaged:
        assert len(await answer(raw_session(damaged, [1]))) == 12
        with pytest.raises(moe_sdk.UnsupportedModelError, match=r"mtp\.norm\.weight"):
            HeadDrafter(damaged)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["XPressDraftModel"]}, "'XPressDraftModel' is no known draft head"),
        ({"hidden_size": 256}, "another model: hidden_size is 256 there, and 128 here"),
        ({"vocab_size": 1000}, "another model: vocabulary_size is 1000 there"),
        ({"num_target_layers": 36}, "another model: layer_count is 36 there, and 4 here"),
        ({"dflash_config": heads.DFLASH_BLOCK | {"use_swa": True}}, "use_swa"),
        ({"num_hidden_layers": 1}, "has no place in a draft head"),
        ({"dflash_config": heads.DFLASH_BLOCK | {"target_layer_ids": [0, 1]}}, "fc.weight"),
        ({"dflash_config": heads.DFLASH_BLOCK | {"target_layer_ids": [0, 1, 9]}}, "a layer that"),
        ({"dflash_config": heads.DFLASH_BLOCK | {"mask_token_id": 300}}, "mask token"),
        ({"dflash_config": {}}, "target_layer_ids"),
    ],
)
async def test_a_head_that_does_not_suit_the_model_is_refused(tmp_path, changes, cause):
    families.save_official("qwen3_5_moe", tmp_path / "model")
    heads.save_dflash(tmp_path / "head", **changes)
    with pytest.raises(moe_sdk.MoeError, match=cause):
        await moe_sdk.inspect(tmp_path / "model", draft_head=tmp_path / "head")

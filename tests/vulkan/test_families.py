"""Every family on a device, against transformers and against the CPU."""

import pytest

import moe_sdk
from tests.support import damage, families, reference, tiny
from tests.support.devices import (
    cache_for,
    on_device,
    pretend_speed,
    reply_of,
    settle,
    stream_experts,
)
from tests.support.measures import (
    FLOAT_TOLERANCE,
    QUANTIZED_TOLERANCE,
    relative_error,
    typical_error,
)
from tests.support.sessions import GREEDY, continuation, logits_of, raw_session, use_chunks

pytestmark = [pytest.mark.anyio, pytest.mark.vulkan, pytest.mark.reference]

IDS = families.text_ids(300)
QUANTIZED = ("gpt_oss", "deepseek_v4")
MIXES_ON_THE_CPU = ("deepseek_v4", "qwen4_exp", "qwen4_moe", "qwen4")
DENSE = ("llama", *families.DENSE)
SMALL = {"granite": tiny.granite, "llama": tiny.llama}


class Family:
    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        if name in SMALL:
            made = SMALL[name]()
            tiny.save(made, folder)
        else:
            made = families.save_official(name, folder)
        self.logits = reference.logits(made, IDS)

    async def check(self, model, *, all_on_device=False):
        logits = await model.logits(IDS)
        on_cpu = await logits_of(self.folder, IDS, kv_dtype="f32")
        if self.name in QUANTIZED:
            assert typical_error(on_cpu, logits) < QUANTIZED_TOLERANCE
        else:
            assert relative_error(on_cpu, logits) < FLOAT_TOLERANCE
        if all_on_device:
            assert relative_error(self.logits, logits) < FLOAT_TOLERANCE


@pytest.fixture(scope="module", params=[*SMALL, *families.SETTINGS])
def family(request, tmp_path_factory):
    return Family(request.param, tmp_path_factory.mktemp(request.param))


async def test_with_every_expert_on_the_device(family, monkeypatch, driver):
    driver.fake(no_integer_dots=1)  # without rounding, integer formats too agree with transformers
    async with on_device(family.folder) as model:
        await family.check(model, all_on_device=True)
        stats = model.stats()
        assert stats.expert_hits == stats.expert_misses == 0
        assert (stats.device_hits > 0) == (family.name not in DENSE)
        assert stats.device_expert_bytes == model.plan.devices[0].expert_cache_bytes
        assert (stats.device_attention_tokens == 0) == (family.name in MIXES_ON_THE_CPU)

        # Each size of step has kernels of its own.
        for tokens, length in ((1, 45), (3, 60), (7, 140), (50, 300)):
            use_chunks(monkeypatch, tokens)
            logits = await model.logits(IDS[:length])
            assert relative_error(family.logits[:length], logits) < FLOAT_TOLERANCE


async def test_with_the_cache_off_a_token_takes_one_submission_a_layer(family, driver):
    async with on_device(family.folder, device_memory=0) as model:
        await family.check(model)
        session = raw_session(model, IDS[:20], GREEDY)
        await reply_of(session, 1)
        submissions, steps = driver.submissions, model.stats().steps
        await reply_of(session, 6)
        stats = model.stats()
        assert stats.device_hits == stats.device_uploads == 0
        # The last has the head. N-grams are read on the CPU, which ends a submission too.
        most = model.plan.layers + 1 + (family.name in MIXES_ON_THE_CPU[1:])
        assert 0 < driver.submissions - submissions <= most * (stats.steps - steps)


async def test_with_streamed_experts(family, monkeypatch):
    stream_experts(monkeypatch, 1)
    async with on_device(family.folder, device_memory=0) as model:
        await family.check(model)
        stats = model.stats()
        assert stats.device_uploads == stats.expert_hits
        assert (stats.device_uploads > 0) == (family.name not in DENSE)


async def test_with_a_cache_that_thrashes(family, monkeypatch):
    if family.name in DENSE:
        async with on_device(family.folder, device_memory="1MiB") as model:
            assert model.plan.devices[0].expert_cache_bytes == 0
        return
    # With these, any Expert that was used more of late takes another's place.
    for name, value in (
        ("HALF_LIFE_TOKENS", 2),
        ("FACTOR_TO_REPLACE", 1),
        ("MARGIN_TO_REPLACE", 0),
        ("USES_FOR_A_REPLACEMENT", 1),
    ):
        monkeypatch.setattr(f"moe_sdk._scheduler.admission._{name}", value)
    monkeypatch.setattr("moe_sdk._scheduler.expert_prefetch._SECONDS_BETWEEN_REVIEWS", 0)
    most_bytes = await cache_for(family.folder, 0.3)
    async with on_device(family.folder, device_memory=most_bytes) as model:
        first = model.stats()
        with monkeypatch.context() as patch:
            use_chunks(patch, 6)
            await family.check(model)
        await settle(model)
        stats = model.stats()
        assert stats.device_uploads > 3 * first.device_uploads > 0
        assert min(stats.device_hits, stats.expert_hits) > 0
        assert 0 < stats.device_expert_bytes <= most_bytes


async def test_split_over_two_devices(family, monkeypatch, driver):
    driver.fake(no_integer_dots=1)
    pretend_speed(monkeypatch)
    async with on_device(family.folder, devices=[0, 0]) as model:
        first, second = model.plan.devices
        assert min(len(first.layers), len(second.layers)) > 0
        assert first.layers + second.layers == tuple(range(model.plan.layers))
        await family.check(model, all_on_device=True)
        assert model.stats().expert_hits == 0
        reply = await continuation(model, IDS[:20], 12, GREEDY)
        logits = await model.logits(IDS[:20] + reply[:-1], start=19)
        assert reply == logits[:, : tiny.END + 1].argmax(-1).tolist()


async def test_experts_in_a_latent_stay_on_the_cpu_beside_the_shared_one(tmp_path):
    made = families.save_official("nemotron_h", tmp_path, moe_latent_size=64)
    async with on_device(tmp_path) as model:
        assert (
            relative_error(reference.logits(made, IDS), await model.logits(IDS)) < FLOAT_TOLERANCE
        )
        assert model.stats().device_hits == 0 < model.stats().expert_hits


async def test_damaged_weights_are_an_error_on_a_device_too(tmp_path):
    made = tiny.granite()
    made.tensors["model.layers.0.self_attn.k_proj.weight"][3, 5] = float("nan")
    async with on_device(tiny.save(made, tmp_path), kv_dtype="f16") as model:
        with pytest.raises(moe_sdk.NumericError):
            await model.logits(IDS[:40])


@pytest.mark.parametrize("row", [0, 1], ids=["gate", "up"])
async def test_a_damaged_expert_on_a_device_is_named_in_spite_of_its_limit(row, tmp_path):
    families.save_official("gpt_oss", tmp_path)
    name = "model.layers.1.mlp.experts.gate_up_proj_scales"
    _, rows, columns = damage.entries(tmp_path)[name]["shape"]
    with damage.spoiled(tmp_path, name, index=(2 * rows + row) * columns):
        async with on_device(tmp_path) as model:
            with pytest.raises(moe_sdk.NumericError, match="layer 1, Expert 2 "):
                await model.logits(IDS[:100])
            assert model.stats().device_hits > 0


async def test_a_damaged_draft_does_not_spoil_the_token_before_it(tmp_path):
    made = tiny.granite()
    embedding = made.tensors["model.embed_tokens.weight"]
    embedding[9] = embedding[:, 0] = 0
    embedding[9, 0] = 1
    made.tensors["model.layers.0.self_attn.v_proj.weight"][:, 0] = 1e7  # it overflows for 9 alone
    async with on_device(tiny.save(made, tmp_path), kv_dtype="f16") as model:
        (expected,) = await continuation(model, [1, 2], 1, GREEDY)
        verified = await raw_session(model, [1, 2], GREEDY).verify([9, 9])
        assert [token.id for token in verified.tokens] == [expected]
        with pytest.raises(moe_sdk.NumericError, match="layer 0"):
            await model.logits([9])

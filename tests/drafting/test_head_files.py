"""Finding the heads beside a model, and what the commands and the server do with them."""

import shutil

import numpy as np
import pytest

import moe_sdk
from moe_sdk.drafting import HeadDrafter
from moe_sdk.integrations._default_drafter import default_drafter
from tests.support import converter, families, heads
from tests.support.sessions import raw_session
from tests.support.turns import answer, bits

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

IDS = families.text_ids(50)
MTP, EAGLE = "mtp-m-Q8_0.gguf", "eagle3-m-Q8_0.gguf"


@pytest.fixture(scope="module")
def converted(peer_source, tmp_path_factory):
    source, folder = (tmp_path_factory.mktemp(name) for name in ("source", "converted"))
    heads.save_with_mtp("qwen3_5_moe", source)
    heads.save_eagle3(source / "head")
    for place, name, *flags in [
        (source, "m-Q8_0.gguf", "--no-mtp"),
        (source, MTP, "--mtp"),
        (source / "head", EAGLE, "--target-model-dir", source),
    ]:
        converter.convert(peer_source, place, folder / name, "--outtype", "q8_0", *flags)
    return folder


@pytest.fixture
def published(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "published")


@pytest.mark.converter
async def test_heads_are_listed_and_taken_by_name_kind_or_path(published):
    (published / "mtp-another-model-BF16.gguf").touch()
    for source in (published, published / "m-Q8_0.gguf", f"{published}:Q8_0"):
        plan = await moe_sdk.inspect(source)
        assert plan.draft_heads_seen == (EAGLE, "mtp-another-model-BF16.gguf", MTP)
        assert plan.draft_head == "mtp"
        assert EAGLE in str(plan)
    for name in (EAGLE, "eagle3", published / EAGLE):
        assert (await moe_sdk.inspect(published, draft_head=name)).draft_head == "eagle"
    assert (await moe_sdk.inspect(published, draft_head=None)).draft_head is None
    with pytest.raises(moe_sdk.ModelFileError, match=f"dflash: is missing.*{EAGLE}"):
        await moe_sdk.inspect(published, draft_head="dflash")


@pytest.mark.converter
@pytest.mark.parametrize("name", [MTP, EAGLE])
async def test_a_head_is_no_model_and_suits_no_other(published, tmp_path, name):
    with pytest.raises(moe_sdk.ModelFileError, match="holds only a draft head"):
        await moe_sdk.inspect(published / name)
    families.save_official("qwen3_5_moe", tmp_path / "other", vocab_size=320)
    with pytest.raises(moe_sdk.ModelFileError, match="made for another model: vocabulary_size"):
        await moe_sdk.inspect(tmp_path / "other", draft_head=published / name)


@pytest.mark.converter
async def test_a_truncated_mtp_file_stops_only_a_load_that_names_it(published):
    (published / MTP).write_bytes((published / MTP).read_bytes()[:-999])
    with pytest.raises(moe_sdk.ModelFileError, match="is truncated"):
        await moe_sdk.inspect(published, draft_head=MTP)
    async with moe_sdk.load(published) as model:
        with pytest.raises(moe_sdk.UnsupportedModelError, match=f"{MTP}: is truncated"):
            HeadDrafter(model)


@pytest.fixture
def with_eagle(tmp_path):
    families.save_official("qwen3_moe", tmp_path, num_hidden_layers=4)
    heads.save_eagle3(tmp_path / "head")
    return tmp_path


async def test_a_head_that_names_tokens_outside_the_vocabulary_is_refused(with_eagle):
    families.edit_tensors(with_eagle / "head", lambda each: each.update(d2t=each["d2t"] + 1))
    with pytest.raises(moe_sdk.ModelFileError, match=r"d2t.*tokens of the model's vocabulary"):
        await moe_sdk.load(with_eagle, draft_head=with_eagle / "head")


async def test_a_model_and_a_head_are_not_taken_for_each_other(with_eagle):
    with pytest.raises(moe_sdk.UnsupportedModelError, match="no known draft head, nor a model"):
        await moe_sdk.inspect(with_eagle, draft_head=with_eagle)
    with pytest.raises(moe_sdk.ModelFileError, match="holds only a draft head"):
        await moe_sdk.inspect(with_eagle / "head")


async def test_a_damaged_head_costs_no_reply_unless_it_was_chosen(with_eagle, caplog):
    families.edit_tensors(with_eagle / "head", lambda each: each["fc.weight"].put(5, np.nan))
    async with moe_sdk.load(with_eagle, draft_head=with_eagle / "head") as model:
        plain = await answer(raw_session(model, IDS))
        drafted = await answer(raw_session(model, IDS), drafter=default_drafter(model))
        assert bits(drafted) == bits(plain)
        assert caplog.text.count("fc.weight") == 1
        with pytest.raises(moe_sdk.NumericError, match=r"fc\.weight"):
            await answer(raw_session(model, IDS), drafter=HeadDrafter(model))

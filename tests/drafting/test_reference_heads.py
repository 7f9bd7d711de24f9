"""DFlash 2, EAGLE-3 and DSpark against the packages that define them, and then as GGUFs."""

import json

import numpy as np
import pytest

import moe_sdk
from tests.support import converter, families, heads, reference, tiny
from tests.support.measures import (
    FLOAT_TOLERANCE,
    QUANTIZED_TOLERANCE,
    relative_error,
    typical_error,
)

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
pytestmark += [pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")]

IDS = families.text_ids(300)
ALL, SOME = np.arange(tiny.VOCABULARY), heads.DRAFT_TOKENS
WINDOW = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}
WINDOW["use_sliding_window"] = True
SCALES = {"output_multiplier": 2.5, "final_logit_softcapping": 4}
HEADS = {
    "dflash": ("DFlash", {"taps": [0, 2], "layers": WINDOW}),
    "dflash2": ("DFlash", {"taps": [0, 2]} | heads.DFLASH_2),
    "dflash2 capped": ("DFlash", {"taps": [1], "layers": WINDOW} | heads.DFLASH_2 | SCALES),
    "dspark": ("DSpark", {"taps": [1, 3], "tokens": SOME}),
    "dspark after its anchor": (
        "DSpark",
        {"taps": [2], "tokens": SOME, "sample_from_anchor": False},
    ),
    "eagle3": ("Eagle3", {"taps": None, "tokens": SOME}),
    "eagle3 normed": (
        "Eagle3",
        {"taps": [0, 1, 3], "tokens": ALL, "norm_before_residual": True, "norm_before_fc": True},
    ),
    "eagle3 of qwen3": (
        "Eagle3",
        {"taps": [1, 3], "tokens": SOME, "fc_norm": True, "norm_output": True},
    ),
}


def build(name, folder):
    """A GPT-OSS in `model`, and a head for it in `head`."""
    import transformers

    from tests.support import reference_heads

    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    target = reference.load(
        families.save_official("gpt_oss", folder / "model", fp4=False, **layers)
    )
    kind, settings = HEADS[name]
    if "qwen3" in name:
        settings = settings | {"layer": transformers.Qwen3Config}
    head = getattr(reference_heads, kind)(target, **settings)
    reference_heads.scramble(head.module).eval().requires_grad_(False)
    head.save(folder / "head")
    return target, head


@pytest.mark.reference
@pytest.mark.parametrize("name", HEADS)
async def test_logits_and_drafts_agree_with_the_reference(tmp_path, name):
    from tests.support.reference_heads import hidden_states

    target, head = build(name, tmp_path)
    options = {"kv_dtype": "f32", "draft_head": tmp_path / "head"}
    async with moe_sdk.load(tmp_path / "model", **options) as model:
        for length in (2, 6, 33, 300):
            drafted = await heads.draft_logits(model, IDS[:length], 4)
            ids = IDS[:length] + drafted.tokens
            expected = head.drafts(hidden_states(target, [ids]), ids, 4).numpy()
            assert (
                drafted.tokens == expected[:, : model._loaded.assets.token_limit].argmax(1).tolist()
            )
            kept, ours = np.isfinite(expected), drafted.logits
            assert (kept == (ours > -1e20)).all()
            if "dflash2" in name:
                ours = ours - np.logaddexp.reduce(ours, axis=1, keepdims=True)
            assert relative_error(expected[kept][None], ours[kept][None]) < FLOAT_TOLERANCE
            if "dspark" in name:
                assert drafted.chances == pytest.approx(head.chances, abs=FLOAT_TOLERANCE)


async def assert_same_drafts(source, head, file, folder=None):
    from_folder = await heads.draft_logits_of(folder or source, IDS, 4, draft_head=head)
    from_file = await heads.draft_logits_of(source, IDS, 4, draft_head=file)
    assert from_file.tokens == from_folder.tokens
    kept = from_folder.logits > -1e20
    assert len(from_file.tokens) == 4
    assert (kept == (from_file.logits > -1e20)).all()
    pair = (each.logits[kept][None] for each in (from_folder, from_file))
    assert relative_error(*pair) < FLOAT_TOLERANCE
    assert from_file.chances == pytest.approx(from_folder.chances, abs=FLOAT_TOLERANCE)


def convert_head(peer_source, folder):
    options = ("--outtype", "f32", "--target-model-dir", folder / "model")
    return converter.convert(peer_source, folder / "head", folder / "head.gguf", *options)


@pytest.mark.converter
@pytest.mark.reference
@pytest.mark.parametrize("name", [name for name in HEADS if "qwen3" not in name])  # it has no such
async def test_a_converted_head_drafts_as_its_folder_does(tmp_path, name, peer_source):
    build(name, tmp_path)
    await assert_same_drafts(
        tmp_path / "model", tmp_path / "head", convert_head(peer_source, tmp_path)
    )


@pytest.mark.converter
async def test_so_does_eagle3_in_its_authors_layout(tmp_path, peer_source):
    families.save_official("qwen3_moe", tmp_path / "model", num_hidden_layers=6)
    heads.save_eagle3(tmp_path / "head")
    file = convert_head(peer_source, tmp_path)
    await assert_same_drafts(tmp_path / "model", tmp_path / "head", file)
    # SGLang's section names the layers before the usual ones.
    settings = tmp_path / "head/config.json"
    named = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 2]}}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | named))
    await assert_same_drafts(tmp_path / "model", tmp_path / "head", file)


@pytest.mark.converter
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next", "glm4_moe", "glm4_moe_lite"])
async def test_an_mtp_file_drafts_as_the_folders_head_does(tmp_path, family, peer_source):
    folder = tmp_path / "folder"
    heads.save_with_mtp(family, folder)
    for name, flag in (("m.gguf", "--no-mtp"), ("mtp-m.gguf", "--mtp")):
        converter.convert(peer_source, folder, tmp_path / name, "--outtype", "f32", flag)
    await assert_same_drafts(tmp_path / "m.gguf", "auto", "auto", folder)


@pytest.mark.converter
@pytest.mark.parametrize("flag", ["--mtp", "--dspark"])
async def test_so_do_deepseeks_heads(tmp_path, flag, peer_source):
    heads.save_deepseek(tmp_path, dspark=flag == "--dspark", fp4=True)
    options = ("--outtype", "f32", flag, "--target-model-dir", tmp_path)
    file = converter.convert(peer_source, tmp_path, tmp_path / "head.gguf", *options)
    if flag == "--dspark":
        await assert_same_drafts(tmp_path, "auto", file)
        return
    # The converter rounds the joined projection to Q8_0, whatever it is told.
    both = [
        await heads.draft_logits_of(tmp_path, IDS, 2, draft_head=each) for each in ("auto", file)
    ]
    assert typical_error(*(each.logits for each in both)) < QUANTIZED_TOLERANCE

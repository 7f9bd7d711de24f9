"""The tiny models as llama.cpp's own converter writes them."""

import gguf
import numpy as np
import pytest

import moe_sdk
from tests.support import blocks, compressed, converter, families, heads, reference, tiny
from tests.support.measures import (
    FLOAT_TOLERANCE,
    QUANTIZED_TOLERANCE,
    relative_error,
    same_bits,
    typical_error,
)
from tests.support.sessions import logits_of

pytestmark = [pytest.mark.anyio, pytest.mark.converter, pytest.mark.reference]

IDS = families.text_ids(300)


@pytest.fixture
def convert(peer_source, tmp_path):
    def run(kind, *options):
        file = tmp_path / f"{kind}.gguf"
        return converter.convert(peer_source, tmp_path, file, "--outtype", kind, *options)

    return run


def expected_of(made):
    """The converter cuts Gemma's embedding to the tokens that the tokenizer has."""
    end = tiny.END + 1 if made.config["model_type"] == "gemma4" else None
    return reference.logits(made, IDS)[:, :end]


# It converts DeepSeek-V4 only with FP4 Experts, and Qwen4 not at all.
CONVERTED = [
    name for name in families.SETTINGS if name not in ("deepseek_v4", "qwen4", "qwen4_moe")
]
GROUPS = {
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "topk_method": "group_limited_greedy",
}
VARIANTS = [
    ("deepseek_v2", GROUPS),
    ("nemotron_h", {"moe_latent_size": 64}),
    ("granitemoehybrid", {"num_local_experts": 0, "num_experts_per_tok": 0}),
    ("granitemoehybrid", {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}),
    ("gemma4", {"enable_moe_block": False}),
]


@pytest.mark.parametrize(("family", "changes"), [*((name, {}) for name in CONVERTED), *VARIANTS])
async def test_in_float32_it_agrees_with_transformers(family, changes, tmp_path, convert):
    made = families.save_official(family, tmp_path, fp4=False, **changes)
    file = convert("f32", *["--no-mtp"] * family.startswith(("qwen3_5", "qwen3_next")))
    logits = await logits_of(file, IDS, kv_dtype="f32")
    assert relative_error(expected_of(made), logits) < FLOAT_TOLERANCE


async def test_dense_granite_agrees(tmp_path, convert):
    made = tiny.dense_granite()
    tiny.save(made, tmp_path)
    logits = await logits_of(convert("f32"), IDS, kv_dtype="f32")
    assert relative_error(reference.logits(made, IDS), logits) < FLOAT_TOLERANCE


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v4"])
async def test_fp4_experts_give_the_folders_bits(family, tmp_path, convert):
    families.save_official(family, tmp_path, fp8=False)
    expected = await logits_of(tmp_path, IDS)
    assert same_bits(await logits_of(convert("f32"), IDS), expected)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("nemotron_h", {"n_routed_experts": 3, "n_group": 1, "topk_group": 1}),
        ("gemma4", {"num_experts": 2}),
    ],
)
async def test_nvfp4_agrees_with_its_factors(family, changes, tmp_path, convert):
    made = compressed.save(family, tmp_path, "NVFP4A16", as_modelopt=True, **changes)
    logits = await logits_of(convert("f32"), IDS)
    assert typical_error(expected_of(made), logits) < QUANTIZED_TOLERANCE


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v4", "qwen4_exp"])
async def test_in_q8_0_it_stays_close(family, tmp_path, convert):
    made = families.save_official(family, tmp_path)
    error = typical_error(reference.logits(made, IDS), await logits_of(convert("q8_0"), IDS))
    assert error < 2 * QUANTIZED_TOLERANCE  # the weights are rounded as well


@pytest.mark.parametrize(
    ("family", "options", "name"),
    [
        ("olmoe", ["--fuse-qkv"], "attn_qkv"),
        ("qwen3_5_moe", ["--fuse-gate-up-exps", "--no-mtp"], "ffn_gate_up_exps"),
    ],
)
async def test_fused_tensors_agree(family, options, name, tmp_path, convert):
    made = families.save_official(family, tmp_path)
    file = convert("f32", *options)
    assert any(name in tensor.name for tensor in gguf.GGUFReader(file).tensors)
    logits = await logits_of(file, IDS, kv_dtype="f32")
    assert relative_error(reference.logits(made, IDS), logits) < FLOAT_TOLERANCE


async def test_an_older_file_with_both_maps_of_a_latent_in_one_tensor(tmp_path, convert):
    made = families.save_official("deepseek_v2", tmp_path)
    reader, file = gguf.GGUFReader(convert("f32")), tmp_path / "older.gguf"
    writer = gguf.GGUFWriter(file, "deepseek2")
    for name, field in reader.fields.items():
        if name.startswith("deepseek2.") and not name.endswith(("key_length", "value_length")):
            writer.add_key_value(name.removesuffix("_mla"), field.contents(), field.types[0])
    for tensor in reader.tensors:
        if not tensor.name.endswith(("attn_k_b.weight", "attn_v_b.weight")):
            writer.add_tensor(tensor.name, tensor.data)
    for number in range(made.config["num_hidden_layers"]):
        kind = blocks.FORMATS["Q8_0"]
        both = made.tensors[f"model.layers.{number}.self_attn.kv_b_proj.weight"]
        data = gguf.quants.quantize(both, gguf.GGMLQuantizationType.Q8_0)
        blocks.add_tensor(writer, f"blk.{number}.attn_kv_b.weight", kind, data)
        both[:] = blocks.dequantize(kind, data)
    blocks.finish(writer)
    assert (
        typical_error(reference.logits(made, IDS), await logits_of(file, IDS)) < QUANTIZED_TOLERANCE
    )


async def test_a_draft_layer_after_the_last_is_the_mtp_head(tmp_path, convert):
    made = heads.save_qwen("qwen3_5_moe", tmp_path)
    file = convert("f32")
    assert "blk.4.nextn.eh_proj.weight" in {tensor.name for tensor in gguf.GGUFReader(file).tensors}
    for source in (tmp_path, file):
        logits = await logits_of(source, IDS, kv_dtype="f32")
        assert relative_error(reference.logits(made, IDS), logits) < FLOAT_TOLERANCE
    drafted = [await heads.draft_logits_of(source, IDS, 3) for source in (tmp_path, file)]
    assert relative_error(drafted[0].logits, drafted[1].logits) < FLOAT_TOLERANCE


def respelled(file, architecture=None, keys=None, names=None, tensors=None):
    """A copy with other keys, where None removes one, other names, and changed tensors."""
    reader, path = gguf.GGUFReader(file), file.with_name("sha256-0123")
    old = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(path, architecture or old)
    values = {key.replace(f"{old}.", "@."): each.contents() for key, each in reader.fields.items()}
    for key, value in (values | (keys or {})).items():
        if value is not None and not key.startswith(("GGUF.", "general.architecture")):
            kind = gguf.GGUFValueType.get_type(value)
            is_large = isinstance(value, list) and isinstance(value[0], int) and max(value) >> 31
            large = {"sub_type": gguf.GGUFValueType.INT64} if is_large else {}
            writer.add_key_value(key.replace("@", architecture or old), value, kind, **large)
    held = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, (data, kind) in (tensors(held) if tensors else held).items():
        for before, after in (names or {}).items():
            name = name.replace(before, after)
        writer.add_tensor(name, data, raw_dtype=kind)
    blocks.finish(writer)
    return path


def interleaved(tensors):
    for name in [name for name in tensors if "ffn_gate_exps" in name]:
        (gate, kind), (up, _) = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
        both = np.stack([gate, up], 2).reshape(len(gate), -1, *gate.shape[2:])
        tensors[name.replace("gate", "gate_up")] = both, kind
    return tensors


@pytest.mark.parametrize("tensors", [None, interleaved])
async def test_ollamas_gpt_oss_gives_the_same_bits(tmp_path, convert, tensors):
    families.save_official("gpt_oss", tmp_path)
    file = convert("f32")
    keys = dict.fromkeys(("@.rope.scaling.type", "@.expert_feed_forward_length"))
    names = {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention": "ffn"}
    other = respelled(file, "gptoss", keys | {"tokenizer.ggml.pre": "default"}, names, tensors)
    assert same_bits(await logits_of(other, IDS), await logits_of(file, IDS))
    async with moe_sdk.load(other) as model:
        assert len(await model.tokenizer.encode("thEND")) == 2  # capitals begin a word


async def test_ollamas_qwen_gives_the_same_bits(tmp_path, convert):
    families.save_official("qwen3_5_moe", tmp_path)
    file = convert("f32", "--no-mtp")
    reader = gguf.GGUFReader(file)
    fields, names = reader.fields, {tensor.name for tensor in reader.tensors}
    heads, count = (
        fields[f"qwen35moe.{key}"].contents() for key in ("attention.head_count_kv", "block_count")
    )
    keys = dict.fromkeys(("@.full_attention_interval", "@.attention.recurrent_layers"))
    keys["@.attention.head_count_kv"] = [
        heads * (f"blk.{n}.ssm_a" not in names) for n in range(count)
    ]
    keys["@.ssm.v_head_reordered"] = True
    tower = {name: (np.zeros(4, np.float32), None) for name in ("v.blk.0.a", "mm.0", "mtp.fc")}
    other = respelled(file, None, keys, {"dt.bias": "dt"}, lambda held: held | tower)
    assert same_bits(await logits_of(other, IDS), await logits_of(file, IDS))


async def test_mixtrals_first_files_have_a_tensor_for_each_expert(tmp_path, convert):
    def apart(tensors):
        for name in [name for name in tensors if "_exps" in name]:
            stack, kind = tensors.pop(name)
            tensors |= {
                name.replace("_exps", f".{n}"): (each, kind) for n, each in enumerate(stack)
            }
        return tensors

    families.save_official("mixtral", tmp_path)
    file = convert("f32")
    assert same_bits(
        await logits_of(respelled(file, tensors=apart), IDS), await logits_of(file, IDS)
    )


async def test_qwen3_nexts_first_files_keep_their_projections_grouped(tmp_path, convert):
    def grouped(tensors):
        for number in (0, 2):
            del tensors[f"blk.{number}.attn_qkv.weight"], tensors[f"blk.{number}.attn_gate.weight"]
            values = made.tensors[f"model.layers.{number}.linear_attn.in_proj_qkvz.weight"]
            tensors[f"blk.{number}.ssm_in.weight"] = values, None
        return tensors

    made = families.save_official("qwen3_next", tmp_path)
    file = convert("f32", "--no-mtp")
    assert same_bits(
        await logits_of(respelled(file, tensors=grouped), IDS), await logits_of(file, IDS)
    )


async def test_an_older_kimi_file_gets_the_released_rope(tmp_path, convert):
    rope = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
    rope |= {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    sizes = {"n_routed_experts": 384, "moe_intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"n_group": 1, "topk_group": 1, "max_position_embeddings": 2048}
    made = families.save_official("deepseek_v3", tmp_path, rope_scaling=rope, **sizes)
    file = respelled(convert("f32"), keys={"@.rope.scaling.yarn_beta_fast": None})
    logits = await logits_of(file, IDS, kv_dtype="f32")
    assert relative_error(reference.logits(made, IDS), logits) < FLOAT_TOLERANCE


async def test_an_older_deepseek_v3_file_gets_the_released_groups(tmp_path, convert):
    sizes = {"q_lora_rank": 1536, "n_routed_experts": 256, "n_group": 8, "topk_group": 4}
    families.save_official(
        "deepseek_v3",
        tmp_path,
        num_hidden_layers=2,
        moe_intermediate_size=8,
        num_experts_per_tok=8,
        **sizes,
    )
    file = convert("f32")
    older = respelled(
        file, keys=dict.fromkeys(("@.expert_group_count", "@.expert_group_used_count"))
    )
    assert same_bits(await logits_of(older, IDS), await logits_of(file, IDS))


@pytest.mark.parametrize("family", ["glm4_moe", "glm4_moe_lite", "deepseek_v3"])
async def test_a_draft_layer_numbered_after_the_last_is_passed_over(family, tmp_path, convert):
    def add_draft_layer(tensors):
        last = [name for name in tensors if ".layers.2." in name]
        tensors |= {name.replace(".layers.2.", ".layers.3."): tensors[name] for name in last}
        for name, shape in (("enorm", 128), ("hnorm", 128), ("eh_proj", (128, 256))):
            tensors[f"model.layers.3.{name}.weight"] = np.ones(shape, np.float32)

    made = families.save_official(family, tmp_path, num_nextn_predict_layers=1)
    families.edit_tensors(tmp_path, add_draft_layer)
    for source in (tmp_path, convert("f32")):
        logits = await logits_of(source, IDS, kv_dtype="f32")
        assert relative_error(reference.logits(made, IDS), logits) < FLOAT_TOLERANCE

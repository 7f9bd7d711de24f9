"""No setting that changes the maths is ignored: it is followed, or it is refused."""

import contextlib
import json

import pytest

import moe_sdk
from tests.support import families, reference, tiny
from tests.support.measures import FLOAT_TOLERANCE, relative_error
from tests.support.sessions import logits_of

pytestmark = pytest.mark.anyio

IDS = families.text_ids(140)
PACKED_BYTES = {"format": "pack-quantized", "config_groups": {"a": {"weights": {"num_bits": 8}}}}
OTHER_WORDS = {
    "relu2": "relu",
    "gelu_pytorch_tanh": "gelu",
    "nope": "rope",
    "proportional": "default",
}
OTHER_WORDS |= {"silu": "gelu", "sigmoid": "silu", "yarn": "dynamic", "default": "dynamic"}


def changed(value):
    """Each way to change one thing in a value."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from ((f"{key} {name}", value | {key: new}) for name, new in changed(inner))
    elif isinstance(value, bool):
        yield "", not value
    elif isinstance(value, int):
        yield "", value // 2 or value + 1
    elif isinstance(value, float):
        yield "", value * 3000 if value < 1e-3 else value / 2
    elif isinstance(value, list) and value != value[::-1]:
        yield "", value[::-1]
    elif isinstance(value, str) and value in OTHER_WORDS:
        yield "", OTHER_WORDS[value]


@pytest.mark.reference
@pytest.mark.timeout(300)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", families.SETTINGS)
async def test_each_setting_is_followed_or_refused(family, tmp_path):
    import transformers

    original = reference.build(family, text_only="text_config" in families.settings_of(family))
    file = reference.save(original, tmp_path) / "config.json"
    usual, outcomes = reference.logits(original, IDS), {}
    for name, settings in changed(json.loads(file.read_text())):
        file.write_text(json.dumps(settings))
        try:
            logits = await logits_of(tmp_path, IDS, kv_dtype="f32")
        except moe_sdk.MoeError:
            outcomes[name] = "refused"
            continue
        with contextlib.suppress(Exception):  # a setting that transformers itself cannot run
            theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **reference.EAGER)
            expected = reference.logits(theirs.requires_grad_(False), IDS)
            outcomes[name] = "followed" if relative_error(usual, expected) > 1e-3 else "harmless"
            if relative_error(expected, logits) >= FLOAT_TOLERANCE:
                outcomes[name] = "ignored"
    assert [name for name, outcome in outcomes.items() if outcome == "ignored"] == []
    assert {"followed", "refused"} <= set(outcomes.values())


@pytest.mark.parametrize(
    ("family", "setting", "cause"),
    [
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv = 8.0"),
        ("olmoe", {"n_group": 2, "topk_group": 1}, "topk_group"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func = 'softmax'"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method = 'greedy'"),
        ("glm4_moe", {"use_qk_norm": False}, "k_norm.weight has no place"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type = 'per_head'"),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}, "mlp_hidden_act = 'gelu'"),
        ("nemotron_h", {"hybrid_override_pattern": "MEM*G"}, "'G' of hybrid_override_pattern"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "'alibi'"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers = 1"),
        ("gemma4", {"hidden_size_per_layer_input": 32}, "hidden_size_per_layer_input = 32"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"per_layer_config": {"0": {"sliding_window": 8}}}, "'sliding_window' in per_"),
        ("mixtral", {"quantization_config": PACKED_BYTES}, "num_bits = 8"),
        ("deepseek_v4", {"compress_ratios": [0, 4, 16]}, "compress_ratios = 16"),
        ("deepseek_v4", {"scoring_func": "tanh"}, "scoring_func = 'tanh'"),
        ("gpt_oss", {"layer_types": ["chunked_attention"] * 2}, "'chunked_attention'"),
        ("gpt_oss", {"rope_scaling": {"rope_type": "dynamic"}}, "'dynamic'"),
        ("qwen3_5_moe", {"quantization_config": {"quant_method": "gptq"}}, "'gptq'"),
    ],
)
async def test_a_refusal_names_the_setting(family, setting, cause, tmp_path):
    made = families.build(family)
    made.config.get("text_config", made.config).update(setting)
    if "quantization_config" in setting:
        made.config |= setting
    tiny.save(made, tmp_path)
    with pytest.raises(
        moe_sdk.UnsupportedModelError, match=f"(config.json|safetensors): .*{cause}"
    ):
        await moe_sdk.inspect(tmp_path)


async def test_a_size_that_the_kernels_cannot_cut_is_named(tmp_path):
    tiny.save(families.build("qwen3_moe", head_dim=48), tmp_path)
    with pytest.raises(moe_sdk.UnsupportedModelError, match=r"config\.json: .*of 32.*not 48"):
        await moe_sdk.inspect(tmp_path)

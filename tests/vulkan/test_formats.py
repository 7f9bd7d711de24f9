"""Each format's shaders, against the `gguf` package's dequantizer and the types of `ml_dtypes`."""

import numpy as np
import pytest

import moe_sdk
from tests.support import blocks, products, reference, tiny
from tests.support.devices import on_device
from tests.support.measures import FLOAT_TOLERANCE, relative_error
from tests.support.products import ROWS, error_bound, normalised
from tests.support.scaled import SCHEMES, random_matrix

pytestmark = [pytest.mark.anyio, pytest.mark.vulkan]

ON_THE_CPU = ("IQ1_S", "IQ1_M", "NVFP4", "INT4", "INT4_F32")
each_format = pytest.mark.parametrize("name", [n for n in blocks.FORMATS if n not in ON_THE_CPU])


async def check_product(source, weights, embedding, block_weights):
    inputs = normalised(embedding)
    expected, bound = inputs @ weights.T, error_bound(inputs, weights, block_weights)
    async with on_device(source) as model:
        assert "head" in model.plan.devices[0].decode_parts
        for tokens in (1, 7, 30):  # one for each kernel
            logits = await model.logits(range(tokens))
            assert (np.abs(logits - expected[:tokens]) <= bound[:tokens]).all()


@each_format
async def test_products_match_the_dequantized_matrix(name, tmp_path):
    kind, rng = blocks.FORMATS[name], np.random.default_rng(0)
    # An odd number of runs, and for floats a last one that is cut short.
    columns = 602 + -602 % kind.block_weights
    data, inputs = products.extreme_matrix(kind, columns, rng), rng.normal(size=(ROWS, columns))
    path = tmp_path / "model.gguf"
    products.write_gguf_product(path, products.as_stored(inputs), (kind, data))
    weights = blocks.dequantize(kind, data).astype(np.float64)
    await check_product(path, weights, inputs.astype(np.float32), kind.block_weights)


@pytest.mark.parametrize("name", [n for n in SCHEMES if SCHEMES[n][0] not in ON_THE_CPU])
async def test_scaled_products_match_the_dequantized_matrix(name, tmp_path):
    rng, sizes = np.random.default_rng(0), [2.0**-24, 1e-3, 0.7, 65504]
    codes, scales, weights = random_matrix(
        SCHEMES[name], (ROWS, 608), sizes, rng, (0x7E, 0xFE, 0x80, 0x01)
    )
    inputs = rng.normal(size=(ROWS, 608)).astype(np.float32)
    source = products.write_scaled_product(tmp_path, inputs, codes, scales)
    await check_product(source, weights, inputs, 32)


def wide_granite():
    return tiny.granite(hidden_size=256, num_attention_heads=4, intermediate_size=256)


@pytest.mark.reference
async def test_a_model_of_mixed_formats_agrees_with_transformers(tmp_path):
    made, ids = wide_granite(), tiny.random_ids(70)
    formats = {"attn_q": "Q5_K", "attn_v": "Q6_K", "output.weight": "Q8_0", "up_exps": "IQ2_XXS"}
    formats |= {"gate_exps": "IQ3_XXS", "0.ffn_down_exps": "Q4_K", "1.ffn_down_exps": "Q2_K"}
    async with on_device(tiny.save_gguf(made, tmp_path / "model.gguf", formats)) as model:
        assert (
            relative_error(reference.logits(made, ids), await model.logits(ids)) < FLOAT_TOLERANCE
        )
        assert model.stats().expert_hits == 0


async def test_a_format_without_a_shader_stays_on_the_cpu_and_the_plan_says_so(tmp_path):
    formats = {"0.ffn_up_exps": "IQ1_S", "1.attn_q": "IQ1_M"}
    path = tiny.save_gguf(wide_granite(), tmp_path / "model.gguf", formats)
    async with on_device(path) as model:
        assert "IQ1_M or IQ1_S weights stay on the CPU" in str(model.plan)
        await model.logits([5])
        stats = model.stats()
        assert (stats.expert_hits, stats.device_hits, stats.device_attention_tokens) == (3, 3, 1)


@pytest.mark.parametrize("damaged", ["FP8 code", "FP8 scale", "MXFP4 scale"])
async def test_a_nan_is_an_error_and_not_a_number(damaged, tmp_path):
    async with on_device(products.write_damaged_product(tmp_path, damaged)) as model:
        with pytest.raises(moe_sdk.NumericError):
            await model.logits([3])

"""Each format's shaders, against the `gguf` package's dequantizer and the types of `ml_dtypes`."""

import gguf
import numpy as np
import pytest

import moe_sdk
from tests.support import blocks, products, reference, tiny
from tests.support.devices import on_device
from tests.support.measures import FLOAT_TOLERANCE, relative_error, typical_error
from tests.support.products import ROWS, error_bound, normalised
from tests.support.scaled import SCHEMES, random_matrix
from tests.support.sessions import logits_of

pytestmark = [pytest.mark.anyio, pytest.mark.vulkan]


async def check_product(driver, source, weights, embedding, block_weights):
    inputs = normalised(embedding)
    bound = error_bound(inputs, weights, block_weights)
    # With integer dots, each side is within the bound of the product of the same rounded inputs.
    on_cpu = await logits_of(source, range(ROWS))
    for floats, expected, tolerance in ((0, on_cpu, 2 * bound), (1, inputs @ weights.T, bound)):
        driver.fake(no_integer_dots=floats)
        async with on_device(source) as model:
            assert ("multiplies in floats" in str(model.plan)) == floats
            for tokens in (1, 7, 30):  # one for each kernel
                logits = await model.logits(range(tokens))
                assert (np.abs(logits - expected[:tokens]) <= tolerance[:tokens]).all()


@pytest.mark.parametrize("name", blocks.FORMATS)
async def test_products_match_the_cpu_and_the_dequantized_matrix(name, tmp_path, driver):
    kind, rng = blocks.FORMATS[name], np.random.default_rng(0)
    # An odd number of runs, and for floats a last one that is cut short.
    columns = 602 + -602 % kind.block_weights
    data, inputs = products.extreme_matrix(kind, columns, rng), rng.normal(size=(ROWS, columns))
    path = tmp_path / "model.gguf"
    products.write_gguf_product(path, products.as_stored(inputs), (kind, data))
    weights = blocks.dequantize(kind, data).astype(np.float64)
    await check_product(driver, path, weights, inputs.astype(np.float32), kind.block_weights)


@pytest.mark.parametrize("name", SCHEMES)
async def test_scaled_products_match_the_cpu_and_the_dequantized_matrix(name, tmp_path, driver):
    rng, sizes = np.random.default_rng(0), [2.0**-24, 1e-3, 0.7, 65504]
    codes, scales, weights = random_matrix(
        SCHEMES[name], (ROWS, 640), sizes, rng, (0x7E, 0xFE, 0x80, 0x01)
    )
    inputs = rng.normal(size=(ROWS, 640)).astype(np.float32)
    source = products.write_scaled_product(tmp_path, inputs, codes, scales)
    await check_product(driver, source, weights, inputs, 32)


async def test_activations_get_the_cpus_codes_even_at_ties(tmp_path):
    """An identity matrix shows each code. Past 32 rows, the host gives the head its own floats."""
    rng, kind, rows = np.random.default_rng(0), blocks.FORMATS["Q8_0"], 512
    codes = rng.integers(-127, 127, (rows, 8, 32)) + 0.5
    codes[..., 0] = 127
    inputs = (codes * rng.uniform(0.1, 1, (rows, 8, 1))).reshape(rows, 256)
    identity = gguf.quantize(np.eye(rows, 256, dtype=np.float32), gguf.GGMLQuantizationType.Q8_0)
    source = products.write_gguf_product(
        tmp_path / "model.gguf", products.as_stored(inputs), (kind, identity)
    )
    async with on_device(source) as model:
        logits = await model.logits(range(rows))
    np.testing.assert_allclose(logits, await logits_of(source, range(rows)), rtol=1e-6)


def wide_granite():
    return tiny.granite(hidden_size=256, num_attention_heads=4, intermediate_size=256)


@pytest.mark.reference
async def test_a_model_of_mixed_formats_agrees_with_transformers(tmp_path, driver):
    driver.fake(no_integer_dots=1)
    made, ids = wide_granite(), tiny.random_ids(70)
    formats = {"attn_q": "Q5_K", "attn_v": "Q6_K", "output.weight": "Q8_0", "up_exps": "IQ2_XXS"}
    formats |= {"gate_exps": "IQ3_XXS", "0.ffn_down_exps": "Q4_K", "1.ffn_down_exps": "IQ1_S"}
    async with on_device(tiny.save_gguf(made, tmp_path / "model.gguf", formats)) as model:
        assert (
            relative_error(reference.logits(made, ids), await model.logits(ids)) < FLOAT_TOLERANCE
        )
        assert model.stats().expert_hits == 0


async def test_a_model_of_mixed_formats_rounds_as_the_cpu_does(tmp_path, driver):
    formats = {"attn_q": "IQ1_M", "attn_output": "Q6_K", "output.weight": "Q8_0"}
    formats |= {"up_exps": "Q4_K", "gate_exps": "MXFP4", "ffn_down_exps": "Q2_K"}
    source = tiny.save_gguf(wide_granite(), tmp_path / "model.gguf", formats)
    on_cpu, errors = await logits_of(source, range(70), kv_dtype="f32"), []
    for floats in (0, 1):
        driver.fake(no_integer_dots=floats)
        async with on_device(source) as model:
            errors.append(typical_error(on_cpu, await model.logits(range(70))))
    # A last bit now and then tips a code, which later layers take up.
    assert errors[0] < errors[1] / 3


@pytest.mark.parametrize("damaged", ["FP8 code", "FP8 scale", "MXFP4 scale"])
async def test_a_nan_is_an_error_and_not_a_number(damaged, tmp_path):
    async with on_device(products.write_damaged_product(tmp_path, damaged)) as model:
        with pytest.raises(moe_sdk.NumericError):
            await model.logits([3])

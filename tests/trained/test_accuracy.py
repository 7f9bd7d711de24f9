"""Trained models against transformers in float32. Run with -s to see the figures."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

import moe_sdk
from tests.support import reference, tiny
from tests.support.measures import mean_divergence
from tests.support.sidecars import pack

pytestmark = [pytest.mark.anyio, pytest.mark.reference, pytest.mark.timeout(900)]

POSITIONS = 1000
each_backend = pytest.mark.parametrize("backend", ["cpu", "vulkan"])


def reference_model(folder):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    return model.requires_grad_(False)


async def divergence(source, theirs, folder, **options):
    import transformers

    text = Path(__file__).with_name("passage.txt").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(text)[:POSITIONS]
    assert len(ids) == POSITIONS
    async with moe_sdk.load(source, **options) as model:
        expected, logits = reference.logits(theirs, ids), await model.logits(ids)
        assert model.stats().device_error is None
    nats = mean_divergence(expected, logits)
    same = (expected.argmax(-1) == logits.argmax(-1)).mean()
    sys.stdout.write(f"\n{source.name}: mean KL {nats:.2g}, same top token {same:.1%}\n")
    return nats


async def test_smollm_in_bf16(smollm):
    assert await divergence(smollm, reference_model(smollm), smollm) <= 0.0005


@pytest.mark.granite
@each_backend
async def test_granite_in_bf16(granite, backend):
    assert await divergence(granite, reference_model(granite), granite, backend=backend) <= 0.0005


@pytest.mark.granite
@pytest.mark.parametrize(("encoding", "most"), [("lossless", 5e-4), ("q8_0", 0.01), ("mxfp4", 0.2)])
async def test_what_a_sidecar_costs_granite(granite, tmp_path, encoding, most):
    path = pack(granite, encoding, tmp_path / "sidecar.safetensors")
    try:
        sys.stdout.write(f"\n{encoding}: {path.stat().st_size / 1e9:.2f} GB")
        assert await divergence(granite, reference_model(granite), granite, sidecar=path) <= most
    finally:
        path.unlink()


@pytest.mark.peer
@pytest.mark.parametrize("name", ["Q4_K_M", "Q8_0", "MXFP4"])
@each_backend
async def test_quantized_granite_against_the_same_file_dequantized(granite, peer, name, backend):
    file = peer / f"models/granite-{name}.gguf"
    config = json.loads((granite / "config.json").read_text()) | {"torch_dtype": "float32"}
    model = tiny.Model(config, tiny.read_tensors(granite / "model.safetensors")).astype(np.float32)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    for key, values in tiny.gguf_tensors(model).items():
        tensor = stored.pop(key)
        dequantized = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        values[tiny.gguf_rows(model, key, values)] = dequantized
    assert not stored
    assert await divergence(file, model, granite, backend=backend) <= 0.010

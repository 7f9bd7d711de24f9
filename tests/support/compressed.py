"""Tiny models whose matrices the `compressed-tensors` package has quantized and packed."""

import re

import numpy as np

from tests.support import families, tiny

# What publishers leave in floats.
_UNTOUCHED = re.compile(r"embed|lm_head|norm|conv1d|router|\.gate\.|_gate\.")


def _as_numpy(tensor):
    import torch

    if tensor.dtype == torch.float8_e4m3fn:
        return tensor.view(torch.uint8).numpy().view(tiny.DTYPES["F8_E4M3"])
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().astype(tiny.DTYPES["BF16"])
    return tensor.numpy()


def _packed(values, scheme, form, scale_type):
    """The package's tensors for one matrix, and the weights that it reads from them."""
    import torch
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, rule = torch.from_numpy(values), scheme.weights
    groups = weight.reshape(len(weight), -1, rule.group_size)
    overall = generate_gparam(weight.min(), weight.max()) if rule.type == "float" else None
    scales, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), rule, global_scale=overall)
    state = {"weight": weight, "weight_scale": scales.to(getattr(torch, scale_type))}
    state |= {} if overall is None else {"weight_global_scale": overall}
    compressor = BaseCompressor.get_value_from_registry(form)
    packed = compressor.compress(state, scheme)
    meant = compressor.decompress(packed, scheme)["weight"]
    return {name: _as_numpy(each) for name, each in packed.items()}, meant.float().numpy()


def _one_expert_a_tensor(tensors):
    """As quantizers store them."""
    for name, values in tensors.items():
        block, _, part = name.rpartition(".")
        if not block.endswith("experts") or values.ndim < 3:
            yield name, values
            continue
        for number, matrix in enumerate(values):
            names = ("gate_proj", "up_proj") if part == "gate_up_proj" else (part,)
            for each, rows in zip(names, np.split(matrix, len(names)), strict=True):
                yield f"{block}.{number}.{each}.weight", rows


def save(family, folder, preset, *, scale_type="float32", as_modelopt=False, **changes):
    """Returns the model that the files mean, in float32."""
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, ["Linear"])
    form = "nvfp4-pack-quantized" if scheme.weights.type == "float" else "pack-quantized"
    made, stored = families.build(family, **changes), {}
    for name, values in _one_expert_a_tensor(made.tensors):
        if (
            values.ndim != 2
            or values.shape[1] % max(scheme.weights.group_size, 64)
            or _UNTOUCHED.search(name)
        ):
            stored[name] = values
            continue
        packed, values[:] = _packed(values.copy(), scheme, form, scale_type)
        if as_modelopt:
            packed["weight"] = packed.pop("weight_packed")
            packed["weight_scale_2"] = np.asarray(
                1 / packed.pop("weight_global_scale")[0], np.float32
            )
            packed["input_scale"] = np.asarray(0.5, np.float32)
        stored |= {name.removesuffix("weight") + key: each for key, each in packed.items()}
    groups = {"group_0": scheme.model_dump(mode="json")}
    settings = {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"} if as_modelopt else settings
    tiny.save(tiny.Model(made.config | {"quantization_config": settings}, stored), folder)
    return made

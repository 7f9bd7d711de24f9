"""Writes GGUFs of a few real-sized layers of a family, with random weights, for timing.

    MOE_SDK_TEST_DATA=FOLDER python -m benchmarks.real_shapes OUTPUT_FOLDER

llama.cpp's converter and quantizer choose the layout and each tensor's format, as for a real file.
The vocabulary shrinks with the layers, so that the output head keeps its true share of the work.
"""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf

from benchmarks import hollow_checkpoint, random_model, real_sizes
from benchmarks.versus_llama_cpp import PEER, run

# The layers to keep, the quantizations, and the converter's options.
MODELS = {
    "gpt-oss-20b": (4, ("MXFP4_MOE", "IQ3_XXS"), ()),
    "Qwen3.6-35B-A3B": (4, ("Q4_K_M", "IQ3_XXS", "IQ2_XXS"), ("--no-mtp",)),
    "Qwen3.8-Flash-Next": (4, ("Q4_K_M", "IQ3_XXS", "IQ2_XXS"), ()),
    "DeepSeek-V2-Lite": (5, ("Q4_K_M",), ()),
    "gemma-4-26B-A4B": (6, ("Q4_K_M",), ()),
    "GLM-4.7-Flash": (6, ("Q4_K_M",), ()),
    "Qwen3-Next-80B-A3B": (4, ("Q4_K_M",), ("--no-mtp",)),
    "Nemotron-3-Nano-30B-A3B": (9, ("Q4_K_M",), ()),
}
# The converter needs a process that has not imported the `gguf` package.
CONVERT = "import sys; from tests.support.converter import main; main(*sys.argv[1:], hollow=True)"


def shortened(
    name: str, layers: int, *, for_drafts: bool
) -> tuple[dict[str, Any], hollow_checkpoint.Manifest]:
    config, manifest = (real_sizes if name in real_sizes.NAMES else hollow_checkpoint).official(
        name
    )
    text = config.get("text_config", config)
    vocabulary = text["vocab_size"] * layers // text["num_hidden_layers"] // 256 * 256
    vocabulary = text["vocab_size"] if for_drafts else vocabulary
    text |= {"vocab_size": vocabulary, "num_hidden_layers": layers}
    text |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    if text.get("q_lora_rank", 0) is None:
        text["q_lora_rank"] = 0  # llama.cpp knows that from the number of layers, if it is 27
    if "ple_layer_ids" in text:
        text["ple_layer_ids"] = []  # one layer of the 48 has n-grams, in a table of 100 GB
    if "layer_types" in text:
        del text["layer_types"][layers:]
    if "hybrid_override_pattern" in text:
        text["hybrid_override_pattern"] = text["hybrid_override_pattern"][:layers]
    kept: hollow_checkpoint.Manifest = {}
    for tensor, (dtype, shape) in manifest.items():
        layer = re.search(r"\.layers\.(\d+)\.", tensor)
        if (
            not tensor.startswith("model.visual.")
            and (for_drafts or not tensor.startswith("mtp."))
            and ".ple." not in tensor
            and int(layer[1] if layer else 0) < layers
        ):
            by_token = re.search("embed_tokens|embeddings|lm_head", tensor)
            kept[tensor] = (dtype, [vocabulary, shape[1]] if by_token else shape)
    return config, kept


def write_tokenizer(folder: Path, size: int) -> None:
    import tokenizers

    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    count = size - len(letters)
    pairs = list(itertools.product(letters, letters))
    longer = (("".join(pair), letter) for pair in pairs for letter in letters)
    merges = list(itertools.islice(itertools.chain(pairs, longer), count))
    pieces = [*letters, *(left + right for left, right in merges)]
    model = tokenizers.models.BPE({piece: token for token, piece in enumerate(pieces)}, merges)
    tokenizers.Tokenizer(model).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')


def chosen_formats(converted: Path, quantization: str) -> dict[str, str]:
    """The format that llama.cpp's quantizer would give each matrix."""
    command = (PEER / "bin/llama-quantize", "--dry-run", "--allow-requantize", converted)
    done = subprocess.run([*command, quantization], capture_output=True, text=True, check=True)
    changed = dict(re.findall(r"\] (\S+) +- \[.*-> +\S+ MiB \((\w+)\)", done.stderr))
    return {
        tensor.name: changed.get(tensor.name, tensor.tensor_type.name).upper()
        for tensor in gguf.GGUFReader(converted).tensors
        if len(tensor.shape) > 1 and tensor.name.endswith(".weight") and "norm" not in tensor.name
    }


def write(name: str, files: Mapping[str, Path], *, for_drafts: bool = False) -> None:
    """A file for each quantization. `for_drafts` keeps the MTP head and the whole vocabulary."""
    layers, _, flags = MODELS[name]
    config, manifest = shortened(name, layers, for_drafts=for_drafts)
    with tempfile.TemporaryDirectory(dir=next(iter(files.values())).parent) as place:
        folder = hollow_checkpoint.write(config, manifest, Path(place))
        # transformers adds control tokens, but Gemma's embedding is cut to the tokenizer.
        spare = 0 if config["model_type"] == "gemma4" else 16
        write_tokenizer(folder, config.get("text_config", config)["vocab_size"] - spare)
        converted = folder / "whole.gguf"
        arguments = (PEER / "source", folder, converted, "--outtype", "bf16")
        run(sys.executable, "-c", CONVERT, *arguments, *() if for_drafts else flags)
        for quantization, file in files.items():
            random_model.replace(converted, chosen_formats(converted, quantization), file)
            print(file, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    for name in options.names:
        write(name, {each: options.output / f"{name}-{each}.gguf" for each in MODELS[name][1]})


if __name__ == "__main__":
    main()

"""Runs llama.cpp's own converter, in a process that has not imported the `gguf` package."""

import runpy
import sys

SLOW_IMPORTS = [
    "torch",
    "transformers.models.auto.tokenization_auto",
    "transformers.modeling_utils",
]


def main(source, folder, file, *options):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    assert "gguf" not in sys.modules  # the converter needs its own copy
    import conversion.base

    # It recognises a real tokenizer by its output, and the tests' tiny one is not on its list.
    conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    sys.argv = ["convert_hf_to_gguf.py", folder, "--outfile", file, *options]
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")

"""Runs llama.cpp's own converter, in a process that has not imported the `gguf` package."""

import importlib
import multiprocessing
import os
import runpy
import sys
from typing import Any, BinaryIO

SLOW_IMPORTS = [
    "torch",
    "transformers.models.auto.tokenization_auto",
    "transformers.modeling_utils",
]


def main(source: str, folder: str, file: str, *options: str, hollow: bool = False) -> None:
    """With `hollow`, each large tensor is a hole in the file, which takes no time."""
    sys.path[:0] = [source, f"{source}/gguf-py"]
    assert "gguf" not in sys.modules  # the converter needs its own copy
    base = importlib.import_module("conversion.base")

    # It recognises a real tokenizer by its output, and the tests' tiny one is not on its list.
    base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    # These two insist on tokens or merges that only the real tokenizers have.
    base.TextModel._set_vocab_glm = base.TextModel._set_vocab_gpt2
    importlib.import_module(
        "conversion.gemma"
    ).Gemma4Model.set_vocab = base.TextModel._set_vocab_gpt2
    if hollow:
        write = base.gguf.LazyNumpyTensor.tofile

        def skip(tensor: Any, output: BinaryIO) -> None:
            if tensor.nbytes < 1 << 20:
                write(tensor, output)
            else:
                output.truncate(output.seek(tensor.nbytes, os.SEEK_CUR))

        base.gguf.LazyNumpyTensor.tofile = skip
    sys.argv = ["convert_hf_to_gguf.py", folder, "--outfile", file, *options]
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")


def convert(source: object, folder: object, file: Any, *options: object) -> Any:
    # The converter keeps its options in its classes, so each run needs a process of its own. They
    # are forked from one that has made the slow imports.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS)
    arguments = [str(each) for each in (source, folder, file, *options)]
    process = context.Process(target=main, args=arguments, daemon=True)
    process.start()
    process.join()
    assert process.exitcode == 0
    return file

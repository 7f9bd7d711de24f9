"""Runs llama.cpp's own converter: `python converter.py SOURCE FOLDER FILE [OPTION...]`."""

import runpy
import sys


def main(source, folder, file, *options):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import conversion.base

    # It recognises a real tokenizer by its output, and the tests' tiny one is not on its list.
    conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    sys.argv = ["convert_hf_to_gguf.py", folder, "--outfile", file, *options]
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])

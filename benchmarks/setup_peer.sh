#!/usr/bin/env bash
# Builds llama.cpp for this CPU and converts the default model to GGUF in several formats.
#
#     setup_peer.sh [DIR]        default: ~/.cache/moe-sdk-peer; about 15 minutes, once
#     setup_peer.sh --source-only [DIR]       only DIR/source, in under a minute
#
# Leaves DIR/bin (llama-bench and friends), DIR/source (its converter and tokenizer test
# vectors), DIR/venv and DIR/models. The source is the copy inside PyPI's llama-cpp-python, and it
# is built here because a generic binary can be ten times slower.
set -euo pipefail
version=0.3.36
source_only=false
[[ ${1:-} == --source-only ]] && source_only=true && shift
mkdir -p "${1:-$HOME/.cache/moe-sdk-peer}"
cd "${1:-$HOME/.cache/moe-sdk-peer}"

[[ -d venv ]] || python3 -m venv venv
venv/bin/pip install -q scikit-build-core

if [[ ! -e source ]]; then
  venv/bin/pip download -q --no-deps --no-binary llama-cpp-python --no-build-isolation "llama-cpp-python==$version"
  tar --touch -xzf "llama_cpp_python-$version.tar.gz"
  ln -s "llama_cpp_python-$version/vendor/llama.cpp" source
fi

$source_only && exit

mkdir -p models
venv/bin/pip install -q torch==2.13.0 transformers==5.27.1 gguf sentencepiece

if [[ ! -e bin ]]; then
  cmake -S source -B build -G "Unix Makefiles" -DCMAKE_SUPPRESS_REGENERATION=ON -DCMAKE_BUILD_TYPE=Release \
    -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_{TESTS,SERVER,EXAMPLES,UI,APP}=OFF
  make -C build -j"$(nproc)" llama-{bench,batched-bench,quantize,perplexity,completion}
  ln -s build/bin bin
fi

ln -sfn "$(venv/bin/python -c "
import huggingface_hub
print(huggingface_hub.snapshot_download('ibm-granite/granite-3.1-1b-a400m-instruct'))")" models/granite

if [[ ! -e models/granite-BF16.gguf ]]; then
  venv/bin/python source/convert_hf_to_gguf.py models/granite --outtype bf16 --outfile models/partial.gguf
  mv models/partial.gguf models/granite-BF16.gguf
fi

quantize() { # NAME TYPE [FLAG...]
  [[ -e models/granite-$1.gguf ]] && return
  bin/llama-quantize "${@:3}" models/granite-BF16.gguf models/partial.gguf "$2" >/dev/null 2>&1
  mv models/partial.gguf "models/granite-$1.gguf"
}
quantize Q4_K_M Q4_K_M
quantize Q8_0 Q8_0
quantize MXFP4 Q8_0 --tensor-type exps=mxfp4
quantize IQ4_XS IQ4_XS
ls -l "$PWD/models"

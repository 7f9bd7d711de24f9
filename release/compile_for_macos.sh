#!/usr/bin/env bash
# Compiles the core for Apple silicon, with Zig's Clang and its copy of the system's headers. Nothing
# is run. The arguments go to CMake.
source "$(dirname "$0")/tools.sh"

from_pypi "ziglang~=0.15.2" cmake ninja
use_vulkan_tools

zig=$(python -c 'import ziglang, pathlib; print(pathlib.Path(ziglang.__file__).with_name("zig"))')
mkdir -p "$work/macos_tools"
for tool in cc c++ ar ranlib; do
  [[ $tool == c* ]] && target='-target aarch64-macos.12.0 -g0 -fno-sanitize=undefined' || target=
  printf '#!/bin/sh\nexec "%s" %s %s "$@"\n' "$zig" $tool "$target" >"$work/macos_tools/$tool"
  chmod +x "$work/macos_tools/$tool"
done
export ZIG_GLOBAL_CACHE_DIR=$work/zig_cache
cmake -S . -B "$work/macos_build" -G Ninja -DCMAKE_SYSTEM_NAME=Darwin -DCMAKE_SYSTEM_PROCESSOR=arm64 \
  -DCMAKE_C_COMPILER="$work/macos_tools/cc" -DCMAKE_CXX_COMPILER="$work/macos_tools/c++" \
  -DCMAKE_AR="$work/macos_tools/ar" -DCMAKE_RANLIB="$work/macos_tools/ranlib" \
  -DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY -DCMAKE_CXX_COMPILER_LAUNCHER= \
  -DMOE_WARNINGS_AS_ERRORS=ON "${vulkan_options[@]}" "$@" >/dev/null
cmake --build "$work/macos_build" --target moe_core -- --quiet

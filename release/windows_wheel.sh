#!/usr/bin/env bash
# Cross-builds the wheel for Windows on x86-64 into dist/. It needs Debian's
# g++-mingw-w64-x86-64-posix. The arguments go to CMake, and DIST names another folder.
source "$(dirname "$0")/tools.sh"

from_conda windows --platform win-64 python=3.11
from_pypi build wheel
use_vulkan_tools

mingw=x86_64-w64-mingw32
export CC=$mingw-gcc-posix CXX=$mingw-g++-posix
export CMAKE_ARGS="${vulkan_options[*]} -DCMAKE_SYSTEM_NAME=Windows -DCMAKE_SYSTEM_PROCESSOR=AMD64 \
  -DMOE_TARGET_PYTHON=$work/windows $*"
rm -rf "$work/windows_wheel" build/windows_wheel
python -m build --wheel --outdir "$work/windows_wheel" --config-setting build-dir=build/windows_wheel
wheel=$(python -m wheel tags --remove --platform-tag win_amd64 "$work"/windows_wheel/*.whl)
mkdir -p "$dist"
cp "$work/windows_wheel/$wheel" "$dist"
echo "$dist/$wheel"

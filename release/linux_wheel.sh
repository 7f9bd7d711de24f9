#!/usr/bin/env bash
# Builds the manylinux_2_28 wheel for x86-64 into dist/, with every instruction set and shader.
# The arguments go to CMake, and DIST names another folder.
source "$(dirname "$0")/tools.sh"

# The headers and libraries of glibc 2.28, and the GCC that the kernels were tuned on.
from_conda linux gxx_linux-64=12 sysroot_linux-64=2.28
from_pypi build auditwheel patchelf
use_vulkan_tools

export CC=$work/linux/bin/x86_64-conda-linux-gnu-gcc CXX=$work/linux/bin/x86_64-conda-linux-gnu-g++
# Such a system has an older C++ library than the core needs.
export LDFLAGS="-static-libstdc++ -static-libgcc" CMAKE_ARGS="${vulkan_options[*]} $*"
rm -rf "$work"/linux_{wheel,build}
python -m build --wheel --outdir "$work/linux_wheel" --config-setting build-dir="$work/linux_build"
auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir "$dist" "$work"/linux_wheel/*.whl

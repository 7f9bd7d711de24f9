# Sourced by the scripts beside it. They work in build/release, with tools from conda-forge and PyPI.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
work=$PWD/build/release dist=${DIST:-dist}
mkdir -p "$work"

# Installs packages in $work/NAME, unless that has been done.
from_conda() { # NAME ARGUMENT...
  [[ $(cat "$work/$1/.request" 2>/dev/null) == "${*:2}" ]] && return
  command -v micromamba >/dev/null || { echo "This needs micromamba, for conda-forge" >&2 && exit 1; }
  rm -rf "${work:?}/$1"
  micromamba create --yes --quiet --prefix "$work/$1" --override-channels --channel conda-forge \
    "${@:2}" >/dev/null
  echo "${*:2}" >"$work/$1/.request"
}

from_pypi() { # PACKAGE...
  (
    flock 9 # several scripts may run at once
    [[ -x $work/venv/bin/pip ]] || python3 -m venv "$work/venv"
    "$work/venv/bin/pip" install --quiet --disable-pip-version-check --no-compile "$@"
  ) 9>"$work/lock"
  PATH=$work/venv/bin:$PATH
}

# Sets the CMake options with which a build has every shader, or fails.
use_vulkan_tools() {
  from_conda vulkan shaderc libvulkan-headers
  # Alone in their folder, since conda's other headers are for Linux.
  mkdir -p "$work/vulkan_headers"
  ln -sfn "$work"/vulkan/include/{vulkan,vk_video} "$work/vulkan_headers"
  vulkan_options=(-DMOE_VULKAN=REQUIRED "-DMOE_GLSLC=$work/vulkan/bin/glslc"
    "-DMOE_VULKAN_INCLUDE=$work/vulkan_headers")
}

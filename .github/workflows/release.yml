# Builds and tests the wheels that pyproject.toml describes. A tag also gets a draft release of them.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        include:
          # Linux builds run in a container, which sees the runner's files under /host.
          - { runner: ubuntu-24.04, before: /host }
          - { runner: ubuntu-24.04-arm, before: /host }
          - { runner: windows-2025, after: /Library }
          - { runner: macos-15 }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - name: Install glslc and the Vulkan headers
        id: vulkan
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: vulkan
          create-args: --channel conda-forge shaderc libvulkan-headers
          init-shell: none
      - run: pipx run "cibuildwheel~=4.4" --output-dir dist
        env:
          VULKAN_SDK: ${{ matrix.before }}${{ steps.vulkan.outputs.environment-path }}${{ matrix.after }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist/*.whl

  release:
    if: github.ref_type == 'tag'
    needs: wheels
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
      - run: pipx run build --sdist
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}

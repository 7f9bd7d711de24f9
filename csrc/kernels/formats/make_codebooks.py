"""Writes codebooks.h from the tables in the `gguf` package."""

import textwrap
from pathlib import Path

import gguf
import numpy as np

FORMATS = ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
HEAD = """\
// Written by make_codebooks.py. The codebooks are constants of the GGUF IQ formats, taken from the
// `gguf` package (MIT licence, the ggml authors). i_quants.h explains how an entry is packed.
#pragma once

#include <cstdint>

// clang-format off
namespace moe::kernels::codebooks {
"""


def table(name: str) -> str:
    kind = getattr(gguf.quants, name)
    kind.init_grid()
    levels = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
    shifts = np.array([0, 8, 16, 24, 4, 12, 20, 28])[: levels.shape[1]]
    entries = " ".join(f"0x{entry:08X}," for entry in (levels << shifts).sum(1))
    lines = textwrap.fill(entries, 100)
    return f"inline constexpr uint32_t k{name}[{len(levels)}] = {{\n{lines}\n}};\n"


if __name__ == "__main__":
    parts = [HEAD, *map(table, FORMATS), "}  // namespace moe::kernels::codebooks\n"]
    Path(__file__).with_name("codebooks.h").write_text("\n".join(parts))

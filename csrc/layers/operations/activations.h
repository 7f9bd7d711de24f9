// Rows of activations in scratch memory, each padded for the kernels.
#pragma once

#include "kernels/kernels.h"
#include "support/arena.h"

namespace moe {

struct Rows {
  float* values = nullptr;
  size_t stride = 0;

  Rows() = default;
  Rows(Arena& arena, size_t count, int width) : stride(stride_for(width)) {
    values = arena.take<float>(count * stride);
  }

  float* operator[](size_t row) const { return values + row * stride; }

  Rows from_column(int column) const {
    Rows rest = *this;
    rest.values += column;
    return rest;
  }

  // An odd number of cache lines, so that a column of rows does not fall into one cache set.
  static size_t stride_for(int width) { return kernels::padded(width) + 16; }
};

// The input of a product: floats, and the same rounded to int8 for the block formats.
struct Activations {
  Rows floats;
  kernels::QuantizedBlock* blocks = nullptr;
  size_t block_stride = 0;

  Activations() = default;
  Activations(Arena& arena, size_t count, int width) : Activations(arena, count, count, width) {}
  Activations(Arena& arena, size_t float_rows, size_t block_rows, int width)
      : floats(arena, float_rows, width),
        block_stride(kernels::padded(width) / kernels::QuantizedBlock::kWidth | 1) {
    blocks = arena.take<kernels::QuantizedBlock>(block_rows * block_stride);
  }

  kernels::QuantizedBlock* quantized(size_t row) const { return blocks + row * block_stride; }

  // The same rows, from a multiple of the block's width on.
  Activations from_column(int column) const {
    Activations rest = *this;
    rest.floats.values += column;
    rest.blocks += column / kernels::QuantizedBlock::kWidth;
    return rest;
  }
};

}  // namespace moe

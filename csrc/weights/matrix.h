// Weights as the layers see them. The pointers are null until the model is loaded.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "kernels/kernels.h"

namespace moe {

// Float32 values, padded with zeros.
struct Vector {
  const float* values = nullptr;
};

// A matrix in its stored format, interleaved in row groups.
struct Matrix {
  const kernels::Format* format = nullptr;
  int rows = 0;
  int columns = 0;
  const uint8_t* data = nullptr;

  size_t row_bytes() const {
    return static_cast<size_t>(columns / format->block_weights) * format->block_bytes;
  }
  size_t bytes() const { return row_bytes() * kernels::padded(rows); }
};

struct Linear {
  const Matrix* weight = nullptr;
  const Vector* bias = nullptr;
};

struct FeedForward {
  Linear gate;
  Linear up;
  Linear down;
};

inline bool wants_quantized_input(std::initializer_list<Linear> readers) {
  return std::any_of(readers.begin(), readers.end(),
                     [](const Linear& reader) { return reader.weight->format->quantized_input; });
}

}  // namespace moe

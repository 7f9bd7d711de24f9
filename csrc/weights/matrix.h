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
  size_t group_bytes = format == nullptr ? 0 : format->group_bytes(columns);
  const uint8_t* data = nullptr;
  const uint8_t* const* scattered = nullptr;  // each group's address, in place of `data`

  size_t stored_row_bytes() const {
    return static_cast<size_t>(columns) * format->block_bytes / format->block_weights;
  }
  int scales_per_row() const {
    return format->scale_columns == 0 ? 0 : (columns - 1) / format->scale_columns + 1;
  }
  size_t offset_of(int row) const { return row / kernels::kRowGroup * group_bytes; }
  size_t bytes() const { return offset_of(kernels::padded(rows)); }
  const uint8_t* group_of(int row) const {
    return scattered != nullptr ? scattered[row / kernels::kRowGroup] : data + offset_of(row);
  }

  void read_row(int row, float* values) const {
    format->read_row(group_of(row), columns, row % kernels::kRowGroup, values);
  }
};

struct Linear {
  const Matrix* weight = nullptr;
  const Vector* bias = nullptr;
};

struct Norm {
  const Vector* weight = nullptr;
  float epsilon = 0;
};

struct FeedForward {
  Linear gate;  // without it, the activation takes `up` alone
  Linear up;    // without it, the rows of `gate` are gate and up in turn
  Linear down;

  int width() const { return down.weight->columns; }
};

// The forms in which some down projections take their input.
struct HiddenForms {
  bool floats = false;
  bool blocks = false;

  void add(bool quantized) { (quantized ? blocks : floats) = true; }
};

inline bool wants_quantized_input(std::initializer_list<Linear> readers) {
  return std::any_of(readers.begin(), readers.end(), [](const Linear& reader) {
    return reader.weight != nullptr && reader.weight->format->quantized_input;
  });
}

}  // namespace moe

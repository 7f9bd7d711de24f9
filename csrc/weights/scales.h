// Quantization scales that are stored in a separate tensor. They are expanded so that each row of
// the matrix has its own scales.
#pragma once

#include "moe.h"
#include "platform/file.h"
#include "weights/matrix.h"

namespace moe {

class Scales {
 public:
  Scales(const moe_scales& grid, int per_row);

  int file() const { return grid_.file; }
  // Where the scales of these rows of the matrix are stored.
  platform::ByteRange range(int first_row, int rows) const;
  // The most bytes that `range` gives for this many rows.
  size_t most_bytes(int rows) const;
  // Converts the bytes of `range(first_row, rows)` to floats, laid out for kernels::Stored.
  void widen(const uint8_t* stored, int first_row, int rows, float* scales) const;

  struct Encoding;

 private:
  uint64_t grid_row(int row) const;
  size_t row_bytes() const;

  moe_scales grid_;
  const Encoding* encoding_;
  int per_row_;
};

}  // namespace moe

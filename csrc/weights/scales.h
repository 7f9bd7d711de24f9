// Scales that lie in a tensor of their own, read and spread out so that each row has its own.
#pragma once

#include <vector>

#include "moe.h"
#include "platform/file.h"
#include "weights/matrix.h"

namespace moe {

class Scales {
 public:
  Scales(const moe_scales& grid, const Matrix& matrix);

  int file() const { return grid_.file; }
  // Gives the scales of these rows of the matrix, as kernels::Stored wants them.
  void read(const platform::File& file, int first_row, int rows, std::vector<float>& scales) const;

  struct Encoding;

 private:
  moe_scales grid_;
  const Encoding* encoding_;
  int per_row_;
};

}  // namespace moe

// Rotary position embedding. Layers with the same settings share one, and its table of angles.
#pragma once

#include <vector>

#include "layers/block.h"
#include "weights/weight_set.h"

namespace moe {

class Rope {
 public:
  Rope(const moe_rope& description, WeightSet& weights);

  bool matches(const moe_rope& description) const;
  int width() const { return 2 * static_cast<int>(frequencies_.size()); }

  void take_scratch(Arena& arena, const Limits& limits);
  // Fills the table for a batch's positions.
  void prepare(const Compute& compute, const Batch& batch) const;
  // Rotates the first width() values of one head of the token in `row`.
  void rotate(int row, float* head) const;

 private:
  std::vector<float> frequencies_;
  bool adjacent_;
  moe_tensor divisor_source_;
  const Vector* divisors_ = nullptr;
  Rows table_;  // cosines, then sines
};

}  // namespace moe

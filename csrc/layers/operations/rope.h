// Rotary position embedding. Layers with the same settings share one, and its table of angles.
#pragma once

#include <deque>
#include <vector>

#include "layers/operations/block.h"
#include "weights/weight_set.h"

namespace moe {

class Rope {
 public:
  Rope(const moe_rope& description, WeightSet& weights);

  bool matches(const moe_rope& description) const;
  int width() const { return 2 * static_cast<int>(frequencies_.size()); }
  int start() const { return start_; }
  bool adjacent() const { return adjacent_; }
  const Rows& table() const { return table_; }

  void take_scratch(Arena& arena, const Limits& limits);
  // Fills the table for a batch's positions.
  void prepare(const Compute& compute, const Batch& batch) const;
  // `rotate` turns one head by the position of the token in `row`, and `unrotate` turns it back.
  // `rotate_at` takes any position, and does not use the table.
  void rotate(int row, float* head) const { turn(table_[row], 1, head); }
  void unrotate(int row, float* head) const { turn(table_[row], -1, head); }
  void rotate_at(int position, float* head) const;

 private:
  void fill(int position, float* angles) const;
  void turn(const float* angles, float direction, float* head) const;

  std::vector<float> frequencies_;
  bool adjacent_;
  float magnitude_;
  int start_;
  moe_tensor divisor_source_;
  const Vector* divisors_;
  Rows table_;  // cosines, then sines
};

class Ropes {
 public:
  explicit Ropes(WeightSet& weights) : weights_(weights) {}

  const Rope& add(const moe_rope& description, int head_size);
  auto begin() { return ropes_.begin(); }
  auto end() { return ropes_.end(); }

 private:
  WeightSet& weights_;
  std::deque<Rope> ropes_;
};

}  // namespace moe

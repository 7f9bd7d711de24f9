// A table of integers, from a tensor or from the model's settings, which is checked before use.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "weights/tensor_source.h"

namespace moe {

class Integers {
 public:
  using Check = std::function<bool(std::span<const int64_t> values)>;

  // `rule` completes "... must" for values that fail the check.
  Integers(const moe_integers& description, const ModelFiles& files, size_t count, Check check,
           std::string rule);

  uint64_t memory_bytes() const { return count_ * sizeof(int64_t); }
  uint64_t file_bytes() const { return tensor_.bytes; }
  void load(ModelFiles& files);

  int64_t operator[](size_t index) const { return values_[index]; }

 private:
  void read(ModelFile& file);

  moe_tensor tensor_;
  size_t count_;
  Check check_;
  std::string rule_;
  std::vector<int64_t> values_;
};

}  // namespace moe

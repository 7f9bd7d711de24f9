// The store for a model that fits in memory: every Expert is read at load, and all are hits.
#pragma once

#include <vector>

#include "experts/expert_store.h"
#include "weights/weight_set.h"

namespace moe {

class ResidentStore final : public ExpertStore {
 public:
  explicit ResidentStore(WeightSet& weights) : weights_(weights) {}

  ExpertLayer add_layer(std::span<const moe_feed_forward> experts, int hidden_size) override;
  void visit(int layer, std::span<const int> wanted,
             FunctionRef<void(std::span<const Expert>)> use) override;
  uint64_t memory_bytes() const override { return memory_bytes_; }

 private:
  WeightSet& weights_;
  std::vector<std::vector<FeedForward>> layers_;
  std::vector<Expert> wave_;
  uint64_t memory_bytes_ = 0;
};

}  // namespace moe
